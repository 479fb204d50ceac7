"""One short sequence of steps for each command."""
