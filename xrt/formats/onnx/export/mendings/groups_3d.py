"""A grouped convolution over three axes."""

from __future__ import annotations

from typing import Any

from xrt.formats.onnx.export.mending import Mending


def _rewrite(graph: Any) -> bool:
    changed = False
    for node in graph.get_nodes():
        if node.type == "Conv3D" and all(shapes := [graph.get_shape(name) for name in node.input]):
            first = node.get_attr_value("data_format") == b"NCDHW"
            if shapes[0][1 if first else -1] > shapes[1][-2] > 0:
                # tf2onnx counts groups only under a 2D layout's name, and otherwise treats the names alike.
                node.set_attr("data_format", "NCHW" if first else "NHWC")
                changed = True
    return changed


MENDING = Mending(
    "groups-3d", "tf2onnx drops the groups of a 3D convolution, so they are written out.", during=_rewrite, since=1
)
