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
    """A runtime gave no answer.

    `status` is cannot-run, crashed, absent, timeout, killed (by the system, or for lack of memory), unsupported
    (the target does not apply to this model), uncompilable (a compiler that nobody need use refuses it) or empty
    (by design, the device takes no tensor without elements, and this case makes one).
    """

    def __init__(self, status: str, message: str) -> None:
        super().__init__(status, message)
        self.status = status
        self.message = message

    def __str__(self) -> str:
        return self.message

    @property
    def blameless(self) -> bool:
        """It says nothing of the model or the runtime, so no experiment may count it as a result."""
        return self.status in ("timeout", "killed")


class WorkerBug(Exception):
    """xrt's own code raised inside a worker. The text is the worker's traceback."""
