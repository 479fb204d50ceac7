"""tf.where on floats and on int64."""

from __future__ import annotations

from typing import Any

from onnx import TensorProto

from xrt.formats.onnx.export.mending import Mending
from xrt.formats.onnx.export.private import become

_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16)
_TYPES = {"Select": _FLOATS, "SelectV2": (*_FLOATS, TensorProto.INT64)}


def _rewrite(graph: Any) -> bool:
    changed = False
    for node in graph.get_nodes():
        if node.type not in _TYPES or graph.get_dtype(node.output[0]) not in _TYPES[node.type]:
            continue
        if not (graph.find_output_consumers(node.output[0]) or node.output[0] in graph.outputs):
            continue
        changed |= node.inputs[0].type not in ("IsNan", "IsInf")  # tf2onnx gets these two right
        if node.type == "SelectV2":
            become(node, "Where")
        else:  # its rule lines a vector of conditions up with the rows
            node.set_attr("handles_nan", 1)
    return changed


MENDING = Mending(
    "where",
    "tf2onnx writes tf.where as a sum of products, which lets NaN or infinity in the other branch through, "
    "and in which tract cuts an int64 to 32 bits, so it is written as Where.",
    during=_rewrite,
)
