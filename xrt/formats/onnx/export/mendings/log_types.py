"""Log of float16 and float64."""

from __future__ import annotations

from typing import Any

from onnx import TensorProto

from xrt.formats.onnx.export.mending import Mending
from xrt.formats.onnx.export.private import become


def _rewrite(graph: Any) -> bool:
    types = (TensorProto.FLOAT16, TensorProto.DOUBLE)
    found = [node for node in graph.get_nodes() if node.type == "Log" and graph.get_dtype(node.input[0]) in types]
    for node in found:
        become(node, "Log")
    return bool(found)


MENDING = Mending(
    "log-types",
    "tf2onnx refuses Log on float16 and computes it in float32 on float64, so it is written in its own type.",
    during=_rewrite,
    since=7,
)
