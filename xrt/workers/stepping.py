"""Run a graph one op at a time, so that each result can be watched, moved or replaced.

Noise probes, taps, coverage, op replay and float64 all come from this one loop. A subclass supplies the kernels.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Callable, Literal

import numpy as np

from xrt.core.tensors import Array, Tensors, dtype_name
from xrt.workers import observe
from xrt.workers.exactness import Unmoved
from xrt.workers.jitter import RANKINGS, Jitter

# For an ONNX file: a runtime's kernels, the same kept off any int8 path that can saturate, or `onnx.reference`'s.
Engine = Literal["plain", "exact", "reference"]
Watcher = Callable[["Step", Sequence[Any], Sequence[Any]], None]
# A larger weight is prepared anew for each use, or the whole model would be held twice.
KEPT_BYTES = 2**28


@dataclass
class Step:
    name: str
    op: str
    inputs: list[str]
    outputs: list[str]
    attrs: dict[str, Any] = field(default_factory=dict)
    bodies: dict[str, Any] = field(default_factory=dict)
    # Tensors that must exist first though they are no operands: TensorFlow 1's control edges.
    after: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Probe:
    """The arguments of `Jitter`."""

    seed: int
    units: float
    every_op: bool
    unit: str | None = None


@dataclass(frozen=True)
class StepOptions:
    probe: Probe | None = None
    float64: bool = False
    # A fetched tensor that is also fed is computed anew from the fed operands.
    replay: bool = False
    engine: Engine = "plain"
    # Each case is one call, and a weight is prepared anew for it, so that the model is not held twice.
    brief: bool = False


def needed_steps(steps: Sequence[Step], known: Iterable[str], wanted: Iterable[str]) -> list[Step]:
    """The steps that compute `wanted` from `known`, in their given order."""
    producer = {name: step for step in steps for name in step.outputs}
    seen, pending, keep = set(known), list(wanted), set()
    while pending:
        name = pending.pop()
        if name not in seen and name in producer:
            seen.add(name)
            keep.add(id(producer[name]))
            pending += producer[name].inputs + producer[name].after
    return [step for step in steps if id(step) in keep]


class Stepper:
    channel_axis = -1
    refusals: tuple[type[Exception], ...] = ()

    def __init__(self, steps: list[Step], constants: Mapping[str, Any], options: StepOptions) -> None:
        self.steps = steps
        self.constants = constants
        self.float64 = options.float64
        self.replay = options.replay
        self.jitter = Jitter(**vars(options.probe)) if options.probe else None
        self._brief = options.brief and not any(step.bodies for step in steps)
        self.watcher: Watcher | None = None
        self._prepared: dict[str, Any] = {}
        self._unmoved: Unmoved | None = None
        # Weights that an earlier case moved, and this one has not yet read.
        self._inherited: set[str] = set()

    def reset(self) -> None:
        """Before a case. Its moves must not depend on the cases before it, with which it shares the moved weights."""
        if self.jitter and not self.watcher:
            self.jitter.rewind()
            self._inherited = set(self._prepared)

    def execute(self, step: Step, operands: list[Any]) -> list[Any]:
        raise NotImplementedError

    def native(self, array: Any) -> Any:
        return array

    def array(self, value: Any) -> Array | None:
        """`value` as an array, or None for a list, a handle and the like."""
        return value if isinstance(value, np.ndarray) else None

    def shown(self, name: str, value: Any) -> Array | None:
        """A named result, as the coordinator sees it."""
        return self.array(value)

    def is_unordered(self, step: Step) -> bool:
        raise NotImplementedError

    def run(self, feeds: Tensors, fetches: list[str]) -> dict[str, Array | None]:
        # In float64 only the folding of weights can still round, so only weights are moved.
        values = {name: self.prepare(array, move=not self.float64) for name, array in feeds.items()}
        # A coarser type rounds the inputs themselves.
        self._unmoved = Unmoved(self, feeds) if self.jitter and not (self.jitter.unit or self.float64) else None
        try:
            if self.replay:
                return self._replay(values, fetches)
            return dict(zip(fetches, map(self.shown, fetches, self.evaluate(self.steps, values, fetches))))
        finally:
            self._unmoved = None  # it refers back to this, whose moved weights would then outlive it

    def run_each(self, trials: Sequence[Tensors], fetches: list[str], carry: Mapping[str, str]) -> list[Tensors | None]:
        """Run from whichever tensors each trial feeds, state included. None stands for one that a kernel refuses."""
        plan = needed_steps(self.steps, trials[0], fetches)
        if not {*trials[0], *(name for step in plan for name in step.outputs)} >= set(fetches):
            return [None] * len(trials)  # they are inside a part that runs only as a whole
        results: list[Tensors | None] = []
        carried: Tensors = {}
        for feeds in trials:
            try:
                values = self.evaluate(plan, {n: self.native(a) for n, a in {**feeds, **carried}.items()}, fetches)
            except self.refusals:
                results.append(None)
                continue
            found = {name: array for name, array in zip(fetches, map(self.array, values)) if array is not None}
            carried = {target: found[name] for name, target in carry.items()}
            results.append(found)
        return results

    def survey(self, feeds: Tensors, fetches: list[str]) -> dict[str, Any]:
        """The outputs, and what each op saw on the way."""
        survey = observe.Survey(self)
        outputs = self._watched(survey.watch, feeds, fetches)
        return {"outputs": outputs, **survey.result()}

    def tap(self, feeds: Tensors, fetches: list[str], units: float, unit: str | None = None) -> observe.Tapped:
        """Every op as it ran, with its results and one figure for the rounding noise of each."""
        taps = observe.Taps(self)
        self._watched(taps.record, feeds, fetches)
        for seed in range(0, 2 * observe.TAP_PROBES, 2) if units else ():
            self.jitter, self._prepared = Jitter(seed, units, every_op=True, unit=unit), {}
            try:
                self._watched(lambda step, _, results: taps.measure(step, results, units), feeds, fetches)
            finally:
                self.jitter, self._prepared = None, {}
        return taps.result()

    def narrow_ops(self) -> list[str]:
        """Ops that a float64 run had to compute in float32."""
        return []

    def values_of(self, names: list[str]) -> dict[str, Array]:
        return {name: np.asarray(self.constants[name]) for name in names}

    def prepare(self, array: Any, move: bool = True) -> Any:
        """An input or a constant, as this run should see it."""
        if isinstance(array, np.ndarray):
            array = self.jitter.value(array) if self.jitter and move else array
            if self.float64 and "float" in dtype_name(array):
                array = array.astype(np.float64)
        return self.native(array)

    def evaluate(self, steps: Sequence[Step], values: dict[str, Any], fetches: Sequence[str]) -> list[Any]:
        plan = needed_steps(steps, values, fetches)
        uses = Counter([name for step in plan for name in step.inputs + step.after] + list(fetches))
        for step in plan:
            operands = [self._lookup(values, name) for name in step.inputs + step.after]
            for name, value in zip(step.outputs, self._step(step, operands)):
                if uses[name]:
                    values.setdefault(name, value)
            for name in step.inputs + step.after:
                uses[name] -= 1
                if not uses[name]:
                    values.pop(name, None)
                    if self._brief:
                        self._prepared.pop(name, None)
        return [self._lookup(values, name) for name in fetches]

    def _watched(self, watcher: Watcher, feeds: Tensors, fetches: list[str]) -> dict[str, Array | None]:
        self.watcher = watcher
        try:
            return self.run(feeds, fetches)
        finally:
            self.watcher = None

    def _replay(self, values: dict[str, Any], fetches: list[str]) -> dict[str, Array | None]:
        results: dict[str, Array | None] = {}
        wanted = set(fetches)
        for step in self.steps:
            if names := [name for name in step.outputs if name in wanted]:
                known = {name: value for name, value in values.items() if name not in step.outputs}
                results.update(zip(names, map(self.shown, names, self.evaluate(self.steps, known, names))))
        return results

    def _lookup(self, values: dict[str, Any], name: str) -> Any:
        if name in values or not name:
            return values.get(name)
        if not self.jitter and getattr(self.constants[name], "nbytes", 0) > KEPT_BYTES:
            return self.prepare(self.constants[name])
        if name not in self._prepared:
            self._prepared[name] = self.prepare(self.constants[name])
        elif self.jitter and name in self._inherited and isinstance(self.constants[name], np.ndarray):
            self._inherited.remove(name)
            self.jitter.skip(self.constants[name])
        return self._prepared[name]

    def _step(self, step: Step, operands: list[Any]) -> list[Any]:
        results = self.execute(step, operands)
        if self._unmoved:
            results = self._unmoved.settle(step, operands, results)
        if self.jitter and self.jitter.every_op:
            results = self._disturb(self.jitter, step, operands, results)
        if self.watcher:
            self.watcher(step, operands, results)
        return results

    def _disturb(self, jitter: Jitter, step: Step, operands: list[Any], results: list[Any]) -> list[Any]:
        arrays = [array for array in map(self.array, operands) if array is not None]
        if step.op in RANKINGS and arrays:
            results[-1] = self.execute(step, [self.native(jitter.tie(step.op, arrays[0])), *operands[1:]])[-1]
            if self.is_unordered(step):
                results = [self.native(np.roll(np.asarray(value), 1, -1)) for value in results]
            return results
        for index, array in enumerate(map(self.array, results)):
            if array is not None and (moved := jitter.result(step.op, arrays, array)) is not array:
                results[index] = self.native(moved)
        return results
