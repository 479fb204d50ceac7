"""Edited copies of an ONNX model, for experiments."""

from __future__ import annotations

from collections.abc import Mapping

import onnx
import onnx.compose

from xrt.core.tensors import Array
from xrt.formats.onnx.cut import cut
from xrt.formats.onnx.model import OnnxModel, sort_nodes
from xrt.formats.onnx.walk import all_nodes


def _diverted(graph: onnx.GraphProto, tensor: str) -> tuple[str, str]:
    """Part a tensor's maker from its readers. Gives the name that it now makes, and the one that they now read."""
    if any(tensor in node.output for node in graph.node):
        for node in graph.node:
            node.output[:] = [f"{name}/before" if name == tensor else name for name in node.output]
        return f"{tensor}/before", tensor
    for node in all_nodes(graph):  # an input keeps its name
        node.input[:] = [f"{name}/after" if name == tensor else name for name in node.input]
    return tensor, f"{tensor}/after"


def grafted(model: OnnxModel, part: OnnxModel, feeds: Mapping[str, str], tensor: str) -> OnnxModel:
    """`model` with `tensor` computed by `part`. `feeds` gives the tensor of `model` for each input of `part`."""
    edited, prefix = model.edited(), f"{tensor}/mended/"
    graph, added = edited.proto.graph, onnx.compose.add_prefix_graph(part.standalone().graph, prefix)
    old, new = _diverted(graph, tensor)
    copies = {prefix + name: old if fed == tensor else fed for name, fed in feeds.items()} | {new: added.output[0].name}
    graph.node.extend(onnx.helper.make_node("Identity", [a], [b], f"{b}/{prefix}copy") for b, a in copies.items())
    graph.node.extend(added.node)
    graph.initializer.extend(added.initializer)
    domains = {entry.domain for entry in edited.proto.opset_import}
    edited.proto.opset_import.extend(entry for entry in part.proto.opset_import if entry.domain not in domains)
    sort_nodes(graph)
    used = cut(edited, {}, model.graph.outputs)
    del used.proto.graph.input[:]
    used.proto.graph.input.extend(value for value in graph.input if value.name in model.graph.inputs)
    return used


def with_node(model: OnnxModel, name: str, like: onnx.NodeProto, operands: Mapping[int, str | Array]) -> OnnxModel:
    """The node `name` takes the op and attributes of `like`. Each operand is a tensor's name or a constant."""
    edited = model.edited()
    graph = edited.proto.graph
    names = {slot: given if isinstance(given, str) else f"{name}/given/{slot}" for slot, given in operands.items()}
    graph.initializer.extend(
        onnx.numpy_helper.from_array(given, names[slot])
        for slot, given in operands.items()
        if not isinstance(given, str)
    )
    for node in (node for node in all_nodes(graph) if node.name == name):
        outputs = list(node.output)
        node.CopyFrom(like)
        node.name, node.output[:] = name, outputs
        node.input[:] = [names.get(slot, "") for slot in range(len(like.input))]
    return edited


def without_attribute(model: OnnxModel, name: str, key: str) -> OnnxModel:
    edited = model.edited()
    for node in (node for node in all_nodes(edited.proto.graph) if node.name == name):
        kept = [attribute for attribute in node.attribute if attribute.name != key]
        del node.attribute[:]
        node.attribute.extend(kept)
    return edited
