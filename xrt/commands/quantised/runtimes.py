"""Does each runtime compute it rightly?"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from xrt.core.cases import Case
from xrt.core.findings import Notes, of_precision
from xrt.core.report import Finding
from xrt.core.wording import counted
from xrt.diagnose import levels as explaining
from xrt.diagnose.releases import with_releases
from xrt.diagnose.run import guarded
from xrt.judge import noise
from xrt.judge.compare import deviation
from xrt.judge.oracle import Judgement
from xrt.judge.quantised import levels
from xrt.judge.quantised.levels import Ruling
from xrt.judge.quantised.simulation import Simulation, distortion
from xrt.judge.standard import Outcome, Standard
from xrt.judge.trials import Trial


def _cases(standard: Standard, trial: Trial) -> list[Case]:
    """The user's first, and among like ones those on which it is furthest from the source."""
    gaps = {c: distortion([out], [standard.work.reference[c]]) for c, out in trial.outputs.items() if not c.extreme}
    return sorted(gaps, key=lambda case: (not case.given, case.stretched, -gaps[case]))


def _judged(standard: Standard, trial: Trial, ruling: Ruling) -> Trial:
    """Its distance from the source is a matter of cost, so no allowance applies to it."""
    wrong = ruling.fault.case if ruling.fault and not ruling.switch else None
    deviations = {
        case: {
            key: dataclasses.replace(found, score=np.inf if case is wrong else 0, allowed=None)
            for key, expected in standard.work.reference[case].items()
            if key in outputs and (found := deviation(outputs[key], expected, noise.fixed(expected, 1, 0)))
        }
        for case, outputs in trial.outputs.items()
        if not case.extreme
    }
    return dataclasses.replace(trial, judgement=Judgement(deviations, [wrong] if wrong else []))


def judge(standard: Standard, simulation: Simulation, trials: Sequence[Trial]) -> tuple[dict[Trial, Ruling], Notes]:
    """The trials as judged, with their rulings."""
    rulings, unchecked = {}, []
    for trial in trials:
        standard.session.progress(f"following {trial} op by op")
        ruling = levels.rule(simulation, trial, cases := _cases(standard, trial))
        rulings[_judged(standard, trial, ruling)] = ruling
        if (left := len(cases) - ruling.followed) and (ruling.switch or not ruling.fault):
            unchecked.append(f"{trial.label} op by op on {counted(left, 'more case')}, for lack of time.")
        if trial.target.scanned:
            trial.subject.runner(trial.target).worker.stop()
    return rulings, Notes(unchecked=unchecked)


def by_design(simulation: Simulation, trial: Trial, ruling: Ruling, cost: str | None) -> Finding:
    assert ruling.fault and ruling.switch
    at = explaining.place_of(simulation, trial, ruling.fault)
    nodes = f"{at.text}, and perhaps of later ones" if at.nodes else "the model"
    finding = of_precision.lossy_by_design(trial.label, ruling.switch.what, nodes, trial.target.culprit, cost)
    return at.of(finding).but(where=None, next=ruling.switch.advice, targets=(str(trial),))


def _steps(outcome: Outcome, simulation: Simulation, trial: Trial, ruling: Ruling) -> Iterator[Finding]:
    assert ruling.fault
    for finding in explaining.explain(outcome.standard, simulation, trial, ruling.fault):
        yield finding
    yield explaining.way_round(simulation, trial, finding, _cases(outcome.standard, trial)[: levels.LEAST_CASES])


def faults(outcome: Outcome, simulation: Simulation, rulings: Mapping[Trial, Ruling]) -> Notes:
    """One finding for each runtime and place, however many releases have it."""
    groups: dict[object, list[Trial]] = {}
    for trial, ruling in rulings.items():
        if ruling.fault and not ruling.switch:
            groups.setdefault((trial.label, explaining.place_of(simulation, trial, ruling.fault).nodes), []).append(
                trial
            )
    notes = Notes()
    for first, *others in groups.values():
        found, stopped = guarded(outcome.session, _steps(outcome, simulation, first, rulings[first]))
        case = first.failing_case
        finding = found[-1].but(targets=tuple(map(str, [first, *others])), case=case and case.name)
        notes += Notes([with_releases(outcome, finding)]) + stopped
    return notes
