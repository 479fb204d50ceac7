"""What a replay needs, in the run folder's `record/`. `recording.py` reads it back."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from xrt.core.cases import Case
from xrt.core.report import Culprit, Finding, Kind, Severity
from xrt.formats.onnx import model as onnx_file
from xrt.formats.paired import Paired
from xrt.formats.pairing import Side
from xrt.graphs.graph import Graph
from xrt.judge.lab import Lab
from xrt.judge.noise import Allowance
from xrt.storage import archive
from xrt.storage.folder import ENTRIES

EXPORT = "model.onnx"
# The options that decide how the recorded cases are judged.
OPTIONS = ("on", "shape", "map", "state", "only_inputs", "strict", "atol", "rtol", "seed", "accepted")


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
    with np.errstate(all="ignore"):
        narrow = np.asarray(allowance.amount, np.float32)
    fits = np.allclose(narrow, allowance.amount, rtol=1e-6, atol=0)
    return {
        "amount": narrow if fits else np.asarray(allowance.amount),
        "unjudged": np.asarray(allowance.unjudged) if allowance.unjudged.any() else None,
        "unstable": allowance.unstable,
    }


def _allowances(lab: Lab, numbers: Mapping[Case, int]) -> list[dict[str, Any]]:
    """Those that took probes. The first is a few float steps, which a replay works out for itself."""
    if lab.bench.options.tolerance:
        return []
    return [
        {"unit": unit, "case": numbers[case], "stage": stage, "outputs": {k: _allowance(a) for k, a in found.items()}}
        for unit in dict.fromkeys([None, lab.unit])
        for (case, stage), found in lab.oracle_in(unit)._allowances.items()
        if stage and case in numbers and case not in lab.oracle_in(unit).unmeasured
    ]


def _side(side: Side) -> dict[str, Any]:
    return {
        "links": [[link.source.name, link.onnx.name, link.how, link.perm] for link in side.links],
        "missing": [port.name for port in side.missing],
        "extra": [port.name for port in side.extra],
    }


def _file_agreed(lab: Lab, paired: Paired) -> bool:
    """Whether some runtime ran the file on every ordinary case, and matched the reference."""
    ordinary = {case for case in lab.work.cases if not case.extreme}
    trials = [trial for trial in lab.trials if trial.paired is paired and ordinary <= trial.outputs.keys()]
    return lab.alone or any(trial.soft or not trial.failing_case for trial in trials)


def _data_files(path: Path) -> list[str]:
    """A model is parsed again only if the run folder holds something that could be its external data."""
    if all(entry.name in ENTRIES or entry.name.startswith(".xrt") for entry in path.parent.iterdir()):
        return []
    try:
        return onnx_file.data_files(onnx_file.parse(path), path)
    except onnx_file.Unreadable:
        return []


def _explains_the_file(lab: Lab, finding: Finding) -> bool:
    """Whether it says why the file gives wrong values, which only a check can find out."""
    on_file = any(trial.paired is lab.paired and str(trial) in finding.targets for trial in lab.trials)
    wrong = finding.kind in (Kind.MISMATCH, Kind.STATE, Kind.WEIGHTS) and finding.severity is Severity.ERROR
    return on_file and wrong and finding.culprit in (Culprit.EXPORT, Culprit.TENSORFLOW)


def _file(lab: Lab) -> dict[str, Any] | None:
    if not (lab.folder / EXPORT).exists():
        return None
    paired, report = lab.paired, lab.weights
    names = [EXPORT, *_data_files(lab.folder / EXPORT)]
    agreed = paired is not None and _file_agreed(lab, paired)
    doubted = any(
        f.inconclusive or (f.severity is Severity.ERROR and f.culprit is Culprit.EXPORT) for f in lab.findings
    )
    return {
        "checksums": {name: archive.checksum(lab.folder / name) for name in names},
        "agreed": agreed,
        "proved": agreed and not doubted,
        "unit": lab.unit,
        "findings": [finding.model_dump(mode="json") for finding in lab.obtained.findings],
        "diagnosis": [finding.model_dump(mode="json") for finding in lab.findings if _explains_the_file(lab, finding)],
        "states": [{key: state[key] for key in ("input", "output")} for state in lab.obtained.states],
        "pairing": paired and {"inputs": _side(paired.inputs), "outputs": _side(paired.outputs)},
        "weights": report
        and {**vars(report), "differences": [{**vars(d), "mended": None} for d in report.differences]},
    }


def _option(value: Any) -> Any:
    return dict(value) if isinstance(value, Mapping) else value


def write(lab: Lab) -> None:
    """Called once a check has been judged."""
    source, work = lab.source, lab.work
    numbers = {case: number for number, case in enumerate(work.cases)}
    scopes = {node.name: source.layers.of(node.name) for node in source.graph.walk()}
    document = {
        "options": {name: _option(getattr(lab.bench.options, name)) for name in OPTIONS},
        "environment": lab.environment.model_dump(mode="json"),
        "source": {
            "inputs": [vars(port) for port in source.inputs],
            "outputs": [vars(port) for port in source.outputs],
            "graph": _graph(source.graph),
            "constants": {name: [c.dtype, c.shape] for name, c in source.graph.constants.items()},
            "layers": sorted({layer for layer in scopes.values() if layer}),
            "states": source.states,
            "carry": source.carry,
        },
        "file": _file(lab),
        "cases": [vars(case) for case in work.cases],
        "reference": list(work.reference.values()),
        "twins": [
            {**vars(twin), "base": numbers[twin.base], "variant": numbers[twin.variant]}
            for twin in work.twins
            if twin.base in numbers and twin.variant in numbers
        ],
        "companions": work.companions,
        "domains": {name: vars(domain) for name, domain in work.domains.items()},
        "coverage": work.coverage.summary(source.layers).model_dump(mode="json"),
        "invariants": [vars(invariant) for invariant in lab.invariants],
        "allowances": _allowances(lab, numbers),
        "random": sorted(lab.oracle.random),
        "findings": [f.model_dump(mode="json") for f in lab.findings if f.kind is Kind.NONDETERMINISTIC],
    }
    archive.save(lab.folder, document)
