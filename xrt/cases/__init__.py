"""Choose the inputs that a check runs."""
