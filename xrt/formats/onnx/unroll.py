"""Replace an ONNX model's If, Loop and Scan nodes with the nodes that they ran on one input."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from xrt.core.tensors import Array
from xrt.formats.onnx.model import OnnxModel, attribute_value
from xrt.formats.onnx.walk import all_graphs, subgraphs

# Past this, stepping through the copies would take longer than a diagnosis has.
MAX_NODES = 4000
# Scan's and Loop's results are rebuilt with ops that take their axes as inputs.
MIN_OPSET = 13
Fetch = Callable[[OnnxModel, Sequence[str]], dict[str, Array]]


def origin(name: str) -> str:
    """The name that a copied node or tensor has in the file."""
    return re.sub(r"(#\d+)+$", "", name)


class _Writer:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self.graph = graph
        self.nodes: list[onnx.NodeProto] = []

    def constant(self, value: Array) -> str:
        name = f"unrolled#{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(value, name))
        return name

    def add(self, owner: onnx.NodeProto, op: str, inputs: Sequence[str], output: str = "", **attrs: int) -> str:
        name = f"{owner.name}#{len(self.graph.node) + len(self.nodes)}#0"
        self.nodes.append(helper.make_node(op, inputs, [output or name], name, **attrs))  # type: ignore[arg-type]
        return output or name

    def copy(self, body: onnx.GraphProto, operands: Sequence[str], count: int) -> list[str]:
        body = onnx.GraphProto.FromString(body.SerializeToString())
        rename = {value.name: operand for value, operand in zip(body.input, operands)}
        rename.update({name: f"{name}#{count}" for node in body.node for name in node.output if name})
        known = {tensor.name for tensor in self.graph.initializer}
        self.graph.initializer.extend(tensor for tensor in body.initializer if tensor.name not in known)
        for graph in all_graphs(body):
            for node in graph.node:
                node.name = f"{node.name}#{count}"
                node.input[:] = [rename.get(name, name) for name in node.input]
                node.output[:] = [rename.get(name, name) for name in node.output]
            for value in graph.output:
                value.name = rename.get(value.name, value.name)
        self.nodes += body.node
        return [value.name for value in body.output]

    def repeat(self, node: onnx.NodeProto, passes: int) -> None:
        attrs = {a.name: attribute_value(a) for a in node.attribute}
        scanned = attrs.get("num_scan_inputs", 0)
        carried = list(node.input[2:] if node.op_type == "Loop" else node.input[: len(node.input) - scanned])
        stacks: list[list[str]] = [[] for _ in node.output[len(carried) :]]
        axes = attrs.get("scan_output_axes", [0] * len(stacks))
        for count in range(passes):
            if node.op_type == "Loop":
                operands = [self.constant(np.array(count, np.int64)), self.constant(np.array(True)), *carried]
            else:
                operands = list(carried)
                ways = zip(
                    attrs.get("scan_input_axes", [0] * scanned), attrs.get("scan_input_directions", [0] * scanned)
                )
                for name, (axis, backwards) in zip(node.input[len(carried) :], ways):
                    index = self.constant(np.array(passes - 1 - count if backwards else count, np.int64))
                    operands.append(self.add(node, "Gather", [name, index], axis=axis))
            results = self.copy(attrs["body"], operands, count)[node.op_type == "Loop" :]
            carried = results[: len(carried)]
            for stack, result, axis in zip(stacks, results[len(carried) :], axes):
                stack.append(self.add(node, "Unsqueeze", [result, self.constant(np.array([axis], np.int64))]))
        for name, result in zip(node.output, carried):
            self.add(node, "Identity", [result], name)
        directions = attrs.get("scan_output_directions", [0] * len(stacks))
        for name, stack, axis, backwards in zip(node.output[len(carried) :], stacks, axes, directions):
            self.add(node, "Concat", stack[::-1] if backwards else stack, name, axis=axis)


def _deciders(model: OnnxModel, fetch: Fetch) -> dict[str, int]:
    """For each control node, which branch it took or how many passes it made."""
    counting, wanted = model.edited(), {}
    for node in counting.proto.graph.node:
        if node.op_type == "Loop":  # an extra stacked output of its counter shows how often it ran
            body = dict(subgraphs(node))["body"]
            body.node.append(helper.make_node("Identity", [body.input[0].name], [f"{node.name}/pass"]))
            body.output.append(helper.make_tensor_value_info(f"{node.name}/pass", onnx.TensorProto.INT64, None))
            node.output.append(f"{node.name}/passes")
        if node.op_type in ("If", "Loop", "Scan"):
            wanted[node.name] = {"If": node.input[0], "Loop": node.output[-1], "Scan": node.input[-1]}[node.op_type]
    values = fetch(counting, list(dict.fromkeys(wanted.values()))) if wanted else {}
    found = {}
    for name, tensor in wanted.items():
        node = model.graph.by_name[name]
        axis = node.attrs.get("scan_input_axes", [0])[-1]
        found[name] = int(values[tensor].item()) if node.op == "If" else values[tensor].shape[axis]
    return found


def unroll(model: OnnxModel, fetch: Fetch) -> OnnxModel:
    """`fetch` runs a model on the input in question. Nodes that are too long to unroll stay as they are."""
    while deciders := _deciders(model, fetch):
        opened, changed = model.edited(), False
        writer = _Writer(opened.proto.graph)
        for node in model.proto.graph.node:
            bodies, decider = dict(subgraphs(node)), deciders.get(node.name, 0)
            room = MAX_NODES - len(model.proto.graph.node) - len(writer.nodes)
            if node.op_type == "If":
                for name, result in zip(
                    node.output, writer.copy(bodies["then_branch" if decider else "else_branch"], [], 0)
                ):
                    writer.add(node, "Identity", [result], name)
            elif decider and model.opset >= MIN_OPSET and decider * len(bodies["body"].node) <= room:
                writer.repeat(node, decider)
            else:
                writer.nodes.append(node)
                continue
            changed = True
        if not changed:
            break
        del opened.proto.graph.node[:]
        opened.proto.graph.node.extend(writer.nodes)
        model = opened
    return model
