"""Obtain the ONNX file, by exporting or from --onnx, and validate it."""

from __future__ import annotations

import dataclasses
import re
import shlex
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from xrt.core.errors import Stopped
from xrt.core.findings import of_file
from xrt.core.installation import Plugin
from xrt.core.report import Finding
from xrt.core.tensors import is_float
from xrt.core.wording import gist
from xrt.formats.onnx import checker, validity
from xrt.formats.onnx import model as onnx_file
from xrt.formats.onnx.model import OnnxModel, Unreadable
from xrt.formats.onnx.validity import Blocker
from xrt.graphs.graph import Node
from xrt.sources.subject import WITHOUT_CUDNN, OnnxFile, Subject, TfModel, describe
from xrt.sources.workers import installed_in, tensorflow_worker
from xrt.workers.launch import Worker
from xrt.workers.requests import Remote, call
from xrt.workers.session import Session

if TYPE_CHECKING:
    from xrt.formats.onnx.export import resave, run, stock
else:
    resave, run, stock = (Remote(f"xrt.formats.onnx.export.{name}") for name in ("resave", "run", "stock"))

NAME = "model.onnx"
# More tensors than this make a cut that nobody would want to feed.
MAX_CUT_TENSORS = 4


@dataclass(frozen=True)
class Export:
    """`file` is None when there is nothing that could be run. The mappings are those of the converter's reply."""

    file: OnnxFile | None = None
    findings: Sequence[Finding] = ()
    mendings: Mapping[str, str] = field(default_factory=dict)
    states: Mapping[str, str] = field(default_factory=dict)
    token: str = ""


def convert(
    source: TfModel,
    path: Path,
    as_stock: bool = False,
    plugins: Sequence[Plugin] = (),
    mend: bool = True,
    part: tuple[list[str], list[str]] | None = None,
    opset: int | None = None,
) -> run.Exported:
    """Run the converter, in xrt's own environment. Raises `Stopped` if it raises or dies."""
    session, spec, options = source.session, source.spec, source.session.options
    worker = tensorflow_worker(session.workers, None, plugins)
    loader = source.worker if options.python else worker
    if as_stock:
        command = session.request(loader, call(resave.arguments, spec, str(session.scratch)))
        return session.request(worker, call(run.export_stock, command, str(path), options.opset))
    if options.python:  # the user's environment may have no converter
        bundle = session.scratch / "bundle.json"
        if not bundle.exists():
            session.request(loader, call(describe.write_bundle, spec, str(bundle)))
        spec = dataclasses.replace(spec, form="bundle", path=str(bundle), from_=(), to=())
    return session.request(worker, call(run.export, spec, str(path), opset or options.opset, mend, part))


def convert_there(source: TfModel, path: Path, plugins: Sequence[Plugin]) -> None:
    """A stock export in the environment of --python. If that has no tf2onnx, only its graph passes run there."""
    session, opset = source.session, source.session.options.opset
    there = tensorflow_worker(session.workers, session.options.interpreter, plugins)
    command = session.request(source.worker, call(resave.arguments, source.spec, str(session.scratch)))
    if "tf2onnx" in installed_in(session.workers, session.options.interpreter).versions:
        session.request(there, call(resave.run_command, command, opset, str(path)))
        return session.request(tensorflow_worker(session.workers), call(stock.unzip, command, str(path)))
    command = session.request(there, call(resave.after_graph_passes, command, f"{path}.pb"))
    session.request(tensorflow_worker(session.workers), call(stock.convert, command, opset, str(path)))


def _source_name(node: str) -> str:
    return re.sub(r"(Stateful)?PartitionedCall(_\d+)?/", "", node)


def _blockers(source: TfModel, reported: Sequence[Mapping[str, str]]) -> list[Blocker]:
    found = []
    for item in reported:
        node = source.graph.by_name.get(item["node"]) or source.graph.by_name.get(_source_name(item["node"]))
        op = item["op"] or (node.op if node else item["node"].rpartition("/")[2])
        found.append(Blocker(node.name if node else item["node"], op, gist(item["reason"])))
    return found


def _try_export(
    source: TfModel, mend: bool = True, part: tuple[list[str], list[str]] | None = None
) -> list[Blocker] | None:
    """What blocks xrt's own export, or None if the converter stops."""
    try:
        result = convert(source, source.session.scratch / "trial.onnx", mend=mend, part=part)
    except Stopped:
        return None
    return _blockers(source, result["blockers"])


def export(source: Subject, opset: int | None = None) -> Export:
    """Export into the run folder, and validate."""
    assert isinstance(source, TfModel)
    session, path = source.session, source.session.staging / NAME
    session.progress.begin("exporting")
    try:
        result = convert(source, path, session.options.stock, opset=opset)
    except Stopped as stop:
        path.unlink(missing_ok=True)
        if stop.blameless:
            raise
        # The stock route can raise before it reaches any op, so ask xrt's own what else would block.
        blockers = _try_export(source, mend=False) if session.options.stock else None
        failure = of_file.converter_failed(stop.status == "crashed", gist(stop.message))
        return Export(findings=[_blocked(blockers, source), failure] if blockers else [failure])
    blockers = _blockers(source, result["blockers"])
    # Importing onnx can take over a second, and the converter's worker has done it.
    worker = tensorflow_worker(session.workers)
    checked = Export(findings=[_blocked(blockers, source)]) if blockers else examine(session, source, path, worker)
    return dataclasses.replace(checked, mendings=result["mendings"], states=result["states"], token=result["token"])


