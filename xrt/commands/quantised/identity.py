"""Is it this model? The float file that it came from is checked as any other file is."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from xrt.commands import steps
from xrt.core import targets
from xrt.core.findings import Notes, of_precision
from xrt.core.report import Finding, Severity
from xrt.core.wording import counted, listed
from xrt.diagnose.losses import at_nodes
from xrt.formats.onnx.exporting import Export
from xrt.formats.paired import Paired
from xrt.judge import outcomes, weighing
from xrt.judge.accounting.account import Account
from xrt.judge.accounting.leftovers import unexplained
from xrt.judge.accounting.stage import with_witnesses
from xrt.judge.quantised.restoring import Restored, restore
from xrt.judge.quantised.simulation import NOTHING, Simulation, distortion
from xrt.judge.standard import Outcome, Standard
from xrt.judge.trials import Trial
from xrt.sources.subject import OnnxFile, TfModel

# A file that keeps the rounding of some weights is as near as this. One with a wrong op or weight is not.
NEAR = 1e-3


@dataclass(frozen=True, eq=False)
class Identity:
    """`simulation` has the source's weights, as far as they were found."""

    simulation: Simulation
    notes: Notes = dataclasses.field(default_factory=Notes)
    account: Account | None = None
    weights: tuple[int, int] | None = None

    @property
    def is_wrong(self) -> bool:
        return any(finding.severity is Severity.ERROR for finding in self.notes.findings)


def _misreads(simulation: Simulation) -> list[Finding]:
    return [
        of_precision.misread_grid(
            each.reader, *([float(grid.scale), float(grid.zero)] for grid in (each.written, each.read))
        ).but(nodes=(each.reader,))
        for each in simulation.stripped.misreads
    ]


def _as_a_float_file(
    standard: Standard, twin: Paired, counterpart: Paired, shaped: Collection[str]
) -> tuple[Notes, Account | None]:
    live = isinstance(standard.source, OnnxFile | TfModel)
    weights = weighing.compare_weights(standard.source if live else counterpart.file, twin.file)
    account = None
    if live:
        standard, account = with_witnesses(standard, twin, shaped, lambda: weights.stale, counterpart)
    trial = Trial(targets.stand_in(), standard.source, twin).run(standard.work.cases)
    outcome = Outcome(standard, Export(twin.file), twin, outcomes.judge_trials(standard, [trial])[0], weights, account)
    notes = steps.diagnosed(outcome, Notes())
    notes += unexplained(outcome, notes.findings) if live else Notes()
    return dataclasses.replace(notes, findings=[f.but(targets=()) for f in notes.findings]), account


def _chosen(standard: Standard, ways: Sequence[Restored]) -> tuple[Restored, bool]:
    """The way that is the source, or else the nearest; and whether it is only the rounding of some weights away."""
    cases = [case for case in standard.work.cases if not case.extreme][:2]
    reference, gaps = [standard.work.reference[case] for case in cases], {}
    for way in ways:
        results = way.simulation.run(cases, NOTHING)
        if all(standard.oracle.agrees(case, outputs) for case, outputs in results.items()):
            return way, False
        gaps[way] = distortion(results.values(), reference)
    best = min(gaps, key=gaps.__getitem__)
    return (best, True) if best.inexact and gaps[best] < NEAR else (ways[0], False)


def establish(
    standard: Standard, simulation: Simulation, counterpart: Paired | None, shaped: Collection[str]
) -> Identity:
    measured = any(case.given for case in standard.work.cases)
    if counterpart is None or (left := simulation.stripped.leftovers):
        reason = f"xrt cannot strip its {listed(left)}" if counterpart else "xrt has no float file to compare it with"
        return Identity(simulation, Notes([of_precision.not_stripped(reason, measured)]))
    standard.session.progress.begin("stripping the quantisation")
    case = next((case for case in standard.work.cases if not case.extreme), standard.work.cases[0])
    way, rounded = _chosen(standard, list(restore(simulation, counterpart, case)))
    counts = way.fitting, len(simulation.stripped.weights)
    if rounded:
        reason = (
            f"the source has no exact counterpart to {counted(len(way.inexact), 'weight')}, such as {way.inexact[0]}"
        )
        notes, account = Notes([of_precision.not_stripped(reason, measured=True)]), None
    else:
        notes, account = _as_a_float_file(standard, way.simulation.twin, counterpart, shaped)
    proved = not rounded and not any(finding.severity is Severity.ERROR for finding in notes.findings)
    own = [f if proved else f.but(why=None) for f in (*_misreads(simulation), *way.findings)]
    return Identity(way.simulation, Notes([at_nodes(simulation, f, f.nodes) for f in own]) + notes, account, counts)
