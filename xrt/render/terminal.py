"""The report as one screen of text, verdict first. Styles are added here and dropped when output is piped."""

from __future__ import annotations

import itertools
import os
import shlex
import subprocess
import sys
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from rich.filesize import decimal
from rich.text import Text

from xrt.core import spans
from xrt.core.cases import output_of, shape_text
from xrt.core.report import Comparison, Finding, Kind, ModelSummary, Report, Run, Severity, Status, Verdict
from xrt.core.wording import listed, number, printable
from xrt.render import quantised

_COLOURS = {Verdict.PASS: "green", Verdict.FAIL: "red", Verdict.INCONCLUSIVE: "yellow", None: "red"}
SEVERITY_STYLES = {Severity.ERROR: "red", Severity.WARNING: "yellow", Severity.NOTE: "dim"}
# What fits one screen. The report file has everything.
MAX_OUTPUTS, MAX_FINDINGS, MAX_INPUTS = 2, 6, 4
_LABEL = 10


def wrapped(lead: str, text: str, width: int, style: str = "dim") -> Text:
    lines = textwrap.wrap(printable(text), max(width - len(lead), 30), break_long_words=False, break_on_hyphens=False)
    return Text.assemble((lead, style), ("\n" + " " * len(lead)).join(lines))


def _field(label: str, text: str, width: int, style: str = "dim") -> Text:
    return wrapped(f"  {label:<{_LABEL}}", text, width, style)


def _table(rows: Sequence[Sequence[str]], styles: Sequence[str]) -> Iterator[Text]:
    rows = [[printable(cell) for cell in row] for row in rows]
    sizes = [max(len(row[i]) for row in rows if len(row) > i) for i in range(max(map(len, rows)))]
    for row, style in zip(rows, styles):
        cells = [cell.ljust(size) if i == 0 else cell.rjust(size) for i, (cell, size) in enumerate(zip(row, sizes))]
        yield Text("  " + "    ".join(cells).rstrip(), style)


def _error_cell(found: Comparison) -> str:
    if found.error is None or found.allowed is None:
        return "differs" if not found.agrees else "equal" if found.actual == found.expected else "a tie"
    return f"{found.error:.2g} / {found.allowed:.2g}"


def _cells(each: Comparison, bounded: bool) -> list[str]:
    if each.expected is None:
        values = [str(each.actual or ""), ""]
    else:
        values = [number(each.actual, each.expected), number(each.expected, each.actual)]
    return [*values, _error_cell(each)] + ([f"{each.rows_outside or 0} of {each.rows} rows"] if bounded else [])


def _by_span(found: Mapping[str, Comparison], runs: Sequence[Run]) -> dict[str, Comparison]:
    """Neighbouring releases that fare alike share a row, which shows the worst of them."""

    def fate(target: str) -> object:
        return (spans.split(target)[0], found[target].agrees) if target in found and target in scanned else target

    every, scanned, rows = [run.target for run in runs], {run.target for run in runs if run.scanned}, {}
    for _, group in itertools.groupby(every, fate):
        if names := [target for target in group if target in found]:
            rows[spans.folded(names, runs)[0]] = max(map(found.__getitem__, names), key=lambda c: c.error or 0)
    return rows


def _output_table(model: ModelSummary, output: str, runs: Sequence[Run]) -> Iterator[Text]:
    found = {run.target: next((c for c in run.outputs if output_of(c.output) == output), None) for run in runs}
    shown = {target: comparison for target, comparison in found.items() if comparison}
    bounds = next((i for i in model.invariants if i.output == output and i.low is not None), None)
    shape = next(port.shape for port in model.outputs if port.name == output)
    rows = [[f"{output} {shape_text(shape)}", "worst value", "reference", "error / allowed"]]
    rows[0] += [f"outside {bounds.text.removeprefix('in ')}"] if bounds else []
    shown = _by_span(shown, runs)
    rows += [[target, *_cells(each, bounded=bounds is not None)] for target, each in shown.items()]
    yield from _table(rows, ["bold"] + ["" if each.agrees else "red" for each in shown.values()])


