"""The report as Markdown, sized for a pull request's comment or a CI job's summary."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from xrt.core.report import Report, Severity, Verdict
from xrt.render import view

# GitHub refuses a comment of more than 65,536 characters.
MAX_CHARACTERS = 60_000
MAX_FINDINGS, MAX_OUTPUTS = 12, 8
# An underscore inside a word starts no emphasis, and names are full of them.
_MARKUP = re.compile(r"[\\`*\[\]<>|~&!$#]|(?<![^\W_])_|_(?![^\W_])")
# Hosts make links, mentions and emoji of these after escapes are gone, so a word joiner breaks them up.
_HOST_MARKUP = re.compile(r"(?<=@)(?=\w)|(?<=:)(?=//)|(?<=\bwww)(?=\.)|(?<=#)(?=\d)|(?<=:)(?=[a-z_+-]+:)", re.I)


def escape(text: object) -> str:
    return _MARKUP.sub(r"\\\g<0>", _HOST_MARKUP.sub("\u2060", view.plain(text)))


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(map(escape, row))} |" for row in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])


def _targets(part: Report) -> Iterator[str]:
    outputs = list(view.outputs(part).items())
    rows = []
    for run in part.runs:
        own = [(name, found[run.target]) for name, found in outputs[:MAX_OUTPUTS] if run.target in found]
        rows += [
            [run.target, "agrees" if found.agrees else "differs", name, *view.values(found), view.error_text(found)]
            for name, found in own
        ] or [[run.target, view.outcome(run), "", "", "", ""]]
    if rows:
        yield _table(["target", "result", "output", "worst value", "reference", "error / allowed"], rows)
    if len(outputs) > MAX_OUTPUTS:
        yield f"These are the worst {MAX_OUTPUTS} of {len(outputs)} outputs."


def _model(part: Report) -> Iterator[str]:
    model = part.models[0]
    yield from _targets(part)
    lines = []
    for finding in part.findings[:MAX_FINDINGS]:
        label = "accepted" if finding.accepted else finding.severity
        lines.append(f"- **{label}** ({finding.kind}, {finding.culprit}): {escape(finding.message)}")
        if finding.severity is not Severity.NOTE:
            lines += [f"  - {name}: {escape(text)}" for name, text in view.details(finding, model)]
    if len(part.findings) > MAX_FINDINGS:
        lines.append(f"- and {len(part.findings) - MAX_FINDINGS} more findings in report.json")
    if lines:
        yield "\n".join(lines)
    if model.accounted:
        yield f"**Accounted for:** {model.accounted.text}"
    if model.coverage:
        yield f"**Coverage:** {escape(model.coverage.text)}"
        if model.coverage.tried:
            yield f"**Tried:** {escape(model.coverage.tried.text)}"


def _blocks(report: Report) -> Iterator[str]:
    word, sentence = view.overall(report)
    if len(report.models) == 1:
        yield f"## xrt: {word.upper()} {escape(report.models[0].name)}"
        yield f"**Verdict:** {escape(sentence)}"
        yield from _model(report)
    else:
        yield f"## xrt: {word.upper()}"
        yield sentence
        models = sorted(report.models, key=lambda model: model.verdict is Verdict.PASS)
        yield _table(["model", "verdict", "summary"], [[m.name, view.verdict_word(m), m.headline] for m in models])
        for part in view.by_model(report):
            model = part.models[0]
            warned = any(finding.severity is Severity.WARNING for finding in part.findings)
            if warned or model.verdict not in (Verdict.PASS, None):
                yield f"### {view.verdict_word(model).upper()} {escape(model.name)}"
                yield from _model(part)
        if report.mendings or report.unchecked:
            yield "### Across all models"
    if report.mendings:
        yield f"**Mended:** {escape(', '.join(report.mendings))}"
    if report.unchecked:
        yield f"**Unchecked:** {escape(' '.join(report.unchecked))}"


def render(report: Report) -> str:
    text = "\n\n".join(_blocks(report)) + "\n"
    if len(text) > MAX_CHARACTERS:
        text = (
            text[:MAX_CHARACTERS].rpartition("\n")[0] + "\n\nThe rest is cut for length. The JSON report has it all.\n"
        )
    return text
