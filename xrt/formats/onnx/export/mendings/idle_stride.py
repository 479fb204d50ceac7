"""A stride along an axis of length 1, as in a strided SeparableConv1D or DepthwiseConv1D."""

from __future__ import annotations

from typing import Any

from xrt.formats.onnx.export.mending import Mending


def _rewrite(graph: Any) -> bool:
    changed = False
    for node in graph.get_nodes():
        if node.type in ("Conv2D", "DepthwiseConv2dNative") and node.inputs[0].type == "ExpandDims":
            strides, shape = list(node.get_attr_value("strides")), graph.get_shape(node.input[0])
            plain = [1 if size == 1 else stride for size, stride in zip(shape or (), strides)]
            if shape and plain != strides and node.get_attr_value("padding") != b"EXPLICIT":
                node.set_attr("strides", plain)
                changed = True
    return changed


MENDING = Mending(
    "idle-stride",
    "tract refuses a convolution that strides along an axis of length 1, so that stride is set to 1.",
    during=_rewrite,
    since=1,
)
