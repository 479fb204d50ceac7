"""A quantised file, its stripped twin, and the simulator that runs anything between the two."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from xrt.core import targets
from xrt.core.cases import Case, output_of
from xrt.core.tensors import Array, Tensors, dtype_name, is_float, largest, real
from xrt.formats.onnx.quantised.simulator import Setting, Simulator
from xrt.formats.onnx.quantised.stripped import Stripped, strip
from xrt.formats.paired import Paired
from xrt.formats.pairing import Side
from xrt.graphs.precision import is_quantised
from xrt.sources.subject import OnnxFile
from xrt.workers.requests import call
from xrt.workers.runner import Runner

Results = Mapping[Case, Tensors]
EVERYTHING, NOTHING = Setting(), Setting(on=())
_TIE_PROBES = 4


def simulator(file: OnnxFile, stripped: Stripped | None = None) -> Runner:
    parts = (stripped.points.values(), stripped.weights.values(), stripped.misreads) if stripped else ((), (), ())
    kernels = targets.stand_in().runtime.kernels or ""
    opener = call(Simulator, str(file.model.path), kernels, [*parts[0]], [*parts[1]], [*parts[2]])
    return Runner(file.session.workers.get("onnx"), file.session.clock, opener)


def distortion(actual: Iterable[Tensors], expected: Iterable[Tensors], names: Sequence[str] | None = None) -> float:
    """Half the squared error over the variance, for the worst float output. About zero, that is 1 - cosine."""
    pairs: dict[str, list[tuple[Array, Array]]] = {}
    for got, wanted in zip(actual, expected):
        for key, array in wanted.items():
            if key in got and is_float(dtype_name(array)) and (names is None or output_of(key) in names):
                if np.shape(got[key]) != array.shape:
                    return np.inf
                finite = np.isfinite(values := real(array))
                pairs.setdefault(key, []).append((real(got[key])[finite], values[finite]))
    found = [0.0]
    for got_all, wanted_all in (map(np.concatenate, zip(*each)) for each in pairs.values()):
        spread = (np.var(wanted_all) or np.mean(wanted_all**2) or 1.0) if wanted_all.size else 0
        found += [float(np.nan_to_num(np.mean((got_all - wanted_all) ** 2) / spread / 2, nan=np.inf))] * bool(spread)
    return max(found)


@dataclass(frozen=True, eq=False)
class Simulation:
    paired: Paired
    stripped: Stripped

    @classmethod
    def of(cls, paired: Paired | None) -> Simulation | None:
        """None for a file that is in the source's own precision, and has no grids."""
        if not (paired and paired.runnable and ((grids := is_quantised(paired.file.graph)) or paired.unit)):
            return None
        return cls(paired, strip(paired.file.model, not grids, paired.file.session.scratch))

    @property
    def is_half(self) -> bool:
        return not self.stripped.forms

    @functools.cached_property
    def twin(self) -> Paired:
        """The stripped file, paired as the file is."""
        file = self.paired.file.over(self.stripped.model)
        ports = {port.name: port for port in (*file.inputs, *file.outputs)}

        def retyped(side: Side) -> Side:
            return dataclasses.replace(
                side, links=[dataclasses.replace(k, onnx=ports[k.onnx.name]) for k in side.links]
            )

        inputs, outputs = retyped(self.paired.inputs), retyped(self.paired.outputs)
        return dataclasses.replace(self.paired, file=file, inputs=inputs, outputs=outputs, unit=None)

    @functools.cached_property
    def _runner(self) -> Runner:
        return self.twin.file.session.runners.add(simulator(self.twin.file, self.stripped))

    def runner(self, setting: Setting = EVERYTHING) -> Runner:
        self._runner.ask(Simulator.set, setting)
        return self._runner

    def run(self, cases: Iterable[Case], setting: Setting = EVERYTHING) -> dict[Case, dict[str, Array]]:
        runner = self.runner(setting)
        return {case: self.twin.run_case(runner, case) for case in cases}

    def with_ties(self, case: Case) -> list[dict[str, Array]]:
        """The outputs as other right runtimes could give them."""
        return [self.run([case], Setting(seed=seed))[case] for seed in range(_TIE_PROBES)]

    def margins(self, case: Case) -> tuple[dict[str, Array], dict[str, Array]]:
        """The right outputs, and how far each element may be from them without a look inside."""
        exact, others = self.run([case])[case], [*self.with_ties(case), self.run([case], NOTHING)[case]]
        allowed = {}
        for key, array in exact.items():
            moved = [other[key] for other in others if other[key].shape == array.shape]
            if is_float(dtype_name(array)):
                # The unrounded run lacks any clamp that was left to a grid, so it counts for little.
                *ties, unrounded = (largest(real(other) - real(array)) for other in [array, *moved])
                allowed[key] = np.full(array.shape, 2 * max(ties) + min(unrounded, largest(array) / 50) + 1e-6)
            else:
                allowed[key] = np.where(np.any([other != array for other in [array, *moved]], 0), np.inf, 0)
        return exact, allowed
