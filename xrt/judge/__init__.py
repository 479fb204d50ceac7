"""Decide whether each target is right, and whether that proves anything."""
