"""All that accounting asks of a runtime."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Protocol

from xrt.core.errors import Stopped
from xrt.core.tensors import Tensors
from xrt.formats.onnx.model import OnnxModel
from xrt.sources.subject import OnnxFile
from xrt.workers.adapters import Loaded
from xrt.workers.runner import Runner

# A search goes back and forth between both sides, whole and in part.
LOADED = 8


class Engine(Protocol):
    def __call__(
        self, model: OnnxModel, trials: Sequence[Tensors], fetches: Sequence[str], carry: Mapping[str, str] = ...
    ) -> list[Tensors | None]:
        """The results of each trial on plain kernels, or None where it was refused.

        With `carry` the trials are consecutive calls, and each output that it names is fed back to its input.
        Feeds that the model does not read are ignored, and results that are not tensors are left out.
        """


class Run(Protocol):
    """An engine that is bound to a graph and its fetches."""

    def __call__(self, trials: Sequence[Tensors], carry: Mapping[str, str] | None = ...) -> list[Tensors | None]: ...


class WorkerEngine(contextlib.AbstractContextManager["WorkerEngine"]):
    """Runs models as the file's reference is run, and keeps the last few loaded."""

    def __init__(self, file: OnnxFile) -> None:
        self._file = file
        self._runners: dict[OnnxModel, Runner] = {}

    def __call__(
        self, model: OnnxModel, trials: Sequence[Tensors], fetches: Sequence[str], carry: Mapping[str, str] = {}
    ) -> list[Tensors | None]:
        runner = self._runners.pop(model) if model in self._runners else self._file.over(model).reference()
        self._runners[model] = runner
        if len(self._runners) > LOADED:
            self._runners.pop(next(iter(self._runners))).close()
        try:
            runner.load()
        except Stopped:
            return [None] * len(trials)
        try:
            return runner.ask(Loaded.run_each, trials, list(fetches), carry)
        except Stopped:  # one of them crashed the runtime, which is a refusal of that one alone
            if carry or len(trials) == 1:
                return [None] * len(trials)
            half = len(trials) // 2
            return self(model, trials[:half], fetches) + self(model, trials[half:], fetches)

    def __exit__(self, *_: object) -> None:
        for runner in self._runners.values():
            runner.close()
