"""Where the loss comes from, and what would cure it. Each answer is an experiment in the simulator."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from xrt.core.cases import Case
from xrt.core.errors import Stopped
from xrt.core.report import Loss
from xrt.core.targets import Target
from xrt.formats.onnx.quantised.grids import Grid
from xrt.formats.onnx.quantised.simulator import Setting, Simulator
from xrt.judge.quantised.cost import Scale
from xrt.judge.quantised.simulation import NOTHING, Simulation, distortion
from xrt.judge.trials import Trial

# Ranking runs the model once for each layer, on as many rows as fit in this time.
RANKING_SECONDS, RANKING_ROWS = 6.0, 64
# Calibration on other rows, or by percentiles, leaves a range this far from the data's, and clips this share.
TOO_NARROW, TOO_WIDE, MANY_CLIPPED = 1.25, 8.0, 0.02
# A range that explains less than this share of the worst one's loss is not named.
_MINOR = 0.2


def _first_rows(simulation: Simulation, case: Case, count: int) -> Case:
    """The case itself, unless every input has a free batch of one size."""
    ports = simulation.paired.source.inputs
    sizes = {case.feeds[port.name].shape[:1] if (port.shape or (0,))[0] is None else () for port in ports}
    if len(sizes) > 1 or not sizes.pop():
        return case
    return dataclasses.replace(case, calls=tuple({n: a[:count] for n, a in feeds.items()} for feeds in case.calls))


class Bench:
    """A sample of the user's rows, small enough to be run once for each layer."""

    def __init__(self, simulation: Simulation, cases: Sequence[Case]) -> None:
        self.simulation, self._own = simulation, dict[str, list[str]]()
        for name, nodes in simulation.stripped.users.items():
            self._own.setdefault(
                nodes[0] if self._is_inner(name) else simulation.stripped.points[name].rounder, []
            ).append(name)
        self._cases = cases[:1]
        with contextlib.suppress(Stopped):  # the first axis may be no batch
            simulation.run(one := [_first_rows(simulation, cases[0], 1)], NOTHING)
            began = time.monotonic()
            simulation.run(one)
            rows = max(1, int(RANKING_SECONDS / max(len(self._own), 1) / (time.monotonic() - began)))
            self._cases = list(self._sample(cases, min(rows, RANKING_ROWS)))
        self._exact = simulation.run(self._cases, NOTHING)

    def _is_inner(self, name: str) -> bool:
        """The rounding of an input is no layer's own."""
        graph, point = self.simulation.stripped.model.graph, self.simulation.stripped.points.get(name)
        return not (point and point.grid and graph.by_name[name].inputs[0] in graph.inputs)

    def _sample(self, cases: Sequence[Case], rows: int) -> Iterator[Case]:
        for case in cases:
            if rows > 0:
                yield (part := _first_rows(self.simulation, case, rows))
                rows -= max(len(np.atleast_1d(array)) for array in part.feeds.values())

    def harm(self, setting: Setting) -> float:
        return min(distortion(self.simulation.run(self._cases, setting).values(), self._exact.values()), 1e6)

    def ranking(self) -> dict[str, float]:
        """In running order, the harm that each node does when it alone is quantised."""
        order = {node.name: index for index, node in enumerate(self.simulation.paired.file.graph.nodes)}
        nodes = sorted(self._own, key=lambda node: order.get(node, 0))
        return {node: self.harm(Setting(on=self._own[node])) for node in nodes}


@dataclass(frozen=True)
class Range:
    """A point's grid spans `calibrated`, and the user's data spans `reached` there, with `clipped` of it beyond."""

    point: str
    calibrated: tuple[float, float]
    reached: tuple[float, float]
    clipped: float

    @property
    def clips(self) -> bool:
        span = self.calibrated[1] - self.calibrated[0]
        both = max(self.calibrated[1], self.reached[1]) - min(self.calibrated[0], self.reached[0])
        return both > TOO_NARROW * span or self.clipped > MANY_CLIPPED

    @property
    def is_coarse(self) -> bool:
        used = max(self.reached[1], 0) - min(self.reached[0], 0)
        return self.calibrated[1] - self.calibrated[0] > TOO_WIDE * used > 0


def ranges(simulation: Simulation, cases: Sequence[Case]) -> dict[str, Range]:
    """What the float model's tensors reach, for as many cases as `RANKING_SECONDS` allow."""
    twin, runner, seen, end = simulation.twin, simulation.runner(NOTHING), [], time.monotonic() + RANKING_SECONDS
    for case in cases:
        seen.append(runner.ask(Simulator.reach, twin.feeds(case.feeds), twin.fetches))
        if time.monotonic() > end:
            break
    found = {}
    for name, point in simulation.stripped.points.items():
        # Quantisers give a softmax the range 0 to 1, whatever its data.
        if (
            point.grid
            and simulation.stripped.maker(name) != "Softmax"
            and (rows := [each[name] for each in seen if name in each])
        ):
            low, high, beyond, count = zip(*rows)
            found[name] = Range(name, point.grid.span, (min(low), max(high)), sum(beyond) / sum(count))
    return found


def recalibrated(simulation: Simulation, found: Sequence[Range]) -> dict[str, Grid]:
    points = simulation.stripped.points
    return {r.point: Grid.spanning(grid.dtype, *r.reached) for r in found if (grid := points[r.point].grid)}


def worst_ranges(bench: Bench, found: Mapping[str, Range]) -> list[Range]:
    """In running order, those that are far from the data's, and do much of the harm for that reason."""
    suspects = [each for each in found.values() if each.clips or each.is_coarse]
    grids = recalibrated(bench.simulation, suspects)
    harms = {each: bench.harm(Setting([each.point])) for each in suspects}
    least = _MINOR * max([*harms.values(), _MINOR * bench.harm(Setting())]) if suspects else 0
    large = [each for each in suspects if harms[each] > least]
    return [each for each in large if bench.harm(Setting([each.point], grids)) < harms[each] / 4]


def exclusions(
    simulation: Simulation, scale: Scale, harms: Mapping[str, float], target: Target | None
) -> Iterator[tuple[list[str], Loss]]:
    """Ever smaller sets of nodes which, left in float, meet the limit. From the last, no one node can be spared."""
    stripped, own = simulation.stripped, dict[str, float]()
    for name, nodes in stripped.users.items():  # a tensor stays quantised for as long as any of its nodes is
        harm = harms.get(nodes[0], harms.get(name, 0))
        own |= {node: max(own.get(node, 0), harm * (1 if node == nodes[0] else 0.99)) for node in nodes}
    ranked = sorted(own, key=lambda node: -own[node])

    def tried(nodes: Sequence[str]) -> Loss:
        chosen = stripped.without(nodes)
        # A runtime may quantise again what was left in float between two quantised tensors.
        if target and stripped.is_static:
            paired = dataclasses.replace(simulation.twin, file=simulation.twin.file.over(stripped.as_qdq(chosen)))
            if not (trial := Trial(target, paired.source, paired).run(scale.cases)).stops:
                return scale.loss("", trial.outputs)
        return scale.loss("", simulation.run(scale.cases, Setting(chosen)))

    count = 1
    while scale.exceeds(loss := tried(chosen := ranked[:count])):
        if count >= len(ranked):
            return
        count += max(1, count // 2)
    yield chosen, loss
    for node in reversed(chosen) if len(chosen) > 1 else ():
        if not scale.exceeds(loss := tried(rest := [other for other in chosen if other != node])):
            yield (chosen := rest), loss
