"""`xrt doctor`: what is installed, what really starts, and what is known to conflict."""
