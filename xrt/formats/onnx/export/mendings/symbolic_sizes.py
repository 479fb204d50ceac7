"""Arithmetic on sizes that are only known at run time."""

from __future__ import annotations

import copy
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper

from xrt.core.tensors import Array
from xrt.formats.onnx.export.attach import attributes
from xrt.formats.onnx.export.mending import Converted, Mending
from xrt.formats.onnx.walk import reads
from xrt.workers.stepping import Step, needed_steps

# Ops that can work on int64 just as well, by how many of their leading operands are data. None is all.
_DATA_OPERANDS: dict[str, int | None] = {
    **dict.fromkeys(["Identity", "Slice", "Gather", "Squeeze", "Unsqueeze", "Reshape", "Split", "ReduceProd"], 1),
    **dict.fromkeys(["Concat", "Add", "Sub", "Mul", "Div", "Range"]),
}


def _in_int64(
    node: onnx.NodeProto, data: Sequence[str], wide: dict[str, str], constants: dict[str, Array]
) -> list[onnx.NodeProto]:
    twin = copy.deepcopy(node)
    constants.update({f"{name}/int64": constants[name].astype(np.int64) for name in data if name not in wide})
    wide.update({name: f"{name}/int64" for name in node.output})
    twin.input[: len(data)] = [wide.get(name, f"{name}/int64") for name in data]
    twin.output[:] = [wide[name] for name in node.output]
    return [twin, *(helper.make_node("Cast", [wide[n]], [n], f"{n}/int32", to=TensorProto.INT32) for n in node.output)]


def _widen(graph: onnx.GraphProto, constants: dict[str, Array]) -> tuple[list[onnx.NodeProto], bool]:
    """Compute each int32 size in int64 too, and say whether any of them is needed as int64."""
    sizes: set[str] = set()
    wide: dict[str, str] = {}
    nodes, used = [], False
    for node in graph.node:
        to = attributes(node)["to"] if node.op_type == "Cast" else None
        data = node.input[: _DATA_OPERANDS[node.op_type]] if node.op_type in _DATA_OPERANDS else []
        if node.op_type in ("Shape", "Size") or (data and data[0] in sizes):
            sizes.update(node.output)
        elif to == TensorProto.INT32 and node.input[0] in sizes:
            wide[node.output[0]] = node.input[0]
        elif to == TensorProto.INT64 and node.input[0] in wide:
            nodes.append(helper.make_node("Identity", [wide[node.input[0]]], node.output, node.name))
            sizes.update(node.output)
            used = True
            continue
        elif not wide.keys().isdisjoint(data) and all(name in wide or name in constants for name in data):
            nodes += _in_int64(node, data, wide, constants)
            continue
        nodes.append(node)
    return nodes, used


def _rewrite(converted: Converted) -> bool:
    graph = converted.model.graph
    nodes, used = _widen(graph, converted.constants)
    if not used:
        return False
    steps = [Step(node.name, node.op_type, reads(node), list(node.output), {"node": node}) for node in nodes]
    del graph.node[:]
    graph.node.extend(step.attrs["node"] for step in needed_steps(steps, (), [value.name for value in graph.output]))
    return True


MENDING = Mending(
    "symbolic-sizes",
    "tf2onnx computes shapes in int32, which tract cannot follow while the batch is unknown, so they stay in int64.",
    after=_rewrite,
    since=11,
)
