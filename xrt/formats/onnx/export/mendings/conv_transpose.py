"""A transposed convolution whose result is longer than its kernel reaches."""

from __future__ import annotations

import numpy as np

from xrt.formats.onnx.export.attach import attributes, set_attributes
from xrt.formats.onnx.export.mending import Converted, Mending
from xrt.formats.onnx.walk import all_nodes


def _rewrite(converted: Converted) -> bool:
    changed = False
    for node in all_nodes(converted.model.graph):
        pads = attributes(node).get("pads", []) if node.op_type == "ConvTranspose" else []
        if min(pads, default=0) < 0:
            sides = np.reshape(pads, (2, -1))
            extra = np.maximum(-sides.sum(0), 0)
            set_attributes(node, pads=np.where(extra, 0, sides).ravel().tolist(), output_padding=extra.tolist())
            changed = True
    return changed


MENDING = Mending(
    "conv-transpose",
    "tf2onnx gives a transposed convolution negative pads when its kernel is smaller than its stride. "
    "They are written as output_padding.",
    after=_rewrite,
    since=1,
)
