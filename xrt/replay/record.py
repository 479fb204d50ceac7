"""What a replay needs, in the run folder's `record/`."""

from __future__ import annotations

from xrt.lab.lab import Lab


def write(lab: Lab) -> None:
    """Called once a check has been judged."""
