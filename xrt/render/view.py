"""What the file renderers share: a report cut by model, and its parts as plain text."""

from __future__ import annotations

from collections.abc import Iterator

from xrt.core.cases import output_of
from xrt.core.report import Comparison, Finding, ModelSummary, Report, Run, Status, Verdict
from xrt.core.wording import COUNTED as COUNTED
from xrt.core.wording import listed, number
from xrt.render import quantised as quantised
from xrt.render import terminal


def plain(text: object) -> str:
    """One line with no control characters, nor the two others that XML forbids."""
    return terminal.printable(str(text)).replace("\ufffe", "\\ufffe").replace("\uffff", "\\uffff")


def by_model(report: Report) -> list[Report]:
    """One report for each model. What a merged report says only once stays with the whole."""
    if len(report.models) == 1:
        return [report]
    return [
        Report(
            verdict=model.verdict or Verdict.INCONCLUSIVE,
            export=model.export,
            findings=tuple(finding for finding in report.findings if finding.model == model.name),
            runs=tuple(run for run in report.runs if run.model == model.name),
            models=(model,),
            environment=report.environment,
        )
        for model in report.models
    ]


def screen(report: Report) -> str:
    return "\n".join(map(plain, terminal.render(report).plain.split("\n")))


def verdict_word(model: ModelSummary) -> str:
    return model.verdict.value if model.verdict else "error"


def overall(report: Report) -> tuple[str, str]:
    """The word and the sentence that a report opens with."""
    words = [verdict_word(model) for model in report.models]
    if len(words) == 1:
        return words[0], report.models[0].headline
    tally = ", ".join(f"{words.count(word)} {word}" for word in (*Verdict, "error") if word in words)
    return "error" if "error" in words else report.verdict.value, f"{len(words)} models: {tally}."


def outcome(run: Run) -> str:
    if run.status is not Status.OK:
        return run.status.value
    return "not judged" if run.agrees is None else "agrees" if run.agrees else "differs"


def score(found: Comparison) -> float:
    """The error in units of its allowance, for ordering."""
    if found.error is None or not found.allowed or found.error != found.error:
        return 0.0 if found.agrees else float("inf")
    return found.error / found.allowed


def outputs(part: Report) -> dict[str, dict[str, Comparison]]:
    """Each output's worst comparison by target, with the worst output first."""

    def badness(found: Comparison) -> tuple[bool, float]:
        return not found.agrees, score(found)

    table: dict[str, dict[str, Comparison]] = {}
    for run in part.runs:
        for found in sorted(run.outputs, key=badness):
            table.setdefault(output_of(found.output), {})[run.target] = found
    return dict(sorted(table.items(), key=lambda item: max(map(badness, item[1].values())), reverse=True))


def values(found: Comparison) -> tuple[str, str]:
    """The target's value and the reference's, with enough digits to tell them apart."""
    if found.expected is None or found.actual is None:
        return "" if found.actual is None else str(found.actual), ""
    return number(found.actual, found.expected), number(found.expected, found.actual)


def error_text(found: Comparison) -> str:
    if found.error and found.allowed is None:  # in a quantised file, which has no allowance
        return f"{found.error:.2g}"
    if found.error is None or found.allowed is None:
        return "equal" if found.agrees else "differs"
    return f"{found.error:.2g} / {found.allowed:.2g}"


def details(finding: Finding, model: ModelSummary) -> Iterator[tuple[str, str]]:
    fields = {
        "targets": listed(finding.targets),
        "where": finding.where or finding.layer,
        "nodes": listed(finding.nodes, 8),
        "ops": listed(finding.ops, 8),
        "case": finding.case,
        "why": finding.why,
        "effect": finding.effect,
        "next": finding.next,
        "repro": terminal.repro_command(finding, model.folder),
    }
    return ((label, text) for label, text in fields.items() if text)


def finding_text(finding: Finding, model: ModelSummary) -> str:
    lines = [finding.message, f"culprit: {finding.culprit}", *map(": ".join, details(finding, model))]
    return "\n".join(map(plain, lines))
