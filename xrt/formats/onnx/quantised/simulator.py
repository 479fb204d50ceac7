"""Run a stripped file in a worker, with any of its roundings put back. Sums are exact, as far as float32 goes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import helper

from xrt.core.tensors import Array, Tensors, dtype_name, is_float
from xrt.formats.onnx.quantised import saturation
from xrt.formats.onnx.quantised.grids import Grid, Misread, Point, Weight
from xrt.formats.onnx.quantised.lowering import CARRIERS
from xrt.formats.onnx.steps import OnnxSteps
from xrt.workers.stepping import Step, StepOptions

# A value this near the middle of two levels, in steps, may go to either.
TIE = 0.05
# A tensor's size, mean and root mean square, which no layout changes.
Print = tuple[int, float, float]
# The most that two prints of one tensor differ, against its size.
_SAME_PRINT = 1e-3


@dataclass(frozen=True)
class Setting:
    """`on` are the points and weights that are rounded, or None for all. With a `seed`, ties fall at random."""

    on: Sequence[str] | None = None
    grids: Mapping[str, Grid] = field(default_factory=dict)
    saturating: bool = False
    seed: int | None = None


@dataclass(frozen=True, eq=False)
class Miss:
    """How far a runtime's values at a point are from right ones: at worst in steps or, if loose, on average in size."""

    point: str
    worst: float
    # The share of its values that are further than a tie explains.
    share: float
    expected: Array | None = None


def _print(array: Array) -> Print:
    values = np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0)
    return array.size, float(values.mean()), float(np.sqrt(np.mean(values**2)))


def _is_same(one: Print, other: Print) -> bool:
    return one[0] == other[0] and max(abs(one[1] - other[1]), abs(one[2] - other[2])) <= _SAME_PRINT * other[2]


