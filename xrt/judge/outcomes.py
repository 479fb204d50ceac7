"""Turn what each target did into runs and plain findings. These fix the verdict; diagnosis only explains them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from xrt.core.cases import Case, output_of
from xrt.core.errors import Stopped
from xrt.core.report import Comparison, Culprit, Finding, Kind, Run, Severity, Status
from xrt.core.targets import DEFAULTS
from xrt.core.tensors import STRING, dtype_name, is_float, largest, real
from xrt.core.wording import gist
from xrt.judge import acquit
from xrt.judge.compare import cosine, decisions, deviation
from xrt.judge.lab import Lab
from xrt.judge.noise import fixed
from xrt.judge.oracle import GROSS, agree, plainest_first
from xrt.judge.promises import breaches
from xrt.judge.trials import Trial


def sort_out_stops(lab: Lab) -> None:
    """A target that xrt added and that does not apply is unchecked. One that the user named is never waved through."""
    for trial in list(lab.trials):
        stop = next(iter(trial.stops.values()), None)
        idle = trial.placement is not None and trial.placement.placed == 0
        if idle and trial.placement:
            reason = f"none of its {trial.placement.total} ops ran on the device, as all fell back to the CPU"
            stop = trial.stops[next(iter(trial.outputs))] = Stopped("absent", reason)
            trial.outputs.clear()
        if stop is None or stop.status not in ("unsupported", "absent"):
            continue
        if not trial.asked and not (stop.status == "absent" and trial.target in DEFAULTS):
            lab.trials.remove(trial)
            lab.unchecked.append(f"{trial}: {gist(stop.message)}.")
        elif stop.status == "unsupported":
            stop.status = "cannot-run" if trial.target.mode == "xla" else "absent"


def measure_noise_for(lab: Lab, trials: Sequence[Trial]) -> None:
    """The oracle keeps what it measures, so judging these early takes that time off the wait for slower targets."""
    for trial in trials:
        if not trial.target.device and not trial.plugin:
            lab.oracle_for(trial).judge([trial.outputs])


def judge_trials(lab: Lab) -> None:
    for oracle in dict.fromkeys(map(lab.oracle_for, lab.trials)):
        trials = [trial for trial in lab.trials if lab.oracle_for(trial) is oracle]
        for trial, judgement in zip(trials, oracle.judge([trial.outputs for trial in trials])):
            trial.judgement = judgement
    for trial in lab.trials:
        failed = plainest_first(trial.judgement.failed)
        if not failed:
            continue
        if note := acquit.acquit(lab, trial):
            trial.excuse = note.message
            lab.findings.append(note.model_copy(update={"effect": effect(lab, trial)}))
            continue
        hard = next(
            (c for c in failed if not c.extreme and not (c.stretched and acquit.is_overflow(lab, trial, c))), None
        )
        trial.soft = hard is None
        trial.judgement.failed = [hard] if hard else failed


def effect(lab: Lab, trial: Trial) -> str | None:
    """What the difference costs: decisions that flip or, with none to speak of, rows that are off."""
    flipped = total = 0
    probabilities = {
        i.output for i in lab.invariants if i.kind == "sum" or (i.kind == "range" and (i.low, i.high) == (0, 1))
    }
    embeddings = {i.output for i in lab.invariants if i.kind == "norm"}
    for case, outputs in trial.outputs.items():
        for key, actual in outputs.items():
            expected = lab.oracle.reference[case][key]
            scores = expected.ndim == 2 and expected.shape[1] > 1 and output_of(key) not in embeddings
            classes = output_of(key) in probabilities or scores
            if classes and not case.extreme and np.shape(actual) == expected.shape and is_float(dtype_name(expected)):
                ours, theirs = (decisions(array, probability=True) for array in (expected, actual))
                flipped, total = flipped + int(np.sum(ours != theirs)), total + np.size(ours)  # type: ignore[arg-type]
    parts = [f"{flipped:,} of {total:,} decisions flip"] if total else []
    if parts and not probabilities:
        parts[0] += ", if a row's largest value is its decision"
    if (failing := trial.failing_case) and (off := _rows_off(lab, trial, failing)):
        parts.append(off)
    return "; ".join(parts) or None


def _rows_off(lab: Lab, trial: Trial, failing: Case) -> str | None:
    """Noise was measured on the failing case only, so elsewhere just the gross errors are counted."""
    key, found = acquit.worst(trial, failing)
    off = total = 0
    for case, outputs in trial.outputs.items():
        expected = lab.oracle.reference[case][key]
        if case is failing or not case.extreme:
            size = largest(expected) if expected.dtype != object else 0
            gross = deviation(outputs[key], expected, fixed(expected, GROSS * size + (found.allowed or 0), 0))
            off += found.wrong_rows if case is failing else gross.wrong_rows
            total += len(expected) if expected.ndim else 1
    return f"{'all' if off == total else f'at least {off:,} of'} {total:,} rows of {key} are off" if off else None


def mismatch_finding(lab: Lab, trial: Trial, case: Case) -> Finding:
    key, found = acquit.worst(trial, case)
    extreme = " This shows only on extreme inputs." if trial.soft else ""
    return Finding(
        severity=Severity.WARNING if trial.soft else Severity.ERROR,
        kind=Kind.INTERFACE if found.misfit and found.misfit.startswith("type") else Kind.MISMATCH,
        culprit=Culprit.UNKNOWN,
        targets=(str(trial),),
        case=case.name,
        message=f"In {trial}, {key} has {found}.{extreme}",
        effect=effect(lab, trial),
    )


def stop_finding(trial: Trial, case: Case) -> Finding:
    stop = trial.stops[case]
    crashed = stop.status == "crashed"
    on = f" on case {case.name}" if trial.outputs else ""
    return Finding(
        severity=Severity.WARNING if case.extreme and trial.outputs else Severity.ERROR,
        kind=Kind.CRASH if crashed else Kind.CANNOT_RUN,
        culprit=Culprit.UNKNOWN,
        targets=(str(trial),),
        case=case.name,
        message=f"{trial} {'crashed' if crashed else 'refuses the model'}{on}: {gist(stop.message)}.",
    )


def run_record(lab: Lab, trial: Trial) -> Run:
    stops = [trial.stops[case] for case in plainest_first(trial.stops) if not (case.extreme and trial.outputs)]
    names = dict.fromkeys(output_of(key) for found in trial.judgement.deviations.values() for key in found)
    return Run(
        target=str(trial),
        status=Status(stops[0].status) if stops else Status.OK,
        agrees=trial.failing_case is None if names else None,
        detail=gist(stops[0].message) if stops else trial.setup,
        placement=trial.placement,
        outputs=tuple(_comparison(lab, trial, name) for name in names),
    )


def _comparison(lab: Lab, trial: Trial, output: str) -> Comparison:
    judgement = trial.judgement
    # A case that was left undecided has only a provisional score.
    decided = [case for case, found in judgement.deviations.items() if agree(found) or case in judgement.failed]
    rows = [
        (case, key, found)
        for case in decided
        for key, found in judgement.deviations[case].items()
        if output_of(key) == output
    ]
    # Among cases that agree, the largest error says more than one near the float step of a vanishing value.
    case, key, found = max(rows, key=lambda row: (0, row[2].error or 0) if row[2].agrees else (1, row[2].score))
    pairs = [
        (outputs[output], lab.oracle.reference[each][output])
        for each, outputs in trial.outputs.items()
        if isinstance(outputs[output], np.ndarray) and not each.extreme
    ]
    numbers = [real(actual).ravel() for actual, _ in pairs if dtype_name(actual) != STRING]
    values = np.concatenate(numbers) if numbers else np.zeros(0)
    values = values[~np.isnan(values)]
    alike = [
        (a, e)
        for a, e in pairs
        if a.shape == e.shape and is_float(dtype_name(e)) and a.size and dtype_name(a) != STRING
    ]
    hits = [np.ravel(real(a).argmax(-1) == real(e).argmax(-1)) for a, e in alike if e.ndim > 1 and e.shape[-1] > 1]
    ranges = [i for i in lab.invariants if i.output == output and i.kind == "range"]
    outside = [sum(violation.rows for _, violation in breaches(lab, i, trial.outputs)) for i in ranges]
    return Comparison(
        output=key,
        case=case.name,
        agrees=found.agrees or trial.excuse is not None,
        index=found.index,
        expected=found.expected,
        actual=found.misfit or found.actual,
        error=found.error,
        allowed=found.allowed,
        low=float(values.min()) if values.size else None,
        high=float(values.max()) if values.size else None,
        rows=sum(
            len(a) if np.ndim(a) else 1
            for outputs in trial.outputs.values()
            for k, a in outputs.items()
            if output_of(k) == output
        ),
        rows_outside=max(outside) if outside else None,
        unjudged=sum(row[2].unjudged for row in rows),
        cosine=cosine(*(np.concatenate([real(pair[side]).ravel() for pair in alike]) for side in (0, 1)))
        if alike
        else None,
        top1=float(np.concatenate(hits).mean()) if hits else None,
    )
