"""The limits of a non-maximum suppression."""

from __future__ import annotations

import numpy as np
from onnx import helper

from xrt.formats.onnx.export.mending import Converted, Mending


def _rewrite(converted: Converted) -> bool:
    graph, constants, changed = converted.model.graph, converted.constants, False
    for index in reversed(range(len(graph.node))):  # so that an insertion moves no node still to come
        node = graph.node[index]
        for slot in range(2, len(node.input)) if node.op_type == "NonMaxSuppression" else ():
            name, vector = node.input[slot], f"{node.name}/limit{slot}"
            if not name or (name in constants and constants[name].ndim):
                continue
            node.input[slot], changed = vector, True
            if name in constants:
                constants[vector] = constants[name].reshape(1)
            else:
                constants[f"{vector}/shape"] = np.array([1], np.int64)
                graph.node.insert(index, helper.make_node("Reshape", [name, f"{vector}/shape"], [vector], vector))
    return changed


MENDING = Mending(
    "nms-limits",
    "tract refuses NonMaxSuppression with scalar limits, so each is a vector of one element.",
    after=_rewrite,
)
