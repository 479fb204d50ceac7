"""Say whether a target's outputs agree with the reference, measuring as much noise as that takes and no more."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from xrt.core import spill
from xrt.core.cases import Case, output_of
from xrt.core.errors import Stopped
from xrt.core.tensors import Array, Tensors, dtype_name, float_format, is_float, is_inexact, largest, real
from xrt.graphs.graph import IDENTITIES, Graph
from xrt.graphs.precision import narrowest_float
from xrt.judge import noise
from xrt.judge.compare import Deviation, deviation
from xrt.judge.noise import FIRST_PROBES, SECOND_PROBES, Allowance
from xrt.judge.suppression import excuse_ties
from xrt.sources.subject import Subject
from xrt.workers.stepping import Probe

Outputs = Mapping[str, Array]
Deviations = dict[str, Deviation]
# An error this large, against the value, is past what the cheap stage ever clears, so that stage is skipped.
GROSS = 1e-3
# In half precision one step is about that large, so a gross error is this many of them.
GROSS_STEPS = 16
# For so few cases, moving the weights for each is as quick as keeping a moved copy of them all.
_FEW = 3


@dataclass
class Judgement:
    """`failed` are the cases known to disagree. Once one ordinary case is, other suspects are left undecided."""

    deviations: dict[Case, Deviations] = field(default_factory=dict)
    failed: list[Case] = field(default_factory=list)

    def suspects(self) -> list[Case]:
        if any(not case.extreme and not case.stretched for case in self.failed):
            return []
        return plainest_first(c for c, found in self.deviations.items() if not agree(found) and c not in self.failed)


def agree(deviations: Deviations) -> bool:
    return all(found.agrees for found in deviations.values())


def plainest_first(cases: Iterable[Case]) -> list[Case]:
    return sorted(cases, key=lambda case: (case.extreme, case.stretched, not case.given, case.size))


def unordered_outputs(graph: Graph) -> set[str]:
    """Outputs that come straight from a top-k which promises no order."""
    found = {name: graph.source_of(name, IDENTITIES | {"Cast"}) for name in graph.outputs}
    return {
        name
        for name, node in found.items()
        if node and node.op.startswith("TopK") and not node.attrs.get("sorted", True)
    }


class Oracle:
    """`unit` judges in a coarser type than the source's own, for a converted file or an accelerator."""

    # So many probes of the second stage are tried on all suspects at once. They clear most.
    early_probes = 2

    def __init__(
        self, source: Subject, reference: Mapping[Case, Outputs], unit: str | None = None, random: Collection[str] = ()
    ) -> None:
        self.source, self.unit = source, unit
        self.coarsest = unit or narrowest_float(source.graph)
        self.rule = noise.FULL_PRECISION if self.coarsest == "float32" else noise.HALF_PRECISION
        self._unordered = unordered_outputs(source.graph)
        self.reference = {case: self._ordered(outputs) for case, outputs in reference.items()}
        # Outputs with no single right value, which are not compared.
        self.random = frozenset(random)
        # The allowance that each output needed before every healthy target agreed on a case.
        self.used: dict[Case, dict[str, Allowance]] = {}
        # Why the source refused a probe of a case, and the cases where it refused them all.
        self._refusals: dict[Case, str] = {}
        self.unmeasured: dict[Case, str] = {}
        self._allowances: dict[tuple[Case, int], dict[str, Allowance]] = {}
        self._probes: dict[tuple[Case, int], list[Outputs]] = {}
        self._adopted: set[Case] = set()
        self._stages: dict[tuple[Case, str], int] = {}
        self._in_units: dict[str | None, Oracle] = {unit: self}

    def in_unit(self, unit: str | None) -> Oracle:
        unit = unit if unit and is_float(unit) else self.unit  # integer grids are judged by `judge/quantised/`
        if unit not in self._in_units:
            self._in_units[unit] = self._like(unit)
        return self._in_units[unit]

    def _like(self, unit: str | None) -> Oracle:
        return Oracle(self.source, self.reference, unit, self.random)

    def adopt(self, case: Case, other: Oracle, twin: Case) -> None:
        """Take over what `other` measured of a case with the same calls."""
        self._allowances[case, 2] = other.allowances(twin, 2)
        self._adopted.add(case)

    def measurements(self) -> dict[tuple[Case, int], dict[str, Allowance]]:
        """The allowances that took probes, by case and stage."""
        return {key: found for key, found in self._allowances.items() if key[1] and key[0] not in self.unmeasured}

    def _ordered(self, outputs: Outputs) -> dict[str, Array]:
        loose = {key for key, array in outputs.items() if output_of(key) in self._unordered and np.ndim(array)}
        return {key: np.sort(array, -1) if key in loose else array for key, array in outputs.items()}

    def compare(self, case: Case, outputs: Outputs, stage: int) -> Deviations:
        """Stage 0 allows a few float steps, stage 1 the cheap estimate of noise, and stage 2 the full one."""
        outputs, allowances = self._ordered(outputs), self.allowances(case, stage)
        return {
            key: deviation(outputs[key], expected, allowances[key])
            for key, expected in self.reference[case].items()
            if key in outputs and output_of(key) not in self.random
        }

    def agrees(self, case: Case, outputs: Outputs) -> bool:
        return agree(self.compare(case, outputs, 0)) or agree(self.compare(case, outputs, 2))

    def alike(self, case: Case, first: Outputs, second: Outputs) -> bool:
        """Whether two results are the same up to rounding, right or not."""
        first, second, allowances = self._ordered(first), self._ordered(second), self.allowances(case, 2)
        for key in first.keys() & second.keys():
            if not isinstance(second[key], np.ndarray):
                return False
            allowance = noise.by_steps(second[key], 4 * self.rule.second)
            if allowances[key].amount.shape == allowance.amount.shape:
                # Wrong values can be far larger than right ones, and so can their rounding.
                floor = 1e-4 * largest(second[key]) if is_float(dtype_name(second[key])) else 0
                amount = np.maximum(2 * allowances[key].amount, allowance.amount)
                gap = deviation(second[key], self.reference[case][key], allowances[key]).error or 0
                amount = np.maximum(amount, min(floor, gap / 16))
                allowance = Allowance(amount, allowances[key].unjudged)
            elif is_float(dtype_name(second[key])):
                allowance = noise.fixed(second[key], 1e-5, 1e-3)
            if not deviation(first[key], second[key], allowance).agrees:
                return False
        return True

    def allowances(self, case: Case, stage: int) -> dict[str, Allowance]:
        if (case, stage) not in self._allowances:
            reference, tolerance = self.reference[case], self.source.session.options.tolerance
            if tolerance and stage < 2:
                found = {key: noise.fixed(array, *tolerance) for key, array in reference.items()}
            elif stage == 0:
                found = {key: noise.by_steps(array, self.rule.steps) for key, array in reference.items()}
            else:
                probes = self._probes.pop((case, stage), [])
                seeds = range(len(probes), SECOND_PROBES if stage == 2 else FIRST_PROBES)
                probes += [self._probe([case], seed, stage)[0] for seed in seeds]
                found = self._measured(case, probes, stage)
                if stage == 2 and not tolerance and not any(probes) and case in self._refusals:
                    self.unmeasured[case] = self._refusals[case]
                    found |= self._gross(case, max(GROSS, GROSS_STEPS * float_format(self.coarsest)[0]))
            self._allowances[case, stage] = found
        return self._allowances[case, stage]

    def _moves(self, seed: int, stage: int) -> Probe:
        seed += 1000 * self.source.session.options.seed
        return Probe(seed, self.rule.units if stage == 2 else 1, every_op=stage == 2, unit=self.unit)

    def _probe(self, cases: Sequence[Case], seed: int, stage: int) -> list[Outputs]:
        self.source.session.progress("measuring rounding noise")
        results: list[Outputs] = []
        brief = len({id(case.calls) for case in cases}) <= _FEW and all(len(case.calls) == 1 for case in cases)
        with self.source.steps(self._moves(seed, stage), brief=brief) as runner:
            for case in cases:
                # A case that repeats another has the same noise.
                if same := next((out for other, out in zip(cases, results) if other.calls is case.calls), None):
                    results.append(same)
                    continue
                try:
                    results.append(self._ordered(self.source.run_case(runner, case)))
                except Stopped as stop:
                    if stop.blameless:
                        raise
                    results.append({})  # a moved value was an index or a size
                    self._refusals[case] = stop.message
        return results

    def _gross(self, case: Case, share: float) -> dict[str, Allowance]:
        """With no measure of noise, only an error above this share of an output's size can be held against a target."""
        floats = {key: array for key, array in self.reference[case].items() if is_inexact(dtype_name(array))}
        return {key: noise.fixed(array, share * largest(array), 0) for key, array in floats.items()}

    def unproved(self) -> list[str]:
        """Why noise is unknown, for each case that was cleared by a guess at it."""
        return [
            self.unmeasured[case] for (case, _), stage in self._stages.items() if stage == 2 and case in self.unmeasured
        ]

    def _measured(
        self, case: Case, probes: Sequence[Outputs], stage: int, limit: float | None = None
    ) -> dict[str, Allowance]:
        units, usual = (self.rule.units, self.rule.second) if stage == 2 else (1, self.rule.first)
        dtype = self.unit
        tolerance = self.source.session.options.tolerance
        found = {}
        for key, array in self.reference[case].items():
            step_type = dtype if is_float(dtype_name(array)) else None
            found[key] = noise.measured(array, [probe.get(key) for probe in probes], units, limit or usual, step_type)
            if tolerance and is_float(dtype_name(array)):  # ties in integer outputs are still excused
                found[key] = noise.fixed(array, *tolerance)
        if stage == 2 and self.rule is noise.FULL_PRECISION:
            found |= excuse_ties(self.source.graph, self.reference[case], probes, found)
        return found

    def judge(self, results: Sequence[Mapping[Case, Outputs]]) -> list[Judgement]:
        """Judge several targets at once, so that they share the probes."""
        judgements = [Judgement({case: self.compare(case, out, 0) for case, out in each.items()}) for each in results]
        for case in self.reference:
            self.used.setdefault(case, dict(self.allowances(case, 0)))
        pairs = list(zip(judgements, results))
        for judgement, result in pairs:
            suspects = sorted(judgement.suspects(), key=lambda case: case not in self._adopted)
            gross = (c for c in suspects if c in self._adopted or self._is_gross(c, result[c], judgement.deviations[c]))
            if found := next(gross, None):
                self._escalate(judgement, result[found], found, 2)
        if not self.unit and not self.source.session.options.tolerance:
            self._clear_cheaply(pairs)
        for judgement, result in pairs:
            while waiting := judgement.suspects():
                self._escalate(judgement, result[waiting[0]], waiting[0], 2)
        return judgements

    def _clear_cheaply(self, pairs: Sequence[tuple[Judgement, Mapping[Case, Outputs]]]) -> None:
        suspects = [(judgement, case, result[case]) for judgement, result in pairs for case in judgement.suspects()]
        waiting = {case: [out for _, other, out in suspects if other is case] for _, case, _ in suspects}
        self._bound(waiting, 1, FIRST_PROBES)
        self._bound(waiting, 2, self.early_probes)
        for judgement, case, outputs in suspects:
            self._escalate(judgement, outputs, case, 1)

    def _escalate(self, judgement: Judgement, outputs: Outputs, case: Case, stage: int) -> None:
        later = self.compare(case, outputs, stage)
        for key, earlier in judgement.deviations[case].items():
            if not earlier.agrees:
                judgement.deviations[case][key] = later[key]
                if later[key].agrees and stage >= self._stages.get((case, key), 0):
                    self._stages[case, key], self.used[case][key] = stage, self.allowances(case, stage)[key]
        if stage == 2 and not agree(judgement.deviations[case]):
            judgement.failed.append(case)

    def _is_gross(self, case: Case, outputs: Tensors, deviations: Deviations) -> bool:
        for key, found in deviations.items():
            expected = self.reference[case][key]
            if found.agrees:
                continue
            if found.error is None or not math.isfinite(found.error):
                return True
            with np.errstate(all="ignore"):
                error = max(largest(real(got) - real(want)) for want, got in spill.blocks(expected, outputs[key]))
            if error > GROSS * largest(expected):
                return True
        return False

    def _bound(self, waiting: Mapping[Case, Sequence[Outputs]], stage: int, count: int) -> None:
        """Widen the cheap allowance probe by probe, for many cases at once: moving the weights costs more than a run.

        Later probes can only add to the sum of squares, so a case that clears a share of the limit clears the stage.
        """

        def cleared(case: Case) -> bool:
            return (case, 1) in self._allowances and all(agree(self.compare(case, out, 1)) for out in waiting[case])

        limit, every = (self.rule.first, FIRST_PROBES) if stage == 1 else (self.rule.second, SECOND_PROBES)
        for case in (case for case in waiting if (case, stage) not in self._allowances):
            self._probes.setdefault((case, stage), [])
        for seed in range(count):
            # An earlier call may have stopped early, for outputs that were nearer than these.
            done = {case: self._probes[case, stage] for case in waiting if (case, stage) in self._probes}
            cases = [case for case in done if len(done[case]) == seed and not cleared(case)]
            for case, probe in zip(cases, self._probe(cases, seed, stage) if cases else ()):
                done[case].append(probe)
                found = self._measured(case, done[case], stage, limit * math.sqrt((seed + 1) / every))
                before = self._allowances[case, 1] if stage == 2 else {}
                self._allowances[case, 1] = found | {key: noise.wider(before[key], found[key]) for key in before}
