"""What a replay needs, in the run folder's `record/`. `recording.py` reads it back."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from xrt.core import spill
from xrt.core.cases import Case
from xrt.core.options import Options
from xrt.core.report import Culprit, Finding, Kind, Severity
from xrt.formats.onnx import model as onnx_file
from xrt.formats.onnx.exporting import NAME as EXPORT
from xrt.formats.pairing import Side
from xrt.graphs.graph import Graph
from xrt.judge.noise import Allowance
from xrt.judge.standard import Outcome
from xrt.sources.subject import Subject
from xrt.storage import archive
from xrt.storage.folder import ENTRIES

# The options that decide how the recorded cases are judged.
OPTIONS = ("on", "shape", "map", "state", "only_inputs", "strict", "atol", "rtol", "seed", "accepted")
LATER_OPTIONS = ("pulse", "pulse_axis", "max_drop")


def _graph(graph: Graph) -> dict[str, Any]:
    """The source's structure, without its weights."""
    nodes = [
        {
            **vars(node),
            "attrs": {key: value for key, value in node.attrs.items() if isinstance(value, int | float | str)},
            "bodies": {key: _graph(body) for key, body in node.bodies.items()},
        }
        for node in graph.nodes
    ]
    return {"nodes": nodes, "inputs": graph.inputs, "outputs": graph.outputs}


def _allowance(allowance: Allowance) -> dict[str, Any]:
    amount = np.asarray(allowance.amount)
    with np.errstate(all="ignore"):
        (narrow,) = spill.blockwise(lambda part: [part.astype(np.float32)], amount)
    fits = all(np.allclose(ours, theirs, rtol=1e-6, atol=0) for theirs, ours in spill.blocks(amount, narrow))
    return {
        "amount": narrow if fits else amount,
        "unjudged": np.asarray(allowance.unjudged) if allowance.unjudged.any() else None,
        "unstable": allowance.unstable,
    }


def _allowances(outcome: Outcome, numbers: Mapping[Case, int]) -> list[dict[str, Any]]:
    """Those that took probes. The first is a few float steps, which a replay works out for itself."""
    return [
        {"unit": unit, "case": numbers[case], "stage": stage, "outputs": {k: _allowance(a) for k, a in found.items()}}
        for unit in dict.fromkeys([None, *(outcome.standard.oracle_for(trial).unit for trial in outcome.trials)])
        for (case, stage), found in outcome.standard.oracle.in_unit(unit).measurements().items()
        if case in numbers and not outcome.session.options.tolerance
    ]


def _side(side: Side) -> dict[str, Any]:
    return {
        "links": [[link.source.name, link.onnx.name, link.how, link.perm] for link in side.links],
        "missing": [port.name for port in side.missing],
        "extra": [port.name for port in side.extra],
    }


def _file_agreed(outcome: Outcome) -> bool:
    """Whether some runtime ran the file on every ordinary case, and matched the reference."""
    ordinary = {case for case in outcome.standard.work.cases if not case.extreme}
    trials = [trial for trial in outcome.file_trials if ordinary <= trial.outputs.keys()]
    return outcome.alone or any(trial.soft or not trial.failing_case for trial in trials)


def _data_files(path: Path) -> list[str]:
    """A model is parsed again only if the run folder holds something that could be its external data."""
    if all(entry.name in ENTRIES or entry.name.startswith(".xrt") for entry in path.parent.iterdir()):
        return []
    try:
        return onnx_file.data_files(onnx_file.parse(path), path)
    except onnx_file.Unreadable:
        return []


def _explains_the_file(outcome: Outcome, finding: Finding) -> bool:
    """Whether it says why the file gives wrong values, which only a check can find out."""
    on_file = any(str(trial) in finding.targets for trial in outcome.file_trials)
    wrong = finding.kind in (Kind.MISMATCH, Kind.STATE, Kind.WEIGHTS) and finding.severity is Severity.ERROR
    return (
        (on_file or (outcome.quantisation is not None and not finding.targets))
        and wrong
        and finding.culprit in (Culprit.EXPORT, Culprit.TENSORFLOW)
    )


def _plain(findings: Iterable[Finding]) -> list[dict[str, Any]]:
    return [finding.model_dump(mode="json") for finding in findings]


def _file(outcome: Outcome, findings: Sequence[Finding]) -> dict[str, Any] | None:
    folder, paired, report = outcome.session.staging, outcome.paired, outcome.weights
    if not (folder / EXPORT).exists():
        return None
    agreed = _file_agreed(outcome)
    doubted = any(f.inconclusive or (f.severity is Severity.ERROR and f.culprit is Culprit.EXPORT) for f in findings)
    return {
        "checksums": {name: archive.checksum(folder / name) for name in [EXPORT, *_data_files(folder / EXPORT)]},
        "agreed": agreed,
        "proved": agreed and not doubted,
        "unit": outcome.unit,
        "findings": _plain(outcome.export.findings),
        "diagnosis": _plain(finding for finding in findings if _explains_the_file(outcome, finding)),
        "states": [{"input": input_, "output": output} for output, input_ in outcome.export.states.items()],
        "pairing": paired and {"inputs": _side(paired.inputs), "outputs": _side(paired.outputs)},
        "weights": report
        and {**vars(report), "differences": [{**vars(d), "mended": None} for d in report.differences]},
    }


def _source(source: Subject) -> dict[str, Any]:
    return {
        "inputs": [vars(port) for port in source.inputs],
        "outputs": [vars(port) for port in source.outputs],
        "graph": _graph(source.graph),
        "constants": {name: [c.dtype, c.shape] for name, c in source.graph.constants.items()},
        "layers": sorted({layer for node in source.graph.walk() if (layer := source.layers.of(node.name))}),
        "states": source.states,
        "carry": source.carry,
        "ordered": source.ordered,
    }


def _options(options: Options, names: Iterable[str]) -> dict[str, Any]:
    values = {name: getattr(options, name) for name in names}
    return {name: dict(value) if isinstance(value, Mapping) else value for name, value in values.items()}


def write(outcome: Outcome, findings: Sequence[Finding]) -> None:
    """Called once a check has been judged."""
    session, standard, work = outcome.session, outcome.standard, outcome.standard.work
    numbers = {case: number for number, case in enumerate(work.cases)}
    twins = [twin for twin in work.twins if twin.base in numbers and twin.variant in numbers]
    document = {
        "options": _options(session.options, OPTIONS),
        # Beside the options, of which the first release takes no others.
        "later_options": _options(session.options, LATER_OPTIONS),
        "labels": work.labels,
        "tables": outcome.source.tables_cut_off(),
        "pinned": [str(trial) for trial in outcome.file_trials] if session.options.versions_from else [],
        "environment": session.environment.model_dump(mode="json"),
        "source": _source(outcome.source),
        "file": _file(outcome, findings),
        "cases": [vars(case) for case in work.cases],
        "reference": list(work.reference.values()),
        "twins": [{**vars(twin), "base": numbers[twin.base], "variant": numbers[twin.variant]} for twin in twins],
        "companions": work.companions,
        "domains": {name: vars(domain) for name, domain in work.domains.items()},
        "coverage": work.coverage.summary(outcome.source.layers).model_dump(mode="json"),
        "invariants": [vars(invariant) for invariant in standard.invariants],
        "allowances": _allowances(outcome, numbers),
        "random": sorted(standard.oracle.random),
        "findings": _plain(finding for finding in findings if finding.kind is Kind.NONDETERMINISTIC),
    }
    archive.save(session.staging, document)
