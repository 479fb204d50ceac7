"""A graph loaded in a worker, and the clock that limits every request."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from xrt.core.errors import Stopped
from xrt.core.tensors import Array, Tensors
from xrt.workers import serve
from xrt.workers.launch import Worker
from xrt.workers.requests import Call, call

P = ParamSpec("P")
R = TypeVar("R")


class OutOfTime(Exception):
    """A step's share of time, such as the diagnosis budget, is spent."""


class Interrupted(Exception):
    """An experiment timed out or was killed. It has no result, so what rests on it must not go on."""

    def __init__(self, who: str, stop: Stopped) -> None:
        super().__init__(f"{who} gave no answer: {stop.message}")


class Clock:
    """The limit on one request, which a deadline can shorten."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._deadline: float | None = None

    @contextlib.contextmanager
    def experimenting(self, seconds: float) -> Iterator[None]:
        """In the block, a time-out or a kill is never `Stopped`, which callers may take for a refusal."""
        before, self._deadline = self._deadline, time.monotonic() + seconds
        try:
            yield
        finally:
            self._deadline = before

    @property
    def left(self) -> float:
        return self.timeout if self._deadline is None else min(self.timeout, self._deadline - time.monotonic())

    def request(self, worker: Worker, request: Call[R], limit: float | None = None) -> R:
        allowed, left = min(self.timeout, limit or self.timeout), self.left
        if left <= 0:
            raise OutOfTime
        try:
            return worker.request(request, min(allowed, left))
        except Stopped as stop:
            if stop.status == "timeout" and left < allowed:
                raise OutOfTime from stop
            if stop.blameless and self._deadline is not None and limit is None:
                raise Interrupted(worker.name, stop) from stop
            raise


class Runner:
    """`opener` makes the object that runs. It is loaded on first use, and again if the worker has died since."""

    def __init__(self, worker: Worker, clock: Clock, opener: Call[Any]) -> None:
        self.worker, self._clock, self._opener = worker, clock, opener
        self._handle = self._generation = -1

    def is_like(self, other: Runner) -> bool:
        return self.worker is other.worker and self._opener == other._opener

    def load(self) -> Self:
        with self.worker.lock:
            if self._generation != (generation := self.worker.ready()):
                self._handle = self._clock.request(self.worker, call(serve.load, self._opener))
                self._generation = generation
        return self

    def run(
        self, calls: Sequence[Tensors], fetches: Sequence[str], carry: Mapping[str, str], limit: float | None = None
    ) -> list[dict[str, Array]]:
        with self.worker.lock:  # or another thread's request could end the process that the handle belongs to
            return self._clock.request(self.worker, call(serve.run, self.load()._handle, calls, fetches, carry), limit)

    def once(self, feeds: Tensors, fetches: Sequence[str]) -> dict[str, Array]:
        return self.run([feeds], fetches, {})[0]

    def ask(self, method: Callable[Concatenate[Any, P], R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call a method of the loaded object, as in `ask(Stepper.tap, feeds, ...)`."""
        with self.worker.lock:
            return self._clock.request(self.worker, call(serve.ask, self.load()._handle, method.__name__, args, kwargs))

    def close(self) -> None:
        if self._generation == self.worker.generation:
            self.worker.notify(call(serve.release, self._handle))
        self._generation = -1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Runners:
    """Those of one command, so that none outlives it in a shared worker."""

    def __init__(self) -> None:
        self._opened: list[Runner] = []
        self._warm: list[Runner] = []

    def add(self, runner: Runner) -> Runner:
        self._opened.append(runner)
        return next((other for other in self._warm if other.is_like(runner)), runner)

    def keep_warm(self, runner: Runner) -> None:
        """Hand this one to whoever asks for the same graph with the same settings."""
        self._warm.append(runner)

    def close(self) -> None:
        for runner in self._opened:
            runner.close()
