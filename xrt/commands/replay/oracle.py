"""The recorded allowances, and a way to measure those that the check never needed.

A check measures noise only where its own runtimes were suspect. Another machine rounds differently, so a replay
may need more, and has only an ONNX file to measure it on.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from xrt.commands.replay.recording import Recording
from xrt.core.cases import Case
from xrt.core.errors import Stopped
from xrt.core.tensors import Array, dtype_name, is_inexact
from xrt.formats.paired import Paired
from xrt.judge import noise
from xrt.judge.noise import Allowance
from xrt.judge.oracle import GROSS, Oracle, Outputs
from xrt.sources.subject import Subject
from xrt.workers.stepping import Engine

# Two graphs of one function round at different ops, which makes their noise differ by about this much.
LIKE_NOISE = 4


@dataclass
class Gauge:
    """The file whose noise stands in for the source's. It is `trusted` if it agreed with the reference."""

    open: Callable[[], Paired | None]
    trusted: bool
    # The cases whose noise was measured here, and those on which even that failed.
    measured: set[Case] = field(default_factory=set)
    blind: set[Case] = field(default_factory=set)


def _recentred(reference: Array, base: Array, probe: Array) -> Array:
    """What a probe changed, applied to the reference. A wrong kernel's error must not be taken for noise."""
    if probe.shape != base.shape:
        return probe
    if not is_inexact(dtype_name(reference)):
        return np.where(probe != base, np.array(None), reference)  # None equals no value
    wide = np.complex128 if reference.dtype.kind == "c" else np.float64
    ours, before, after = (array.astype(wide) for array in (reference, base, probe))
    with np.errstate(all="ignore"):
        moved = ours + np.where(np.isfinite(before) & np.isfinite(after), after - before, 0)
    flipped = np.isfinite(after) != np.isfinite(before)
    return np.where(flipped, np.where(np.isfinite(ours), np.inf, 0), moved)


class RecordedOracle(Oracle):
    early_probes = 0  # they would widen a recorded allowance, which is trusted as the source's own

    def __init__(self, source: Subject, recording: Recording, gauge: Gauge, unit: str | None = None) -> None:
        super().__init__(source, recording.reference, unit, recording.random)
        self._recording, self._gauge = recording, gauge
        self._recorded = {} if source.session.options.tolerance else recording.allowances.get(unit, {})
        self._allowances.update(self._recorded)
        self._bases: dict[Case, tuple[Engine, Outputs] | None] = {}

    def _like(self, unit: str | None) -> Oracle:
        return RecordedOracle(self.source, self._recording, self._gauge, unit)

    def _base(self, paired: Paired, case: Case) -> tuple[Engine, Outputs] | None:
        """An engine that can step the file, and its unmoved outputs. This machine may lack the usual kernels."""
        engines: tuple[Engine, ...] = ("plain", "reference")
        for engine in engines:
            if case not in self._bases:
                with contextlib.suppress(Stopped), paired.file.steps(engine=engine) as runner:
                    self._bases[case] = engine, self._ordered(paired.run_case(runner, case))
        return self._bases.setdefault(case, None)

    def _probe(self, cases: Sequence[Case], seed: int, stage: int) -> list[Outputs]:
        self.source.session.progress("measuring rounding noise")
        paired, results = self._gauge.open(), []
        for case in cases:
            moved: Outputs = {}
            if paired and (found := self._base(paired, case)):
                engine, base = found
                with contextlib.suppress(Stopped), paired.file.steps(self._moves(seed, stage), engine=engine) as runner:
                    outputs = self._ordered(paired.run_case(runner, case))
                    moved = {
                        key: _recentred(array, base[key], outputs[key])
                        for key, array in self.reference[case].items()
                        if _is_like(base.get(key), array)
                    }
                self._gauge.measured.add(case)
            else:
                self._gauge.blind.add(case)
            results.append(moved)
        return results

    def allowances(self, case: Case, stage: int) -> dict[str, Allowance]:
        found = super().allowances(case, stage)
        if stage < 2 or case not in self._gauge.blind or (case, 2) in self._recorded:
            return found
        return found if self.source.session.options.tolerance else found | self._gross(case, GROSS)

    def guessed(self) -> list[Case]:
        """The cases that were cleared by an allowance which cannot be relied on."""
        cleared = {case for (case, _), stage in self._stages.items() if (case, stage) not in self._recorded}
        if self.source.session.options.tolerance:
            return []
        sound = self._gauge.trusted or not cleared & self._gauge.measured or self._gauge_is_like_the_source()
        return [case for case in self.reference if case in cleared and (case in self._gauge.blind or not sound)]

    def _gauge_is_like_the_source(self) -> bool:
        """A file could excuse its own errors by being ill-conditioned, so its noise must match what was recorded."""
        case = min((case for case, stage in self._recorded if stage == 2), key=lambda c: c.size, default=None)
        if case is None:
            return False
        ours = self._measured(case, [self._probe([case], seed, 2)[0] for seed in range(noise.SECOND_PROBES)], 2)
        return all(
            ours[key].amount.sum() <= LIKE_NOISE * theirs.amount.sum()
            and ours[key].unjudged.sum() <= LIKE_NOISE * (theirs.unjudged.sum() + 1)
            for key, theirs in self._recorded[case, 2].items()
        )


def _is_like(found: object, reference: Array) -> bool:
    if not isinstance(found, np.ndarray) or found.shape != reference.shape:
        return False
    return is_inexact(dtype_name(found)) == is_inexact(dtype_name(reference))
