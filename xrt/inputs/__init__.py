"""Inputs: the user's files, each input's domain, and generated cases."""
