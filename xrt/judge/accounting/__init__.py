"""Account for every node of a file: identical to its counterpart's, tested against it, or unexplained."""
