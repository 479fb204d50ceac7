"""Graphs as data: read them, walk them and cut them."""
