"""Say of each invariant whether it is proved, tested or violated. Any run that breaks one outweighs its proof."""

import dataclasses
from collections.abc import Mapping

from xrt.core.cases import output_of
from xrt.core.report import InvariantSummary
from xrt.judge import invariants
from xrt.judge.intervals import Interval
from xrt.judge.invariants import Invariant
from xrt.judge.promises import breaches
from xrt.judge.seek import onnx_ranges
from xrt.judge.standard import Outcome


def _exceptions(outcome: Outcome, invariant: Invariant) -> int:
    """The rows in which the source itself breaks what was derived from it. No target is held to it there."""
    standard = outcome.standard
    found = (
        invariants.violation(invariant, array, None, standard.oracle.coarsest)
        for outputs in standard.work.reference.values()
        for key, array in outputs.items()
        if output_of(key) == invariant.output and not invariant.expected
    )
    return sum(violation.rows for violation in found if violation)


def _is_proved(outcome: Outcome, invariant: Invariant, ranges: Mapping[str, Interval]) -> bool:
    paired = outcome.paired
    link = next((k for k in paired.outputs.links if k.source.name == invariant.output), None) if paired else None
    if not paired or not link:
        return False
    if link.perm:  # the file has its channels first
        invariant = dataclasses.replace(invariant, axis=link.perm.index(invariant.axis % len(link.perm)))
    return invariants.is_proved(invariant, paired.file.graph, link.onnx, ranges)


def standings(outcome: Outcome) -> list[InvariantSummary]:
    standard, found = outcome.standard, []
    ranges = onnx_ranges(standard, outcome.paired) if outcome.paired and standard.invariants else {}
    for invariant in standard.invariants:
        exceptions = _exceptions(outcome, invariant)
        own = [None] if invariant.expected else []
        if any(next(breaches(outcome, invariant, run), None) for run in [*outcome.trials, *own]):
            standing = "violated"
        else:
            standing = "proved" if not exceptions and _is_proved(outcome, invariant, ranges) else "tested"
        summary = InvariantSummary(
            output=invariant.output, text=str(invariant), standing=standing, exceptions=exceptions
        )
        found.append(summary.but(low=invariant.low, high=invariant.high) if invariant.kind == "range" else summary)
    return found
