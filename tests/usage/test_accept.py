from pathlib import Path

import pytest

import xrt
from xrt import Culprit, Finding, Kind, Report, Run, Severity, Status, Verdict
from xrt.core import acceptance
from xrt.core.report import ModelSummary
from xrt.judge import accept

KNOWN = {"kind": "cannot-run", "targets": ["tract"], "reason": "served by onnxruntime"}


def refused_by(*targets, ran=("ort",), rules=(KNOWN,)):
    finding = Finding(
        severity=Severity.ERROR, kind=Kind.CANNOT_RUN, culprit=Culprit.TRACT, targets=targets, message="No such op."
    )
    runs = [Run(target=target, status=Status.OK, agrees=True) for target in ran]
    runs += [Run(target=target, status=Status.CANNOT_RUN) for target in targets]
    model = ModelSummary(name="m", path="m", verdict=Verdict.FAIL, exit_code=1, headline="")
    report = Report(verdict=Verdict.FAIL, findings=[finding] if targets else [], runs=runs, models=[model])
    return accept.apply(report, xrt.Options(accepted=rules))


def test_an_accepted_finding_passes_and_stays_in_view():
    report = refused_by("tract")

    assert (report.verdict, report.exit_code) == (Verdict.PASS, 0)
    assert (report.findings[0].severity, report.findings[0].accepted) == (Severity.NOTE, KNOWN["reason"])
    assert "1 accepted finding" in report.models[0].headline


def test_a_fault_that_spreads_to_another_target_fails_again():
    assert refused_by("tract", "ort", ran=["tf:graph"]).verdict is Verdict.FAIL


def test_accepting_all_that_could_have_run_proves_nothing():
    assert refused_by("tract", ran=[]).verdict is Verdict.INCONCLUSIVE


def test_an_acceptance_that_is_no_longer_needed_is_reported_if_its_target_ran():
    (finding,) = refused_by(ran=["ort", "tract"]).findings

    assert finding.severity is Severity.WARNING and "no longer occurs" in finding.message
    assert refused_by(ran=["ort"]).findings == ()


def test_the_run_folder_agrees_with_the_verdict_and_forgets_a_withdrawn_acceptance(project, workers):
    def run(rules):
        report = xrt.check("good.onnx", onnx="lost.onnx", on="ort", accepted=rules, diagnosis_time=0, workers=workers)
        saved = Report.model_validate_json((Path(report.models[0].folder) / "report.json").read_text())
        assert (saved.verdict, saved.findings) == (report.verdict, report.findings)
        return report

    errors = [finding for finding in run([]).findings if finding.severity is Severity.ERROR]
    rules = [{"kind": finding.kind.value, "culprit": finding.culprit.value, "reason": "logits"} for finding in errors]

    assert errors
    for _ in range(2):  # the second comes from the cache
        report = run(rules)
        assert report.verdict is Verdict.PASS
        assert not any("no longer" in finding.message for finding in report.findings)
    assert run([]).verdict is Verdict.FAIL


def test_a_rule_may_be_made_of_a_findings_own_values():
    acceptance.validate({"kind": Kind.CRASH, "culprit": Culprit.EXPORT, "targets": ("ort",), "reason": "known"}, "It")

    with pytest.raises(xrt.UsageError, match="It has the unknown culprit trakt"):
        acceptance.validate({"code": "any", "culprit": "trakt", "reason": "known"}, "It")
