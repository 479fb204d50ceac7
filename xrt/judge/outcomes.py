"""Judge what each target did, and give the plain findings. These fix the verdict; diagnosis only explains them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from xrt.core import spans, targets
from xrt.core.cases import Case
from xrt.core.errors import Stopped
from xrt.core.findings import Notes, of_run
from xrt.core.report import Finding, Severity
from xrt.core.wording import counted, gist
from xrt.judge import acquit
from xrt.judge.effect import effect
from xrt.judge.oracle import Judgement, plainest_first
from xrt.judge.standard import Outcome, Standard
from xrt.judge.trials import Trial

# What each way of not applying becomes, for a target that the user named.
_WHEN_ASKED = {"unsupported": "absent", "empty": "absent", "uncompilable": "cannot-run", "absent": "absent"}


def _proved(trial: Trial) -> tuple[Trial, Notes]:
    """A device that left every op to the CPU, or a target that cannot take some cases, is not checked on them."""
    if not trial.outputs:
        return trial, Notes()
    if trial.placement and not trial.placement.placed:
        reason = f"none of its {trial.placement.total} ops ran on the device, as all fell back to the CPU"
        stops = {next(iter(trial.outputs)): Stopped("absent", reason)}
        return dataclasses.replace(trial, outputs={}, stops=stops), Notes()
    stops = {case: stop for case, stop in trial.stops.items() if stop.status != "empty"}
    unproved = bool(trial.target.device) and not trial.placement and not stops
    unchecked = [f"{trial}: whether the device did the work, as its adapter does not say."] * unproved
    if left := [stop for case, stop in trial.stops.items() if case not in stops]:
        why = "that gave it a tensor with no elements, which it cannot take"
        why = why if trial.target.device else f"in which {left[0].message}"
        unchecked.append(f"{trial.label} on {counted(len(left), 'case')} {why}.")
    return dataclasses.replace(trial, stops=stops), Notes(unchecked=unchecked)


def _sorted_out(trial: Trial) -> tuple[Trial | None, Notes]:
    """A target that xrt added and that does not apply is unchecked. One that the user named is never waved through."""
    trial, notes = _proved(trial)
    killed = [of_run.killed(str(trial), gist(s.message)) for s in trial.stops.values() if s.status == "killed"]
    died = any(stop.blameless or stop.status == "crashed" for stop in trial.stops.values())
    notes += Notes([finding.but(targets=(str(trial),)) for finding in killed], cut_short=died)
    stop, default = next(iter(trial.stops.values()), None), trial.target in targets.defaults()
    if stop and stop.status in _WHEN_ASKED and not trial.asked and not (stop.status == "absent" and default):
        return None, Notes(unchecked=[f"{trial}: {gist(stop.message)}."], skipped=[str(trial)] * default)
    stops = {case: Stopped(_WHEN_ASKED.get(s.status, s.status), s.message) for case, s in trial.stops.items()}
    return dataclasses.replace(trial, stops=stops), notes


def sort_out_stops(trials: Sequence[Trial]) -> tuple[list[Trial], Notes]:
    results = [_sorted_out(trial) for trial in trials]
    return [trial for trial, _ in results if trial], sum((notes for _, notes in results), Notes())


def measure_noise_for(standard: Standard, trials: Sequence[Trial]) -> None:
    """The oracle keeps what it measures, so judging these early takes that time off the wait for slower targets."""
    for trial in trials:
        if not trial.target.device and not trial.plugin:
            standard.oracle_for(trial).judge([trial.outputs])


def judge_trials(standard: Standard, trials: Sequence[Trial]) -> tuple[list[Trial], Notes]:
    judgements: dict[Trial, Judgement] = {}
    for oracle in dict.fromkeys(map(standard.oracle_for, trials)):
        own = [trial for trial in trials if standard.oracle_for(trial) is oracle]
        judgements.update(zip(own, oracle.judge([trial.outputs for trial in own])))
    judged = [dataclasses.replace(trial, judgement=judgements[trial]) for trial in trials]
    results = [_weighed(standard, trial, judged) for trial in judged]
    return [trial for trial, _ in results], Notes(_folded([note for _, note in results if note]))


def _folded(findings: Sequence[Finding]) -> list[Finding]:
    """One finding for the releases of which the same is said."""
    same: dict[object, Finding] = {}
    for finding in findings:
        first = same.setdefault(key := (finding.code, spans.split(finding.targets[0])[0]), finding)
        same[key] = first.but(targets=tuple(dict.fromkeys(first.targets + finding.targets)))
    return list(same.values())


def _weighed(standard: Standard, trial: Trial, trials: Sequence[Trial]) -> tuple[Trial, Finding | None]:
    """A difference is rounding, or shows only on extreme cases, or is a fault."""
    failed = plainest_first(trial.judgement.failed)
    if not failed:
        return trial, acquit.by_design(standard, trial)
    if note := acquit.acquit(standard, trial, trials):
        trial = dataclasses.replace(trial, excused=True)
        return trial, note.but(effect=effect(standard, trial))
    hard = next((c for c in failed if not c.extreme and not (c.stretched and acquit.is_overflow(trial, c))), None)
    judgement = Judgement(trial.judgement.deviations, [hard] if hard else failed)
    return dataclasses.replace(trial, judgement=judgement, soft=hard is None), None


def mismatch_finding(standard: Standard, trial: Trial, case: Case) -> Finding:
    key, found = trial.worst(case)
    actual, expected = trial.outputs[case][key], standard.oracle.reference[case][key]
    of_type = found.misfit is not None and getattr(actual, "dtype", None) != expected.dtype
    return of_run.wrong_output(trial.label, key, str(found), of_type).but(
        severity=Severity.WARNING if trial.soft else Severity.ERROR,
        targets=(str(trial),),
        case=case.name,
        effect=effect(standard, trial),
    )


def stop_finding(trial: Trial, case: Case) -> Finding:
    stop = trial.stops[case]
    finding = of_run.refuses_model(
        trial.label, stop.status == "crashed", gist(stop.message), case.name if trial.outputs else None
    )
    severity = Severity.WARNING if case.extreme and trial.outputs else Severity.ERROR
    return finding.but(severity=severity, targets=(str(trial),), case=case.name)


def replanning(outcome: Outcome) -> Notes:
    """Planning costs a hundred times a small decoder's step."""
    reference, carry = outcome.standard.work.reference, outcome.source.carry
    growing = [
        i for o, i in carry.items() if any(out[o].shape != case.feeds[i].shape for case, out in reference.items())
    ]
    trials = [trial for trial in outcome.file_trials if trial.setup.fixed_shapes and growing]
    return Notes(
        _folded(
            [of_run.planned_each_call(t.label, growing[0], t.target.culprit).but(targets=(str(t),)) for t in trials]
        )
    )
