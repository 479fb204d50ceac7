"""A quantised file as float ops, with the places where it rounds."""
