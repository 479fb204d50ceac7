"""The order of findings, and the one line that sums them up."""

from __future__ import annotations

from collections.abc import Sequence

from xrt.core import registry
from xrt.core.findings.of_precision import loss_text, percent
from xrt.core.report import (
    Culprit,
    Finding,
    Kind,
    ModelSummary,
    Quantisation,
    Report,
    Run,
    Severity,
    Status,
    Verdict,
    exit_code_of,
    verdict_of,
)
from xrt.core.spans import folded
from xrt.core.wording import counted, listed

_BLAME = {
    Culprit.EXPORT: "the export is wrong",
    Culprit.PLUGIN: "a plugin is at fault",
    Culprit.MODEL: "the model is at fault",
    Culprit.UNKNOWN: "the culprit is unknown",
}
_LATER = (Kind.INVARIANT, Kind.NONDETERMINISTIC, Kind.PRECISION, Kind.MENDED)


def _is_later(finding: Finding) -> bool:
    return finding.kind in _LATER and not (finding.kind is Kind.PRECISION and finding.severity is Severity.ERROR)


def _failure(finding: Finding) -> str:
    culprit, message = finding.culprit, finding.message
    if finding.kind is Kind.PRECISION and culprit is Culprit.EXPORT:
        return f"the quantisation costs too much. {message}" if finding.severity is Severity.ERROR else message
    blame = _BLAME.get(culprit) or f"{registry.families().get(culprit, culprit)} is at fault"
    # A sentence that opens with the culprit needs no preface.
    return message if message.lower().removeprefix("the ").startswith(culprit) else f"{blame}. {message}"


def _doubt(findings: Sequence[Finding], runs: Sequence[Run]) -> str:
    for run in runs:
        if run.status in (Status.ABSENT, Status.TIMEOUT):
            return f"{run.target} {'is absent' if run.status is Status.ABSENT else 'timed out'}: {run.detail}."
    return next(finding.message for finding in findings if finding.inconclusive)


def _of_quantised(quantised: Quantisation, targets: Sequence[str]) -> str:
    right = f"{listed(targets)} {'are' if targets[1:] else 'is'} right on this file ({quantised.precision})"
    if not quantised.losses or quantised.limit is None:
        return f"{right}."
    worst = max(quantised.losses, key=lambda loss: loss.drop)
    return f"{right}, and {loss_text(worst)}, within the limit of {percent(quantised.limit)}."


def _agreement(findings: Sequence[Finding], runs: Sequence[Run], model: ModelSummary) -> str:
    if count := sum(finding.accepted is not None for finding in findings):
        agreeing = [run.target for run in runs if run.status is Status.OK and run.agrees]
        return f"with {counted(count, 'accepted finding')}" + f"; no other in {listed(agreeing)}" * bool(agreeing) + "."
    if not runs:
        return "the export is valid. It has not been run: use `xrt check` for that."
    every = [run.target for run in runs]
    if model.quantisation:
        return _of_quantised(model.quantisation, folded(every, runs))
    differing = folded((run.target for run in runs if run.agrees is False), runs)
    but = f", except where {listed(differing)} {'differ' if differing[1:] else 'differs'}" * bool(differing)
    skipped = f"; {listed(model.skipped)} cannot take this model and did not run" * bool(model.skipped)
    agree = f"{listed(folded(every, runs))} {'agree' if runs[1:] else 'agrees'}"
    return f"{agree} with the reference on {counted(len(model.cases), 'set')} of inputs{but}{skipped}."


def concluded(report: Report, findings: Sequence[Finding], strict: bool) -> Report:
    """One model's report with these findings, root cause first, and the verdict that they and its runs give."""
    model, severities = report.models[0], list(Severity)
    findings = sorted(findings, key=lambda f: (severities.index(f.severity), not f.inconclusive, _is_later(f)))
    verdict = verdict_of(findings, report.runs, strict)
    if verdict is Verdict.PASS:
        headline = _agreement(findings, report.runs, model)
    else:
        headline = _failure(findings[0]) if verdict is Verdict.FAIL else _doubt(findings, report.runs)
    return report.but(
        verdict=verdict,
        findings=tuple(finding.but(model=model.name) for finding in findings),
        models=(model.but(verdict=verdict, exit_code=exit_code_of(verdict), headline=headline),),
    )
