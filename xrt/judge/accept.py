"""Accept known findings, and report an acceptance whose finding has stopped occurring."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from xrt.core import targets
from xrt.core.findings import of_command
from xrt.core.options import Options
from xrt.core.report import Culprit, Finding, Report, Severity, Status
from xrt.judge.verdict import concluded


def _matches(rule: Mapping[str, Any], finding: Finding) -> bool:
    held: dict[str, Sequence[object]] = {
        "code": [finding.code],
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
    culprit = rule.get("culprit")
    able = {t.name for t in targets.known() if culprit in (t.family, Culprit.EXPORT if t.reads_onnx else t.family)}
    return any(not able or re.split("[:@+=]", target)[0] in able for target in tried)


def _accepted(finding: Finding, rules: Sequence[Mapping[str, Any]]) -> Finding:
    reason = next((rule["reason"] for rule in rules if _matches(rule, finding)), None)
    if reason is None or (finding.severity is Severity.NOTE and not finding.inconclusive):
        return finding
    return of_command.accepted(finding, reason)


def _unused(report: Report, rules: Sequence[Mapping[str, Any]]) -> list[Finding]:
    return [
        of_command.unused_acceptance(rule.get("code") or rule["kind"], rule["reason"])
        for rule in rules
        if _could_occur(rule, report) and not any(_matches(rule, finding) for finding in report.findings)
    ]


def apply(report: Report, options: Options, run: bool = True) -> Report:
    """One model's report with `options.accepted` turned into notes, and its verdict reached again."""
    if not options.accepted:
        return report
    findings = [_accepted(finding, options.accepted) for finding in report.findings] + _unused(report, options.accepted)
    count = sum(finding.accepted is not None for finding in findings)
    left = any(each.status is Status.OK for each in report.runs) if run else report.export
    if count and not left and not any(finding.severity is Severity.ERROR for finding in findings):
        findings.append(of_command.all_accepted(count, run))
    return concluded(report, findings, options.strict)