def _tables(model: ModelSummary, runs: Sequence[Run], width: int) -> Iterator[Text]:
    def badness(output: str) -> tuple[bool, float]:
        found = [c for run in runs for c in run.outputs if output_of(c.output) == output]
        return any(not c.agrees for c in found), max((c.error or 0) / (c.allowed or 1) for c in found)

    outputs = sorted(dict.fromkeys(output_of(c.output) for run in runs for c in run.outputs), key=badness, reverse=True)
    if model.quantisation and (
        model.quantisation.losses or any(c.error and c.allowed is None for r in runs for c in r.outputs)
    ):
        outputs = []
        yield Text()
        yield from _table(*quantised.table(model.quantisation, runs))
    for output in outputs[:MAX_OUTPUTS]:
        yield Text()
        yield from _output_table(model, output, runs)
    if rest := outputs[MAX_OUTPUTS:]:
        state = "some differ" if any(badness(name)[0] for name in rest) else "all agree"
        yield wrapped("  ", f"and {listed(rest, 4)}: {state}", width)
    yield from _stopped(runs, width)


def _stopped(runs: Sequence[Run], width: int) -> Iterator[Text]:
    stopped: dict[str, list[str]] = {}
    for run in (run for run in runs if run.status is not Status.OK):
        detail = f" ({run.detail})" if run.status in (Status.ABSENT, Status.TIMEOUT) else ""
        stopped.setdefault(f"{run.status}{detail}", []).append(run.target)
    for text, names in stopped.items():
        yield from (wrapped("  ", f"{name}: {text}", width) for name in spans.folded(names, runs))


def repro_command(finding: Finding, folder: str | None) -> str | None:
    if not finding.repro:
        return None
    path = str(Path(folder or ".") / finding.repro)
    words = ["python", os.path.join(".", path) if path.startswith("-") else path]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def _explanation(finding: Finding, folder: str | None, width: int, said: set[str]) -> Iterator[Text]:
    nodes = f"{'node' if len(finding.nodes) == 1 else 'nodes'} {listed(finding.nodes, 3)}" if finding.nodes else None
    where = f"{finding.where}   ({nodes})" if finding.where and nodes else finding.where or nodes
    repro = repro_command(finding, folder)
    fields = {"where": where, "why": finding.why, "effect": finding.effect, "next": finding.next}
    yield from (_field(label, text, width) for label, text in fields.items() if text and text not in said)
    if repro and repro not in said:
        yield _field("repro", repro, sys.maxsize)  # on one line, so that it can be pasted
    said.update(filter(None, [*fields.values(), repro]))


def _findings(model: ModelSummary, findings: Sequence[Finding], width: int) -> Iterator[Text]:
    shown = [finding for finding in findings if finding.kind is not Kind.MENDED]
    said: set[str] = set()
    for finding in shown[:MAX_FINDINGS]:
        lines = list(_explanation(finding, model.folder, width, said)) if finding.severity is not Severity.NOTE else []
        if finding.message not in model.headline:
            blame = (
                f" ({finding.culprit})"
                if finding.severity is not Severity.NOTE and finding.kind is not Kind.INVARIANT
                else ""
            )
            lines.insert(0, _field(finding.severity, finding.message + blame, width, SEVERITY_STYLES[finding.severity]))
        if (
            len(lines) > 1
            or (lines and finding is shown[0])
            or (lines and _is_explained(shown[shown.index(finding) - 1]))
        ):
            yield Text()
        yield from lines
    if len(shown) > MAX_FINDINGS:
        yield _field("", f"and {len(shown) - MAX_FINDINGS} more findings in report.json", width)


def _is_explained(finding: Finding) -> bool:
    return finding.severity is not Severity.NOTE and bool(
        finding.nodes or finding.next or finding.why or finding.effect
    )


def _of_cases(model: ModelSummary) -> Iterator[tuple[str, str]]:
    if domains := [f"{port.name} {shape_text(port.shape)}: {port.domain}" for port in model.inputs if port.domain]:
        more = f"; and {len(domains) - MAX_INPUTS} more" if domains[MAX_INPUTS:] else ""
        yield "inputs", "; ".join(domains[:MAX_INPUTS]) + more
    yield from quantised.facts(model.quantisation) if model.quantisation else ()
    if model.accounted:
        yield "accounted", model.accounted.text
    if model.verdict is not Verdict.FAIL:
        if model.coverage:
            yield "coverage", model.coverage.text
            if model.coverage.tried:
                yield "tried", model.coverage.tried.text
        held = [f"{i.output} {i.text} ({i.status})" for i in model.invariants if i.text != "finite"]
        if held or model.properties:
            yield "also true", "; ".join([*held[:3], *model.properties])


