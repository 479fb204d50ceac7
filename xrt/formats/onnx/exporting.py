"""Obtain the ONNX file, by exporting or from --onnx, and validate it."""

from __future__ import annotations

import dataclasses
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from xrt.core.errors import Stopped
from xrt.core.report import Culprit, Finding, Kind, Severity
from xrt.core.tensors import is_float
from xrt.core.wording import gist, listed
from xrt.formats.onnx import model as onnx_file
from xrt.formats.onnx import validity as graph_checks
from xrt.formats.onnx.model import OnnxModel, Unreadable
from xrt.formats.onnx.validity import Blocker
from xrt.sources.subject import Bench, OnnxFile, Subject, TfModel
from xrt.workers.launch import Worker

# More tensors than this make a cut that nobody would want to feed.
MAX_CUT_TENSORS = 4


@dataclass
class Obtained:
    """`file` is None when there is nothing that could be run."""

    file: OnnxFile | None = None
    findings: list[Finding] = field(default_factory=list)
    mendings: list[dict[str, str]] = field(default_factory=list)
    states: list[dict[str, Any]] = field(default_factory=list)
    blockers: list[Blocker] = field(default_factory=list)


def _invalid(message: str, **details: Any) -> Finding:
    return Finding(severity=Severity.ERROR, kind=Kind.INVALID_GRAPH, culprit=Culprit.EXPORT, message=message, **details)


def convert(source: TfModel, path: Path, stock: bool, worker: Worker | None = None, **arguments: Any) -> Any:
    """Run the converter in `worker`, by default xrt's own plugin-free one. Raises `Stopped` if it raises or dies."""
    bench, spec = source.bench, source.spec
    worker = worker or bench.workers.tensorflow()
    loader = source.worker if bench.python else worker
    request = bench.clock.request
    if stock:
        command = request(loader, "formats.onnx.export.stock.arguments", spec=spec, folder=str(bench.scratch))
        return request(
            worker, "formats.onnx.export.run.export_stock", arguments=command, path=str(path), opset=bench.options.opset
        )
    if bench.python:  # the user's environment may have no converter
        bundle = bench.scratch / "bundle.json"
        if not bundle.exists():
            request(loader, "sources.tensorflow.describe.write_bundle", spec=spec, path=str(bundle))
        spec = dataclasses.replace(spec, form="bundle", path=str(bundle), from_=(), to=())
    return request(
        worker, "formats.onnx.export.run.export", spec=spec, path=str(path), opset=bench.options.opset, **arguments
    )


def _source_name(node: str) -> str:
    return re.sub(r"(Stateful)?PartitionedCall(_\d+)?/", "", node)


def _blockers(source: TfModel, reported: Sequence[dict[str, Any]]) -> list[Blocker]:
    found = []
    for item in reported:
        node = source.graph.by_name.get(item["node"]) or source.graph.by_name.get(_source_name(item["node"]))
        op = item["op"] or (node.op if node else item["node"].rpartition("/")[2])
        found.append(Blocker(node.name if node else item["node"], op, gist(item["reason"])))
    return found


def run_export(source: TfModel, path: Path, stock: bool) -> Obtained:
    """Export to `path`. The result has no `file` yet; `validate` opens it."""
    try:
        result = convert(source, path, stock)
    except Stopped as stop:
        if stop.status == "timeout":
            raise
        path.unlink(missing_ok=True)
        failure = _invalid(
            f"The converter {'crashed' if stop.status == 'crashed' else 'raised'}: {gist(stop.message)}."
        )
        # The stock route can raise before it reaches any op, so ask xrt's own what else would block.
        probe = _try_export(source, mend=False) if stock else None
        return Obtained(findings=[failure], blockers=_blockers(source, probe["blockers"] if probe else []))
    return Obtained(None, [], result["mendings"], result["states"], _blockers(source, result["blockers"]))


def _try_export(source: TfModel, **arguments: Any) -> Any:
    try:
        return convert(source, source.bench.scratch / "trial.onnx", stock=False, **arguments)
    except Stopped:
        return None


def open_file(bench: Bench, path: Path, copy_to: Path | None = None) -> OnnxFile:
    """Raises `Unreadable`. With `copy_to`, it is the copy that runs, so the run folder holds what was checked."""
    proto = onnx_file.parse(path)
    data = onnx_file.data_files(proto, path)
    if copy_to:
        shutil.copyfile(path, copy_to)
        onnx_file.copy_with_data(path, data, copy_to.parent)
    folder = bench.scratch / f"onnx-{len(list(bench.scratch.iterdir()))}"
    return OnnxFile(bench, OnnxModel.lighten(proto, path.parent, folder), copy_to or path)


