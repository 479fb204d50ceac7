"""Arithmetic on sizes that are only known at run time."""

from __future__ import annotations

import numpy as np
import onnx
from onnx import TensorProto, helper

from xrt.core.tensors import Array
from xrt.formats.onnx.export.attach import attributes, count_readers
from xrt.formats.onnx.export.mending import Converted, Mending

# Ops that can work on int64 just as well, by how many of their leading operands are data. None is all.
_DATA_OPERANDS: dict[str, int | None] = {
    **dict.fromkeys(["Identity", "Slice", "Gather", "Squeeze", "Unsqueeze", "Reshape", "Split", "ReduceProd"], 1),
    **dict.fromkeys(["Concat", "Add", "Sub", "Mul", "Div", "Range"]),
}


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
        elif any(name in wide for name in data) and all(name in wide or name in constants for name in data):
            twin = onnx.NodeProto()
            twin.CopyFrom(node)
            constants.update({f"{name}/int64": constants[name].astype(np.int64) for name in data if name not in wide})
            wide.update({name: f"{name}/int64" for name in node.output})
            twin.input[: len(data)] = [wide.get(name, f"{name}/int64") for name in data]
            twin.output[:] = [wide[name] for name in node.output]
            nodes.append(twin)
            nodes += [helper.make_node("Cast", [wide[n]], [n], f"{n}/int32", to=TensorProto.INT32) for n in node.output]
            continue
        nodes.append(node)
    return nodes, used


def _rewrite(converted: Converted) -> bool:
    graph = converted.model.graph
    if not any(node.op_type in ("Shape", "Size") for node in graph.node):
        return False
    nodes, used = _widen(graph, converted.constants)
    if not used:
        return False
    del graph.node[:]
    graph.node.extend(nodes)
    readers, kept = count_readers(graph), []
    for node in reversed(nodes):
        if any(readers[name] for name in node.output):
            kept.append(node)
        else:
            readers.subtract(node.input)
    del graph.node[:]
    graph.node.extend(reversed(kept))
    return True


MENDING = Mending(
    "symbolic-sizes",
    "tf2onnx computes shapes in int32, which tract cannot follow while the batch is unknown, so they stay in int64.",
    after=_rewrite,
    since=11,
)
