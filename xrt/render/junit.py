"""The report as JUnit XML: a suite for each model, with a test for its verdict and one for each target."""

from __future__ import annotations

from xml.etree import ElementTree

from junitparser import Error, Failure, JUnitXml, Skipped, TestCase, TestSuite

from xrt.core.report import ModelSummary, Report, Run, Severity, Status, Verdict
from xrt.render import view


def _verdict_case(part: Report, model: ModelSummary) -> TestCase:
    case = TestCase("verdict", view.plain(model.name), model.seconds)
    screen = view.screen(part)
    if model.verdict is Verdict.PASS:
        case.system_out = screen
        return case
    # An inconclusive check is an error, not a skip: CI pages show a skip as green, and the command exits 3.
    result = (Failure if model.verdict is Verdict.FAIL else Error)(view.plain(model.headline), view.verdict_word(model))
    result.text = screen
    case.result = [result]
    return case


def _target_case(part: Report, model: ModelSummary, run: Run) -> TestCase:
    case = TestCase(view.plain(run.target), view.plain(model.name), model.target_seconds.get(run.target))
    own = [finding for finding in part.findings if run.target in finding.targets]
    errors = [finding for finding in own if finding.severity is Severity.ERROR]
    accepted = [finding for finding in own if finding.accepted]
    if errors:
        failure = Failure(view.plain(errors[0].message), errors[0].kind.value)
        failure.text = "\n\n".join(view.finding_text(finding, model) for finding in errors)
        case.result = [failure]
    elif accepted:
        case.result = [Skipped(view.plain(accepted[0].message))]
    elif run.status is not Status.OK or not run.agrees:
        case.result = [Skipped(view.plain(f"{view.outcome(run)}: {run.detail or 'see the verdict'}"))]
    return case


def render(report: Report) -> str:
    xml = JUnitXml("xrt")
    for part in view.by_model(report):
        model = part.models[0]
        suite = TestSuite(view.plain(model.name))
        suite.add_testcases([_verdict_case(part, model), *(_target_case(part, model, run) for run in part.runs)])
        xml.append(suite)  # add_testsuite would merge suites that look alike
    xml.update_statistics()
    for suite, model in zip(xml, report.models):  # the targets' times are parts of the verdict's, and must not be added
        suite.time = model.seconds or 0.0
    xml.time = round(sum(suite.time for suite in xml), 3)
    tree = ElementTree.fromstring(xml.tostring())
    ElementTree.indent(tree)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(tree, encoding="unicode") + "\n"
