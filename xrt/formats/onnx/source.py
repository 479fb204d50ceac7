"""Open an ONNX file as the source, cut by --from and --to."""

from __future__ import annotations

import difflib
from pathlib import Path

import onnx

from xrt.core.errors import UsageError
from xrt.formats.onnx.cut import cut
from xrt.formats.onnx.exporting import open_file
from xrt.sources.subject import OnnxFile
from xrt.workers.session import Session


def _find(file: OnnxFile, option: str, text: str) -> str:
    graph = file.graph
    if text in graph.producer or text in graph.inputs:
        return text
    if text in graph.by_name and graph.by_name[text] in graph.position:
        return graph.by_name[text].outputs[0]
    near = difflib.get_close_matches(text, list(graph.producer), 3, 0.4) or list(graph.producer)[-3:]
    raise UsageError(f"{option} {text} names no tensor or node of the model.", f"Near names: {', '.join(near)}.")


def open_source(session: Session, path: Path, copy_to: Path | None) -> OnnxFile:
    """Raises `Unreadable`. `copy_to` is the run folder's file, when this is also the file to check."""
    options = session.options
    if not (options.from_ or options.to):
        return open_file(session, path, copy_to)
    whole = open_file(session, path)
    starts = [_find(whole, "--from", text) for text in options.from_]
    ends = [_find(whole, "--to", text) for text in options.to] or list(whole.graph.outputs)
    inferred = onnx.shape_inference.infer_shapes(whole.model.proto).graph
    typed = {value.name: value for value in (*inferred.value_info, *inferred.input, *inferred.output)}
    if unknown := [name for name in starts + ends if name not in typed]:
        raise UsageError(
            f"The type of {unknown[0]} cannot be inferred, so the model cannot be cut there.", "Cut beside it."
        )
    part = cut(whole.model, {name: typed[name] for name in starts}, ends)
    for value in part.proto.graph.output:
        value.CopyFrom(typed[value.name])
    target = copy_to or session.scratch / "source-part.onnx"
    part.save(target)
    return open_file(session, target)
