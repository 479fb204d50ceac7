"""Each trial as the report has it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from xrt.core import spill
from xrt.core.cases import output_of
from xrt.core.errors import Stopped
from xrt.core.report import Comparison, Cost, Placement, Run, Status
from xrt.core.tensors import STRING, Array, dtype_name, is_float, real
from xrt.core.wording import gist
from xrt.judge.compare import cosine
from xrt.judge.oracle import agree, plainest_first
from xrt.judge.promises import breaches
from xrt.judge.standard import Outcome
from xrt.judge.trials import Trial

Pairs = Sequence[tuple[Array, Array]]


def status_of(stop: Stopped) -> Status:
    return Status.CRASHED if stop.status == "killed" else Status(stop.status)


def run_record(outcome: Outcome, trial: Trial) -> Run:
    stops = [trial.stops[case] for case in plainest_first(trial.stops) if not (case.extreme and trial.outputs)]
    names = dict.fromkeys(output_of(key) for found in trial.judgement.deviations.values() for key in found)
    return Run(
        target=str(trial),
        status=status_of(stops[0]) if stops else Status.OK,
        agrees=trial.failing_case is None if names else None,
        detail=gist(stops[0].message) if stops else trial.setup.detail,
        notice=trial.setup.notice,
        placement=Placement(**vars(trial.placement)) if trial.placement else None,
        outputs=tuple(_comparison(outcome, trial, name) for name in names),
        scanned=trial.target.scanned,
        file=trial.file,
        delay=trial.setup.delay,
        cost=_cost(outcome, trial),
    )


def _cost(outcome: Outcome, trial: Trial) -> Cost | None:
    if not (trial.timing and trial.paired and trial.outputs):
        return None
    file = trial.paired.file
    size = (outcome.session.staging / trial.file).stat().st_size if trial.file else file.size
    return Cost(
        bytes=size, case=next(iter(trial.outputs)).name, alone=outcome.session.options.cost, **vars(trial.timing)
    )


def tie_share(outcome: Outcome, trial: Trial) -> float:
    """The share of the compared values that rounding alone can change outright."""
    reference, compared = outcome.standard.oracle.reference, trial.judgement.deviations
    total = sum(reference[case][key].size for case, found in compared.items() for key in found)
    return min(sum(each.unjudged for found in compared.values() for each in found.values()) / max(total, 1), 1.0)


def _extremes(pairs: Pairs) -> dict[str, float]:
    parts = (real(part) for actual, _ in pairs if actual.size for (part,) in spill.blocks(actual))
    ends = np.array([(np.fmin.reduce(part, None), np.fmax.reduce(part, None)) for part in parts])
    ends = ends[~np.isnan(ends)]
    return {"low": float(ends.min()), "high": float(ends.max())} if ends.size else {}


def _likeness(pairs: Pairs) -> dict[str, float | None]:
    alike = [(a, e) for a, e in pairs if a.shape == e.shape and is_float(dtype_name(e)) and a.size]
    hits = rows = 0
    for actual, expected in (pair for pair in alike if pair[1].ndim > 1 and pair[1].shape[-1] > 1):
        for parts in spill.blocks(actual, expected, unit=(width := expected.shape[-1])):
            same = np.equal(*(real(part).reshape(-1, width).argmax(-1) for part in parts))
            hits, rows = hits + int(same.sum()), rows + same.size
    return {"cosine": cosine(alike), "top1": hits / rows if rows else None}


def _statistics(outcome: Outcome, trial: Trial, output: str) -> dict[str, object]:
    reference = outcome.standard.oracle.reference
    pairs = [
        (outputs[output], reference[case][output])
        for case, outputs in trial.outputs.items()
        if isinstance(outputs[output], np.ndarray) and dtype_name(outputs[output]) != STRING and not case.extreme
    ]
    ranges = [i for i in outcome.standard.invariants if i.output == output and i.kind == "range"]
    outside = [sum(violation.rows for _, violation in breaches(outcome, i, trial)) for i in ranges]
    arrays = [array for outputs in trial.outputs.values() for key, array in outputs.items() if output_of(key) == output]
    rows = sum(len(array) if np.ndim(array) else 1 for array in arrays)
    return {**_extremes(pairs), **_likeness(pairs), "rows": rows, "rows_outside": max(outside, default=None)}


def _comparison(outcome: Outcome, trial: Trial, output: str) -> Comparison:
    judgement = trial.judgement
    # A case that was left undecided has only a provisional score.
    decided = {case: found for case, found in judgement.deviations.items() if agree(found) or case in judgement.failed}
    rows = [
        (case, key, found) for case, each in decided.items() for key, found in each.items() if output_of(key) == output
    ]
    # Among cases that agree, the largest error says more than one near the float step of a vanishing value.
    case, key, found = max(rows, key=lambda row: (0, row[2].error or 0) if row[2].agrees else (1, row[2].score))
    return Comparison(
        output=key,
        case=case.name,
        agrees=found.agrees or trial.excused,
        index=found.index,
        expected=found.expected,
        actual=found.misfit or found.actual,
        error=found.error,
        allowed=found.allowed,
        unjudged=sum(row[2].unjudged for row in rows),
    ).but(**_statistics(outcome, trial, output))
