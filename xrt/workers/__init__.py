"""Worker processes and their messages. What runs inside one parses on Python 3.9 and needs only NumPy."""
