"""One folder for each file format that a source is exported to."""
