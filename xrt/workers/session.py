"""Where one command works: its options, workers and folders. It holds nothing that the command finds out."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from xrt.core.installation import Plugin
from xrt.core.options import Options
from xrt.core.report import Environment
from xrt.workers.launch import Worker, Workers
from xrt.workers.requests import Call
from xrt.workers.runner import Clock, Runner, Runners

R = TypeVar("R")


class Status:
    """Tells the user what is being done, and remembers it for when that stops."""

    def __init__(self, show: Callable[[str], None]) -> None:
        self._show, self.step = show, "starting"

    def __call__(self, text: str) -> None:
        self._show(text)

    def begin(self, step: str) -> None:
        self.step = step
        self._show(step)


@dataclass(frozen=True)
class Session:
    options: Options
    workers: Workers
    # Working files, which do not outlive the command.
    scratch: Path
    # The run folder while it is being written, and as the user named it.
    staging: Path
    destination: Path
    progress: Status
    clock: Clock
    environment: Environment = field(default_factory=Environment)
    plugins: tuple[Plugin, ...] = ()
    runners: Runners = field(default_factory=Runners)

    def request(self, worker: Worker, request: Call[R]) -> R:
        return self.clock.request(worker, request)

    def runner(self, worker: Worker, opener: Call[Any]) -> Runner:
        return self.runners.add(Runner(worker, self.clock, opener))

    def with_options(self, **options: Any) -> Session:
        return dataclasses.replace(self, options=dataclasses.replace(self.options, **options))
