"""A graph loaded in a worker."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from xrt.core.errors import Stopped
from xrt.core.tensors import Array, Tensors
from xrt.workers.launch import Worker


class OutOfTime(Exception):
    """A step's share of time, such as the diagnosis budget, is spent."""


@dataclass
class Clock:
    """The limit on one request, which a deadline can shorten."""

    timeout: float
    deadline: float | None = None

    def request(self, worker: Worker, do: str, limit: float | None = None, /, **arguments: Any) -> Any:
        allowed = min(self.timeout, limit or self.timeout)
        left = allowed if self.deadline is None else self.deadline - time.monotonic()
        if left <= 0:
            raise OutOfTime
        try:
            return worker.request(do, min(allowed, left), **arguments)
        except Stopped as stop:
            if stop.status == "timeout" and left < allowed:
                raise OutOfTime from stop
            raise


class Runner:
    """Loads on first use, and again if the worker has died since."""

    def __init__(self, worker: Worker, clock: Clock, runtime: str, graph: Any, options: Mapping[str, Any]) -> None:
        self.worker, self._clock = worker, clock
        self._request = {"runtime": runtime, "graph": graph, "options": dict(options)}
        self._handle = self._generation = -1

    def is_like(self, other: Runner) -> bool:
        return self.worker is other.worker and self._request == other._request

    def load(self) -> Self:
        with self.worker.lock:
            if self._generation != (generation := self.worker.ready()):
                self._handle = self._clock.request(self.worker, "workers.serve.load", **self._request)
                self._generation = generation
        return self

    def _loaded(self, do: str, limit: float | None, **arguments: Any) -> Any:
        with self.worker.lock:  # or another thread's request could end the process that the handle belongs to
            self.load()
            return self._clock.request(self.worker, do, limit, handle=self._handle, **arguments)

    def run(
        self, calls: Sequence[Tensors], fetches: Sequence[str], carry: Mapping[str, str], limit: float | None = None
    ) -> list[dict[str, Array]]:
        return list(self._loaded("workers.serve.run", limit, calls=calls, fetches=list(fetches), carry=carry))

    def once(self, feeds: Tensors, fetches: Sequence[str]) -> dict[str, Array]:
        return self.run([feeds], fetches, {})[0]

    def ask(self, method: str, **arguments: Any) -> Any:
        return self._loaded("workers.serve.ask", None, method=method, arguments=arguments)

    def close(self) -> None:
        if self._generation == self.worker.generation:
            self.worker.notify("workers.serve.release", handle=self._handle)
        self._generation = -1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
