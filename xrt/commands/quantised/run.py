"""Ask the three questions in turn, and keep their answers apart."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence

from xrt.commands import steps
from xrt.commands.quantised import costs, identity, runtimes
from xrt.commands.quantised.identity import Identity
from xrt.core.errors import Stopped
from xrt.core.findings import Notes, of_precision
from xrt.core.report import Kind
from xrt.core.targets import Roster
from xrt.diagnose import levels as explaining
from xrt.diagnose.run import guarded
from xrt.formats.paired import Paired
from xrt.judge.quantised import levels
from xrt.judge.quantised.simulation import Simulation
from xrt.judge.standard import Outcome
from xrt.judge.trials import Trial


def is_comparable(outcome: Outcome, simulation: Simulation) -> bool:
    """Whether the simulator runs it and, for a source with grids of its own, gives its outputs but for ties."""
    reference = outcome.standard.work.reference
    cases = [case for case in reference if not case.extreme][: 1 if outcome.unit or outcome.alone else None]
    try:
        results = simulation.run(cases)
    except Stopped as stop:
        if stop.blameless:
            raise
        return False
    if outcome.unit or outcome.alone:
        return True
    return not (outcome.account and any(place.witness for place in outcome.account.places)) and all(
        levels.is_near(exact, reference[case]) or levels.within_ties(simulation, case, reference[case], exact)
        for case, exact in results.items()
    )


def _with_ways_round(outcome: Outcome, simulation: Simulation, notes: Notes) -> Notes:
    """A runtime that refuses a quantised op may take the file in another form, or with that op in float."""
    cases = [case for case in outcome.standard.work.cases if not case.extreme][:1]
    findings = list(notes.findings)
    for index, finding in enumerate(findings):
        trial = next((t for t in outcome.file_trials if str(t) in finding.targets and t.stopping_case), None)
        if trial and finding.kind in (Kind.CANNOT_RUN, Kind.CRASH) and finding.culprit == trial.target.culprit:
            tried = map(explaining.way_round, [simulation], [trial], [finding], [cases])
            findings[index] = next(iter(guarded(outcome.session, tried)[0]), finding)
    return dataclasses.replace(notes, findings=findings)


def _ties(outcome: Outcome, trials: Sequence[Trial]) -> Notes:
    reference = outcome.standard.work.reference
    right = [trial for trial in trials if not trial.failing_case and not outcome.unit]
    tied = [
        t for t in right if not all(levels.is_near(out, reference[c]) for c, out in t.outputs.items() if not c.extreme)
    ]
    return Notes([of_precision.next_level([t.label for t in tied]).but(targets=tuple(map(str, tied)))] * bool(tied))


def assess(
    outcome: Outcome,
    simulation: Simulation,
    roster: Roster,
    notes: Notes,
    counterpart: Callable[[], Paired | None] | None,
    shaped: Collection[str],
) -> tuple[Outcome, Notes]:
    """`outcome` has no trials yet. With no `counterpart` to get, the file is taken for this model."""
    standard, session, paired = outcome.standard, outcome.session, simulation.paired
    known = identity.establish(standard, simulation, counterpart(), shaped) if counterpart else Identity(simulation)
    simulation = known.simulation
    # A half-precision file has no grids, so its runtimes are judged as ever, in its unit.
    apart = known.is_wrong or not simulation.is_half
    trials, ran = steps.run_targets(standard, paired, roster, unjudged=paired if apart else None)
    own = [trial for trial in trials if trial.paired is paired and trial.outputs and not simulation.is_half]
    rulings, followed = runtimes.judge(standard, simulation, own)
    judged = dict(zip(own, rulings))
    notes = steps.explain(dataclasses.replace(outcome, trials=trials), notes + ran + followed)
    outcome = dataclasses.replace(outcome, trials=[judged.get(trial, trial) for trial in trials])
    with session.clock.experimenting(session.options.diagnosis_time):
        notes = runtimes.faults(outcome, simulation, rulings) + _with_ways_round(outcome, simulation, notes)
    summary, costly = costs.measure(outcome, simulation, rulings, not known.is_wrong)
    ties = _ties(outcome, [trial for trial, ruling in rulings.items() if not ruling.switch])
    summary = summary.but(weights=known.weights)
    outcome = dataclasses.replace(outcome, account=known.account or outcome.account, quantisation=summary)
    return outcome, known.notes + costly + notes + ties
