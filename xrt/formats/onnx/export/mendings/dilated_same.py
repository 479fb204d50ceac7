"""A dilated convolution with same padding, on images of any size."""

from __future__ import annotations

from xrt.formats.onnx.export.attach import attributes, set_attributes
from xrt.formats.onnx.export.mending import Converted, Mending
from xrt.formats.onnx.walk import all_nodes


def _rewrite(converted: Converted) -> bool:
    changed = False
    for node in all_nodes(converted.model.graph):
        attrs = attributes(node) if node.op_type == "Conv" else {}
        dilated = max(attrs.get("dilations", [1])) > 1 and max(attrs.get("strides", [1])) == 1
        if dilated and attrs.get("auto_pad") == b"SAME_UPPER" and "kernel_shape" in attrs:
            totals = [(length - 1) * rate for length, rate in zip(attrs["kernel_shape"], attrs["dilations"])]
            set_attributes(node, auto_pad=None, pads=[t // 2 for t in totals] + [t - t // 2 for t in totals])
            changed = True
    return changed


MENDING = Mending(
    "dilated-same",
    "onnxruntime refuses automatic padding on a dilated convolution, so the pads are written out.",
    after=_rewrite,
    since=1,
)
