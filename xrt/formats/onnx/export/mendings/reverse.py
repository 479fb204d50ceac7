"""Flips, and recurrent layers that run backwards."""

from __future__ import annotations

from typing import Any

import numpy as np

from xrt.formats.onnx.export.mending import Mending
from xrt.formats.onnx.export.private import become


def _rewrite(graph: Any) -> bool:
    found = [node for node in graph.get_nodes() if node.type == "ReverseV2" and node.inputs[1].is_const()]
    for node in found:
        axes = node.inputs[1].get_tensor_value(as_list=False).ravel().astype(np.int64)
        if (rank := graph.get_rank(node.input[0])) is not None:
            axes = axes % rank
        ones = np.ones_like(axes)
        operands = {"starts": -ones, "ends": ones * -np.iinfo(np.int64).max, "axes": axes, "steps": -ones}
        names = [graph.make_const(f"{node.name}/{key}", value).output[0] for key, value in operands.items()]
        graph.replace_inputs(node, [node.input[0], *names] if axes.size else node.input[:1])
        become(node, "Slice" if axes.size else "Identity")
    return bool(found)


MENDING = Mending(
    "reverse",
    "tf2onnx reverses an axis with ReverseSequence, which tract lacks, so it is written as a backward Slice. "
    "If that axis is dynamic, tract needs concrete input shapes.",
    during=_rewrite,
    since=11,
)
