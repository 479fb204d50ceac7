"""The exceptions that xrt raises on purpose. Any other is a bug in xrt."""

from __future__ import annotations


class UsageError(Exception):
    """Misuse, or a source or inputs that cannot be read. `hint` is the next step."""

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message, hint)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message} {self.hint}".strip()


class Stopped(Exception):
    """A runtime gave no answer. `status` is cannot-run, crashed, timeout or absent."""

    def __init__(self, status: str, message: str) -> None:
        super().__init__(status, message)
        self.status = status
        self.message = message

    def __str__(self) -> str:
        return self.message


class WorkerBug(Exception):
    """xrt's own code raised inside a worker. The text is the worker's traceback."""
