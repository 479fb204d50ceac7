"""Ctrl-C, termination and a closed terminal all stop xrt in one way, so that it cleans up after each."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator

_STOPS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


def _hang_up(number: int, _: object) -> None:
    signal.signal(number, signal.SIG_IGN)  # the terminal and its shell each send one, and the second would cut in
    raise KeyboardInterrupt


def interrupt_on_all() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, _hang_up)


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    """A signal that comes during the block takes effect after it."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    held: list[int] = []
    handlers = {number: signal.signal(number, lambda number, _: held.append(number)) for number in _STOPS}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in held:
            signal.raise_signal(number)
