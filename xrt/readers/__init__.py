"""Read the user's own inputs: arrays, tables, documents and images."""