def cost_text(run: Run) -> str:
    assert run.cost
    load, call = (
        f"{1000 * s:.3g} ms" if s < 1 else f"{s:.3g} s" for s in (run.cost.load_seconds, run.cost.call_seconds)
    )
    unit = "a pulse" if run.delay is not None else "a call"
    return f"{decimal(run.cost.bytes)}, loads in {load}, {call} {unit} on case {run.cost.case}"


def _of_run(run: Run) -> Iterator[tuple[str, str]]:
    if run.placement:
        elsewhere = f"; on the CPU: {listed(run.placement.elsewhere, 5)}" if run.placement.elsewhere else ""
        yield "device", f"{run.target} ran {run.placement.placed} of {run.placement.total} ops{elsewhere}"
    if run.cost and run.cost.alone:
        yield "cost", f"{run.target}: {cost_text(run)}"
    if run.file:
        yield "form", f"{run.target} ran {run.file}, which is beside the export"
    if run.notice:
        yield "set-up", run.notice
    if skipped := sum(comparison.unjudged for comparison in run.outputs):
        yield (
            "ties",
            f"{skipped:,} values that rounding alone can change were not judged in {spans.split(run.target)[0]}",
        )


def _facts(report: Report, model: ModelSummary) -> Iterator[tuple[str, str]]:
    yield from _of_cases(model)
    yield from dict.fromkeys(fact for run in report.runs for fact in _of_run(run))
    if model.state:
        yield "state", "; ".join(f"feed {state.output} to {state.input} on the next call" for state in model.state)
    if saved := [state.input for state in model.state if not state.zero]:
        yield "", f"the first value of {listed(saved)} is not zero: it is the saved one, which is in io.npz"
    if report.mendings:
        yield "mended", f"{listed(report.mendings)}: your own tf2onnx command would give a different file (see --stock)"
    if report.unchecked:
        yield "unchecked", " ".join(report.unchecked)
    if model.folder:
        cached = " (from the cache; --no-cache runs it again)" if model.cached else ""
        yield "export" if model.export else "folder", str(Path(model.folder) / (model.export or "")) + cached


def _verdict_line(verdict: Verdict | None, text: str, width: int) -> Text:
    return wrapped(f"{(verdict or 'error').upper()}  ", text, width, f"bold {_COLOURS[verdict]}")


def _one(report: Report, model: ModelSummary, width: int) -> Iterator[Text]:
    yield _verdict_line(model.verdict, model.headline, width)
    yield from _tables(model, report.runs, width)
    yield from _findings(model, report.findings, width)
    yield Text()
    yield from (_field(label, text, width) for label, text in _facts(report, model))


def _advice(report: Report, model: ModelSummary) -> list[str]:
    own = (f.next for f in report.findings if f.model == model.name and f.severity is not Severity.NOTE)
    return list(dict.fromkeys(filter(None, own)))[:MAX_FINDINGS]


def _many(report: Report, width: int) -> Iterator[Text]:
    counts = Counter(model.verdict for model in report.models)
    tally = ", ".join(
        f"{counts[verdict]} {verdict or 'not checked'}" for verdict in (*Verdict, None) if counts[verdict]
    )
    yield _verdict_line(None if counts[None] else report.verdict, f"{len(report.models)} models: {tally}.", width)
    yield Text()
    size = max(len(printable(model.name)) for model in report.models)
    for model in report.models:
        lead = f"  {(model.verdict or 'error').upper():<14}{printable(model.name):<{size}}  "
        yield wrapped(lead, model.headline, width, _COLOURS[model.verdict])
        yield from (wrapped(f"{'next  ':>{len(lead)}}", text, width) for text in _advice(report, model))


def render(report: Report, width: int = 110) -> Text:
    lines = _one(report, report.models[0], width) if len(report.models) == 1 else _many(report, width)
    return Text("\n").join(lines)
