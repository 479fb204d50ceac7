"""Accept known findings, and report an acceptance whose finding has stopped occurring."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from xrt.core.options import Options
from xrt.core.report import Culprit, Finding, Kind, Report, Severity, Status, Verdict, exit_code_of, verdict_of
from xrt.core.wording import counted, listed


def _matches(rule: Mapping[str, Any], finding: Finding) -> bool:
    held: dict[str, Sequence[object]] = {
        "code": [getattr(finding, "code", None)],
        "kind": [finding.kind],
        "culprit": [finding.culprit],
        "layer": [finding.layer],
        "node": finding.nodes,
        "op": finding.ops,
    }
    return (
        all(rule[key] in values for key, values in held.items() if key in rule)
        and rule.get("message", "") in finding.message
        # A fault that has spread to another target is a new one.
        and ("targets" not in rule or (bool(finding.targets) and set(finding.targets) <= set(rule["targets"])))
    )


def _could_occur(rule: Mapping[str, Any], report: Report) -> bool:
    """Silence from a target that never got its turn does not show that its fault is gone."""
    tried = {run.target for run in report.runs if run.status not in (Status.ABSENT, Status.TIMEOUT)}
    if "targets" in rule:
        return tried.issuperset(rule["targets"])
    prefixes = {"tract": ("tract",), "onnxruntime": ("ort",), "tensorflow": ("tf",), "export": ("ort", "tract")}
    return any(target.startswith(prefixes.get(rule.get("culprit", ""), "")) for target in tried)


def _notice(report: Report, message: str, next_step: str, inconclusive: bool = False) -> Finding:
    return Finding(
        model=report.models[0].name,
        severity=Severity.WARNING,
        kind=Kind.PRECONDITION,
        culprit=Culprit.UNKNOWN,
        message=message,
        next=next_step,
        inconclusive=inconclusive,
    )


def _accepted(finding: Finding, rules: Sequence[Mapping[str, Any]]) -> Finding:
    reason = next((rule["reason"] for rule in rules if _matches(rule, finding)), None)
    if reason is None or (finding.severity is Severity.NOTE and not finding.inconclusive):
        return finding
    message = f"{finding.message} Accepted: {reason}"
    return finding.model_copy(
        update={"severity": Severity.NOTE, "inconclusive": False, "accepted": reason, "message": message}
    )


def apply(report: Report, options: Options, run: bool = True) -> Report:
    """One model's report with `options.accepted` turned into notes, and its verdict reached again."""
    if not options.accepted:
        return report
    from xrt.commands.summary import headline, root_cause_first

    findings = [_accepted(finding, options.accepted) for finding in report.findings]
    count = sum(finding.accepted is not None for finding in findings)
    for rule in options.accepted:
        if _could_occur(rule, report) and not any(_matches(rule, finding) for finding in report.findings):
            message = f"The accepted {rule.get('code') or rule['kind']} finding no longer occurs ({rule['reason']})."
            findings.append(_notice(report, message, "remove it from the accepted findings"))
    agreeing = [each for each in report.runs if each.status is Status.OK and each.agrees]
    failing = any(finding.severity is Severity.ERROR for finding in findings)
    if (
        count
        and not failing
        and (not any(each.status is Status.OK for each in report.runs) if run else not report.export)
    ):
        message = f"With {counted(count, 'finding')} accepted, nothing is left that {'ran' if run else 'was exported'}."
        findings.append(_notice(report, message, "mend the finding, or add a target that can run the model", True))
    findings = root_cause_first(findings)
    verdict, model = verdict_of(findings, report.runs, options.strict), report.models[0]
    text = headline(verdict, findings, report.runs, len(model.cases))
    if verdict is Verdict.PASS and count:
        rest = f"; no other in {listed(each.target for each in agreeing)}" if agreeing else ""
        text = f"with {counted(count, 'accepted finding')}{rest}."
    model = model.model_copy(update={"verdict": verdict, "exit_code": exit_code_of(verdict), "headline": text})
    return report.model_copy(update={"verdict": verdict, "findings": tuple(findings), "models": (model,)})
