"""The tract adapter. tract keeps no names, so inputs and outputs go by the order of the request's."""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import shutil
from collections.abc import Iterator
from typing import Any

import tract

from xrt.core.errors import Stopped
from xrt.core.tensors import Array, Tensors
from xrt.extend import About, LoadRequest, Placed, Setup
from xrt.runtimes.tract import driver
from xrt.runtimes.tract.driver import TractError
from xrt.runtimes.tract.forms import FORMS, Pulsed

# How the ops of its GPU backends are named, and the ops that compute nothing.
_ON_DEVICE, _IDLE = ("Cuda", "Metal", "Gpu"), ("Source", "Const", "DeviceSync")


def about() -> About:
    return About(importlib.metadata.version("tract"))  # `tract.version()` is off in several wheels


@contextlib.contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except driver.Unsupported as limit:
        raise Stopped("unsupported", str(limit)) from None
    except TractError as error:
        raise Stopped("cannot-run", str(error)) from error


def _require(device: str) -> None:
    if not driver.MODERN:
        raise Stopped("absent", "tract's Python API has no devices before 0.23")
    try:
        name = tract.runtime_for_name(device).name()
    except TractError as error:
        raise Stopped("absent", str(error)) from error
    if name != device:
        raise Stopped("absent", f"tract gave its {name} runtime for {device}")


class Model:
    """Tries the file's own symbolic shapes first, as a deployment would, then each call's concrete ones."""

    def __init__(self, request: LoadRequest) -> None:
        if request.device:
            _require(request.device)
        self._request, self._streams = request, request.mode == "pulse"
        self._facts: list[str] | None = None
        self._plan: Any = None
        self._symbolic = not request.part and not self._streams
        self._declared, self._tail = True, 0

    def setup(self) -> Setup:
        if self._streams:
            delays = " and ".join(map(str, self._plan.delays))
            text = f"pulses of {self._plan.pulse}, with a delay of {delays} output frames"
            tail = f"; the last {self._tail} come out after the signal ends, and are not compared" * bool(self._tail)
            return Setup(text + tail, f"tract streams in {text}{tail}", delay=max(self._plan.delays))
        shapes = "the file's own shapes" if self._symbolic else "concrete input shapes (set_input_fact)"
        detail = shapes if self._declared else f"{shapes}, ignoring the file's value_info"
        if self._symbolic and self._declared:
            return Setup(detail)
        facts = f", such as {' and '.join(self._facts)}" if self._facts else ""
        return Setup(
            detail, f"tract needs {detail}{facts}", fixed_shapes=not self._symbolic, undeclared=not self._declared
        )

    def prepare(self) -> None:
        if self._symbolic and not self._plan:
            try:
                self._plan = self._build(None, self._request.path)
            except (TractError, driver.Unsupported):
                self._symbolic = False

    def run(self, feeds: Tensors) -> dict[str, Array]:
        if any(isinstance(value, (list, dict)) for value in feeds.values()):
            raise Stopped("unsupported", "tract's Python API cannot take sequences or maps")
        arrays = [feeds[name] for name in self._request.inputs]
        with _refusals():
            facts = [driver.fact(array) for array in arrays]
            results = self._run_symbolic(arrays) if self._symbolic else None
            if results is None:
                if facts != self._facts:
                    self._plan = self._facts = None
                    self._plan, self._facts = self._build_concrete(facts), facts
                results = self._plan.run(arrays)
        if isinstance(self._plan, Pulsed):
            if not all(count for count, _ in self._plan.frames):
                raise Stopped("empty", "the signal ends before the first frame of its stream comes out")
            self._tail = max(self._tail, *(tail for _, tail in self._plan.frames))
        return dict(zip(self._request.outputs, results))

    def _run_symbolic(self, arrays: list[Array]) -> list[Array] | None:
        self.prepare()
        try:  # a returned size can still be a symbol, which raises here
            return self._plan.run(arrays) if self._symbolic else None
        except TractError:
            self._symbolic = False
            return None

    def _build_concrete(self, facts: list[str]) -> Any:
        try:
            return self._build(facts, self._request.path)
        except TractError as refusal:
            try:
                with driver.edited(self._request.path, lambda graph: graph.ClearField("value_info")) as bare:
                    plan = self._build(facts, bare)
            except TractError:
                raise refusal from None
            self._declared = False
            return plan

    def _build(self, facts: list[str] | None, path: str) -> Any:
        return FORMS[self._request.mode](path, facts, self._request.device, self._request.settings)

    def seconds(self) -> float | None:
        return self._plan.seconds if self._streams else None

    def keep(self, path: str) -> None:
        shutil.copyfile(self._plan.archive, path)

    def placement(self) -> Placed:
        """Nodes fall back to the CPU one by one, in silence."""
        ops = [node["op_name"] for node in json.loads(self._plan.runnable.profile_json(None))["nodes"]]
        working = [op for op in ops if not op.startswith(_IDLE)]
        elsewhere = [op for op in working if not op.startswith(_ON_DEVICE)]
        return Placed(len(working) - len(elsewhere), len(working), tuple(sorted(set(elsewhere))))


def load(request: LoadRequest) -> Model:
    return Model(request)