class Simulator(OnnxSteps):
    def __init__(
        self, path: str, kernels: str, points: Sequence[Point], weights: Sequence[Weight], misreads: Sequence[Misread]
    ) -> None:
        super().__init__(path, kernels, StepOptions(engine="exact"))
        self._points, self._weights = {p.node: p for p in points}, {w.name: w for w in weights}
        self._misreads = {misread.node: misread for misread in misreads}
        self._rounded: dict[str, Array] = {}
        # The grid of each tensor that is on one, and the weight that each tensor is.
        self._grids: dict[str, Grid] = {}
        self._aliases = dict(self._weights)
        self._at_point = self._round
        self.set(Setting())

    def set(self, setting: Setting) -> None:
        self._setting, self._rng = setting, np.random.default_rng(setting.seed)
        self._on = {*self._points, *self._weights, *self._misreads} if setting.on is None else set(setting.on)

    def _lookup(self, values: dict[str, Any], name: str) -> Any:
        if name not in self._weights or name not in self._on:
            return super()._lookup(values, name)
        return (
            self._rounded[name] if name in self._rounded else self._rounded.setdefault(name, self._weights[name].values)
        )

    def execute(self, step: Step, operands: list[Any]) -> list[Any]:
        results = operands[:1] if step.op == "Identity" else super().execute(step, operands)
        if step.op in CARRIERS and step.inputs[0] in self._grids:
            self._grids |= dict.fromkeys(step.outputs, self._grids[step.inputs[0]])
        if step.op == "Identity" and step.inputs[0] in self._aliases:
            self._aliases[step.outputs[0]] = self._aliases[step.inputs[0]]
        if self._setting.saturating and step.op in ("Conv", "MatMul", "Gemm"):
            results[0] = results[0] + self._saturation(step, operands[0], results[0].shape)
        if (misread := self._misreads.get(step.name)) and step.name in self._on:
            results[0] = misread.read.real(np.rint(misread.written.levels(results[0])))
        return self._at_point(self._points[step.name], step, results) if step.name in self._points else results

    def _round(self, point: Point, step: Step, results: list[Any]) -> list[Any]:
        if point.node not in self._on or point.loose or not is_float(dtype_name(values := results[0])):
            return results
        grid = self._setting.grids.get(point.node, point.grid)
        grid = grid or Grid.spanning("uint8", values.min(initial=0), values.max(initial=0))
        self._grids[step.outputs[0]] = grid
        dither = 0.0 if self._setting.seed is None else self._rng.uniform(-TIE, TIE, values.shape).astype(np.float32)
        return [grid.rounded(values, dither), *results[1:]]

    def _saturation(self, step: Step, values: Array, shape: tuple[int, ...]) -> Array | float:
        grid, weight = self._grids.get(step.inputs[0]), self._aliases.get(step.inputs[1])
        if not (grid and weight and grid.dtype in ("int8", "uint8") and weight.grid.dtype == "int8"):
            return 0.0
        attrs = {a.name: helper.get_attribute_value(a) for a in step.attrs["node"].attribute}
        levels, zero = np.rint(grid.levels(values)) - grid.limits[0], int(grid.zero) - grid.limits[0]
        lost = saturation.change(step.op, attrs, levels.astype(np.uint8), zero, weight.levels, shape)
        return lost * grid.scale * weight.grid.scale.reshape(-1, *[1] * (len(shape) - 2) * (step.op == "Conv"))

    def _with(self, at_point: Any, feeds: Tensors, fetches: list[str]) -> dict[str, Any]:
        self._at_point = at_point
        try:
            return self.run(feeds, fetches)
        finally:
            self._at_point = self._round

    def follow(self, feeds: Tensors, fetches: list[str], taps: Tensors) -> tuple[list[Miss], dict[str, Any]]:
        """Go on from a runtime's own values at each point, so that neither a tie nor a fault counts twice."""
        misses = []

        def at_point(point: Point, step: Step, results: list[Any]) -> list[Any]:
            ours, theirs = results[0], [taps[name] for name in point.taps]
            if point.loose:
                pairs = list(zip(theirs, (result for result in results if result is not None)))
                sizes = [_print(a - b)[2] / (_print(b)[2] or 1) if a.shape == b.shape else np.inf for a, b in pairs]
                misses.append(Miss(point.node, max(sizes), 0))
                return [taps.get(name) for name in step.outputs] if np.isfinite(max(sizes)) else results
            grid = point.grid or Grid("uint8", theirs[1].reshape(()), theirs[2].astype(np.float32).reshape(()))
            if theirs[0].shape != ours.shape:
                misses.append(Miss(point.node, np.inf, 1, np.rint(grid.levels(ours))))
                return self._round(point, step, results)
            errors = np.nan_to_num(np.abs(theirs[0].astype(np.float32) - (levels := grid.levels(ours))))
            worst, share = float(errors.max(initial=0)), float((errors > 0.5 + TIE).sum() / max(errors.size, 1))
            misses.append(Miss(point.node, worst, share, np.rint(levels) if share else None))
            return [grid.real(theirs[0]).astype(ours.dtype)]

        outputs = self._with(at_point, feeds, fetches)
        return misses, outputs

    def reach(self, feeds: Tensors, fetches: list[str]) -> dict[str, tuple[float, float, int, int]]:
        """At each point with a grid: the least and greatest value, how many fall off the grid, and of how many."""
        found = {}

        def at_point(point: Point, step: Step, results: list[Any]) -> list[Any]:
            if point.grid and not is_float(point.grid.dtype) and (values := results[0][np.isfinite(results[0])]).size:
                (low, high), step_size = point.grid.span, float(np.abs(point.grid.scale))
                beyond = int(((values < low - step_size) | (values > high + step_size)).sum())
                found[point.node] = float(values.min()), float(values.max()), beyond, values.size
            return results

        self._with(at_point, feeds, fetches)
        return found

    def prints(self, feeds: Tensors, fetches: list[str]) -> dict[str, Print]:
        found = {name: _print(array) for name, array in feeds.items() if is_float(dtype_name(array)) and array.size}

        def watch(step: Step, _: Any, results: Sequence[Any]) -> None:
            arrays = zip(step.outputs, map(self.array, results))
            found.update({n: _print(a) for n, a in arrays if a is not None and a.size and is_float(dtype_name(a))})

        self._watched(watch, feeds, fetches)
        return found

    def clamps(
        self, feeds: Tensors, fetches: list[str], known: Sequence[Print], clamped: Sequence[tuple[Print, float, float]]
    ) -> dict[str, tuple[float, float]]:
        """The Relu and Clip nodes that were left to a grid's ends: where the source clamps this very tensor."""
        found = {}

        def at_point(point: Point, step: Step, results: list[Any]) -> list[Any]:
            if not point.grid or is_float(point.grid.dtype) or not results[0].size:
                return results
            (low, high), slack, own = point.grid.span, float(np.abs(point.grid.scale)), _print(results[0])
            fitting = [
                (a, b if high <= b + slack else np.inf)  # a grid that reaches further has lost the upper bound
                for other, a, b in clamped
                if _is_same(own, other) and a <= low + slack / 2
            ]
            # Past a fault nothing is known, and the file's own word counts.
            if not any(_is_same(own, other) for other in known) and low == 0 and results[0].min() < 0:
                fitting = [(0, np.inf)]
            if fitting:
                found[point.node] = fitting[0]
            return [np.clip(results[0], *fitting[0])] if fitting else results

        self._with(at_point, feeds, fetches)
        return found
