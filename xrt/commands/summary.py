"""Follow a command's steps as far as they get, and assemble one model's report."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from xrt.cases import tried
from xrt.core.errors import Stopped
from xrt.core.findings import Notes, of_file, of_run
from xrt.core.report import ModelSummary, PortSummary, Report, Run, Status, Tried, Verdict, encodable
from xrt.core.wording import gist
from xrt.formats.onnx import exporting
from xrt.judge.runs import run_record, tie_share
from xrt.judge.standard import Outcome
from xrt.judge.standings import standings
from xrt.judge.verdict import concluded
from xrt.workers.session import Session


@dataclass(frozen=True)
class Result:
    outcome: Outcome | None = None
    notes: Notes = field(default_factory=Notes)


def _follow(session: Session, steps: Iterable[Result], who: str) -> tuple[Result, list[Run]]:
    """Nothing can be judged without the reference, so whatever stops that is inconclusive."""
    result = Result()
    try:
        for result in steps:  # noqa: B007 (the last one is wanted)
            pass
    except Stopped as stop:
        detail = f"while {session.progress.step}, {gist(stop.message)}"
        status = {"timeout": Status.TIMEOUT, "killed": Status.CRASHED}.get(stop.status, Status.ABSENT)
        killed = [of_run.killed(who.capitalize(), detail)] * (stop.status == "killed")
        return Result(result.outcome, result.notes + Notes(killed, cut_short=True)), [
            Run(target=who, status=status, detail=detail)
        ]
    return result, []


def report_of(session: Session, name: str, path: str, steps: Iterable[Result], who: str = "the reference") -> Report:
    result, runs = _follow(session, steps, who)
    outcome, notes, name = result.outcome, result.notes, encodable(name)
    export = outcome.export if outcome else exporting.Export()
    file = exporting.NAME if (session.staging / exporting.NAME).exists() else None
    model = ModelSummary(name=name, path=path, folder=str(session.destination), verdict=None, exit_code=0, headline="")
    model = model.but(export=file, properties=notes.properties, depth=notes.depth, skipped=notes.skipped)
    runs += [run_record(outcome, trial) for trial in outcome.trials] if outcome else []
    report = Report(
        verdict=Verdict.INCONCLUSIVE,
        export=file,
        mendings=tuple(export.mendings),
        runs=tuple(run.but(model=name) for run in runs),
        unchecked=tuple(dict.fromkeys(notes.unchecked)),
        models=(model.but(complete=not notes.cut_short, **(_details(outcome) if outcome else {})),),
        environment=(outcome.session if outcome else session).environment,
    )
    mended = [of_file.mended(*mending) for mending in export.mendings.items()]
    return concluded(report, [*export.findings, *notes.findings, *mended], session.options.strict)


def _details(outcome: Outcome) -> dict[str, object]:
    source, work, paired = outcome.source, outcome.standard.work, outcome.paired
    theirs = {link.source.name: link.onnx.name for link in paired.links} if paired else {}
    inputs, outputs = (
        [PortSummary(name=p.name, dtype=p.dtype, shape=p.shape, onnx=theirs.get(p.name)) for p in ports]
        for ports in (source.inputs, source.outputs)
    )
    return {
        "inputs": [
            port.but(domain=str(work.domains[port.name])) if port.name in work.domains else port for port in inputs
        ],
        "outputs": outputs,
        "state": paired.state if paired else (),
        "cases": [case.name for case in work.cases],
        "target_seconds": {str(trial): round(trial.seconds, 3) for trial in outcome.trials},
        "invariants": standings(outcome),
        "accounted": outcome.account.record if outcome.account else None,
        "quantisation": outcome.quantisation,
        "coverage": work.coverage.summary(source.layers).but(tried=_tried(outcome)) if work.cases else None,
    }


def _tried(outcome: Outcome) -> Tried | None:
    trials = [trial for trial in outcome.trials if trial.outputs]
    cases = [case for case in outcome.standard.work.cases if all(case in trial.outputs for trial in trials)]
    if not (trials and cases):
        return None
    ties = max(tie_share(outcome, trial) for trial in trials)
    return tried.summary(cases, bool(outcome.session.options.state), ties)
