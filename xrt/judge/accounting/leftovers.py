"""Report what accounting found and no case showed, so that a difference never passes in silence."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from xrt.core import targets
from xrt.core.findings import Notes, of_file, of_run
from xrt.core.report import Culprit, Finding, Severity
from xrt.judge.accounting.account import Account, Place
from xrt.judge.standard import Outcome

MAX_WARNINGS = 5


def _is_shown(place: Place, outcome: Outcome) -> bool:
    plain = place.difference.region.plainly if place.witness and not place.case else ()
    return any(
        place.case in trial.stops or (trial.failing_case and (plain or place.case in trial.judgement.failed))
        for trial in outcome.file_trials
    )


def _finding(place: Place, outcome: Outcome) -> Finding:
    said, layers = place.description, outcome.source.layers
    layer = next(filter(None, (layers.of(node.name) for node in (*said.source_nodes, *said.nodes))), None)
    where = f'layer "{layer}"' if layer else f'node "{said.nodes[0].name}"' if said.nodes else "the model"
    finding = of_file.unexplained_difference(where, said.text, place.condition)
    if place.race:
        runtime, ops = targets.stand_in(), [node.op for node in said.nodes]
        finding = of_run.race(runtime.runtime.title, ops, where, place.race.shapes, runtime.culprit)
        own = tuple(str(trial) for trial in outcome.file_trials if trial.target.culprit == runtime.culprit)
        # It is nothing to a runtime that the user does not deploy, or on inputs that they do not send.
        asked = own and not outcome.session.options.only_inputs
        finding = finding.but(targets=own, severity=finding.severity if asked else Severity.WARNING)
    return finding.but(
        layer=layer,
        nodes=tuple(node.name for node in said.nodes),
        ops=tuple(dict.fromkeys(node.op for node in (*said.source_nodes, *said.nodes))),
    )


def _of_account(account: Account, outcome: Outcome, of_export: Sequence[Finding]) -> Iterator[Finding]:
    named = {name for finding in of_export for name in finding.nodes}
    for place in account.places:
        if not _is_shown(place, outcome) and named.isdisjoint(node.name for node in place.description.nodes):
            yield _finding(place, outcome)
    failed = any(finding.severity is Severity.ERROR for finding in of_export)
    # Little of a converted or a random file is expected to match.
    if not account.complete and not (failed or outcome.unit or outcome.standard.oracle.random):
        yield of_file.untested_nodes(len(account.unexplained)).but(nodes=account.unexplained[:MAX_WARNINGS])


def unexplained(outcome: Outcome, findings: Sequence[Finding]) -> Notes:
    """`findings` are all the others."""
    if outcome.account is None:
        lacking = bool(outcome.paired) and not outcome.alone
        return Notes(unchecked=["The file's nodes, as xrt cannot export the model to compare them."] * lacking)
    of_export = [f for f in findings if f.culprit is Culprit.EXPORT and f.severity is not Severity.NOTE]
    found = list({(f.message, f.why): f for f in _of_account(outcome.account, outcome, of_export)}.values())
    return Notes(found[:MAX_WARNINGS], cut_short=outcome.account.cut_short)
