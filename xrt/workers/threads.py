"""Wait on several workers at once."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from xrt.workers.launch import Workers

T = TypeVar("T")


@contextlib.contextmanager
def threads(workers: Workers, count: int) -> Iterator[ThreadPoolExecutor]:
    with ThreadPoolExecutor(count) as pool:
        try:
            yield pool
        except KeyboardInterrupt:
            pool.shutdown(wait=False, cancel_futures=True)
            workers.interrupt()  # or leaving the pool would wait for every worker's answer
            raise


@contextlib.contextmanager
def begun(workers: Workers, work: Callable[[], T], now: bool) -> Iterator[Callable[[], T]]:
    """Yields what gives the result of `work`. That runs beside the block if `now`, and else when it is asked for."""
    with threads(workers, 1) as pool:
        yield pool.submit(work).result if now else work
