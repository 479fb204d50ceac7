"""Code that runs in worker processes. It parses on Python 3.9 and needs only NumPy and its runtime."""
