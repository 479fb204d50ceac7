"""The judging rules. Each is a pure function of arrays and graphs."""