def open_file(session: Session, path: Path, copy_to: Path | None = None) -> OnnxFile:
    """Raises `Unreadable`. With `copy_to`, it is the copy that runs, so the run folder holds what was checked."""
    proto = onnx_file.parse(path)
    data = onnx_file.data_files(proto, path)
    if copy_to:
        shutil.copyfile(path, copy_to)
        onnx_file.copy_with_data(path, data, copy_to.parent)
    folder = Path(tempfile.mkdtemp(prefix="onnx-", dir=session.scratch)) / "light"
    return OnnxFile(session, OnnxModel.lighten(proto, path.parent, folder), copy_to or path, data)


def examine(session: Session, source: Subject | None, path: Path, worker: Worker | None = None) -> Export:
    """Open the file at `path`, copied into the run folder if it is not there, and validate it."""
    session.progress.begin("validating the ONNX file")
    own = session.staging / NAME
    try:
        file = open_file(session, path, None if path == own else own)
    except Unreadable as reason:
        return Export(
            findings=[of_file.unreadable_file("The exported file" if path == own else str(path), str(reason))]
        )
    return validate(file, source, worker)


def validate(file: OnnxFile, source: Subject | None, worker: Worker | None = None) -> Export:
    """A file that only the checker dislikes is still run. `worker` runs the checker, in place of its own."""
    if blockers := validity.unknown_ops(file.model):
        return Export(findings=[_blocked(blockers, source)])
    return Export(file, _checker_findings(file, source, worker) + _weight_findings(file, source))


def _layer(node: str, *subjects: Subject | None) -> str | None:
    return next((layer for subject in subjects if subject and (layer := subject.layers.of(_source_name(node)))), None)


def _at(finding: Finding, nodes: Sequence[Node], *subjects: Subject | None) -> Finding:
    return finding.but(
        layer=_layer(nodes[0].name, *subjects) if nodes else None,
        nodes=tuple(node.name for node in nodes),
        ops=tuple(dict.fromkeys(node.op for node in nodes)),
    )


def _blocked(blockers: Sequence[Blocker], source: Subject | None) -> Finding:
    places: dict[tuple[str, str], list[str]] = {}
    for blocker in blockers:
        places.setdefault((blocker.op, blocker.reason), []).append(_layer(blocker.node, source) or blocker.node)
    return of_file.unconverted_ops([(op, reason, where) for (op, reason), where in places.items()]).but(
        layer=_layer(blockers[0].node, source),
        nodes=tuple(dict.fromkeys(blocker.node for blocker in blockers)),
        ops=tuple(dict.fromkeys(blocker.op for blocker in blockers)),
        next=_way_round(blockers, source) if isinstance(source, TfModel) else None,
    )


def _cuts(source: TfModel, blocked: set[str]) -> Iterator[tuple[Sequence[str], Sequence[str]]]:
    """The end of the user's own layer comes before any tensor inside it."""
    graph, layers = source.graph, {source.layers.of(name) for name in blocked}
    whole = {node.name for node in graph.nodes if source.layers.of(node.name) in layers - {None}}
    for starts, ends in validity.possible_cuts(graph, whole | blocked) if whole else ():
        names = [source.layers.of(graph.producer[name].name) for name in starts]
        if all(names) and len(set(names)) == len(names):
            yield [name for name in names if name], ends
        yield starts, ends
    yield from validity.possible_cuts(graph, blocked)


def _way_round(blockers: Sequence[Blocker], source: TfModel) -> str:
    """A cut is suggested only after it has been seen to convert."""
    options = source.session.options
    if (options.stock or options.onnx) and _try_export(source) == []:
        return f"xrt's own export mends this: run again without {'--stock' if options.stock else '--onnx'}"
    if any(blocker.op.startswith("CudnnRNN") for blocker in blockers):
        return f"it was saved on a GPU: {WITHOUT_CUDNN}"
    for starts, ends in _cuts(source, {_source_name(blocker.node) for blocker in blockers}):
        if (
            len(starts) + len(ends) <= MAX_CUT_TENSORS
            and _try_export(source, not options.stock, ([*starts], [*ends])) == []
        ):
            flags = [f"--from {shlex.quote(name)}" for name in starts] + [f"--to {shlex.quote(name)}" for name in ends]
            return f"the rest converts: pass {' '.join(flags)}, and compute the part left out in your application"
    return "rewrite those layers with ops that ONNX has, or move them out of the model"


def _checker_findings(file: OnnxFile, source: Subject | None, worker: Worker | None) -> list[Finding]:
    request = call(checker.check, str(file.path), str(file.model.path) if file.model.was_sparse else None)
    try:
        complaint = file.session.request(worker or file.session.workers.get("onnx"), request)
    except Stopped as stop:
        if stop.blameless:
            raise
        complaint = f"it could not finish, as {stop.message}"
    if complaint is None:
        return []
    words = set(re.split(r"[\s,()'\"]+", complaint)) | set(re.findall(r"(?:[Nn]ame: ?)([^\s,)]+)", complaint))
    nodes = [node for node in file.graph.walk() if node.name in words and node.name != node.op][:1]
    return [_at(of_file.checker_rejects(gist(complaint)), nodes, source, file)]


def _weight_findings(file: OnnxFile, source: Subject | None) -> list[Finding]:
    names = validity.non_finite_weights(file.model)
    if not names:
        return []
    own = [name for name, c in source.graph.constants.items() if is_float(c.dtype) and c.size > 1] if source else []
    inherited = source is not None and any(not np.isfinite(w).all() for w in source.weights(own).values())
    nodes = [node for node in file.graph.nodes if not set(names).isdisjoint(node.inputs)]
    return [_at(of_file.non_finite_weights(names, inherited), nodes, source, file)]