def validate(obtained: Obtained, source: Subject | None, bench: Bench, path: Path, copy_to: Path | None = None) -> None:
    """Open the file at `path` and add its faults. A file that only the checker dislikes is still run."""
    file = None
    if not obtained.findings:
        try:
            file = source if isinstance(source, OnnxFile) and source.path == path else open_file(bench, path, copy_to)
        except Unreadable as reason:
            name = path if copy_to else "The exported file"
            obtained.findings.append(_invalid(f"{name} {reason}.", next="Export or copy it again."))
    if file and not obtained.blockers:
        obtained.blockers = graph_checks.unknown_ops(file.model)
    if obtained.blockers:
        obtained.findings.insert(0, _blocked(obtained.blockers, source))
    elif file:
        obtained.file = file
        obtained.findings += _checker_findings(file, source) + _weight_findings(file, source)


def _layer(node: str, *subjects: Subject | None) -> str | None:
    return next((layer for subject in subjects if subject and (layer := subject.layers.of(_source_name(node)))), None)


def _blocked(blockers: Sequence[Blocker], source: Subject | None) -> Finding:
    places: dict[tuple[str, str], list[str]] = {}
    for blocker in blockers:
        places.setdefault((blocker.op, blocker.reason), []).append(_layer(blocker.node, source) or blocker.node)
    parts = [f"{op} in {listed(where, 3)}" for (op, _), where in places.items()]
    return _invalid(
        f"{listed(parts)} did not convert to ONNX.",
        layer=_layer(blockers[0].node, source),
        nodes=tuple(dict.fromkeys(blocker.node for blocker in blockers)),
        ops=tuple(dict.fromkeys(blocker.op for blocker in blockers)),
        why="; ".join(
            f"{listed(op for op, r in places if r == reason)}: {reason}"
            for reason in dict.fromkeys(r for _, r in places)
        ),
        next=_way_round(blockers, source) if isinstance(source, TfModel) else None,
    )


def _way_round(blockers: Sequence[Blocker], source: TfModel) -> str:
    """A cut is suggested only after it has been seen to convert."""
    options = source.bench.options
    mend = not options.stock
    if (options.stock or options.onnx) and (own := _try_export(source)) and not own["blockers"]:
        return f"xrt's own export mends this: run again without {'--stock' if options.stock else '--onnx'}"
    for starts, ends in graph_checks.possible_cuts(source.graph, {_source_name(blocker.node) for blocker in blockers}):
        if len(starts) + len(ends) <= MAX_CUT_TENSORS:
            result = _try_export(source, mend=mend, part=[starts, ends])
            if result and not result["blockers"]:
                flags = [f"--from {name}" for name in starts] + [f"--to {name}" for name in ends]
                return f"the rest converts: pass {' '.join(flags)}, and compute the part left out in your application"
    return "rewrite those layers with ops that ONNX has, or move them out of the model"


def _checker_findings(file: OnnxFile, source: Subject | None) -> list[Finding]:
    try:
        complaint = file.bench.clock.request(
            file.bench.workers.get("onnx"), "formats.onnx.checker.check", path=str(file.path)
        )
    except Stopped as stop:
        if stop.status == "timeout":
            raise
        complaint = f"it could not finish, as {stop.message}"
    if complaint is None:
        return []
    words = set(re.split(r"[\s,()'\"]+", complaint)) | set(re.findall(r"(?:[Nn]ame: ?)([^\s,)]+)", complaint))
    nodes = [node for node in file.graph.walk() if node.name in words and node.name != node.op][:1]
    return [
        _invalid(
            f"The ONNX checker rejects the file: {gist(complaint)}.",
            layer=_layer(nodes[0].name, source, file) if nodes else None,
            nodes=tuple(node.name for node in nodes),
            ops=tuple(node.op for node in nodes),
        )
    ]


def _weight_findings(file: OnnxFile, source: Subject | None) -> list[Finding]:
    names = graph_checks.non_finite_weights(file.model)
    if not names:
        return []
    own = [name for name, c in source.graph.constants.items() if is_float(c.dtype) and c.size > 1] if source else []
    inherited = source is not None and any(not np.isfinite(w).all() for w in source.weights(own).values())
    nodes = [node for node in file.graph.nodes if not set(names).isdisjoint(node.inputs)]
    finding = Finding(
        severity=Severity.ERROR,
        kind=Kind.WEIGHTS,
        culprit=Culprit.MODEL if inherited else Culprit.EXPORT,
        layer=_layer(nodes[0].name, source, file) if nodes else None,
        nodes=tuple(node.name for node in nodes),
        ops=tuple(dict.fromkeys(node.op for node in nodes)),
        message=f"NaN or infinity is in the weights {listed(names, 3)}" + (", as in the source." if inherited else "."),
        next="training diverged: go back to an earlier checkpoint" if inherited else "export the model again",
    )
    return [finding]
