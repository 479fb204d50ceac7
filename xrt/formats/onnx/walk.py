"""Walk an ONNX graph and the graphs inside its nodes."""

from __future__ import annotations

from collections.abc import Iterator

import onnx


def subgraphs(node: onnx.NodeProto) -> Iterator[tuple[str, onnx.GraphProto]]:
    """Each graph that a node holds, with the name of its attribute."""
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.name, attribute.g
        yield from ((f"{attribute.name}[{index}]", graph) for index, graph in enumerate(attribute.graphs))


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for _, inner in subgraphs(node):
            yield from all_graphs(inner)


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    return (node for inner in all_graphs(graph) for node in inner.node)


def all_attributes(model: onnx.ModelProto) -> Iterator[onnx.AttributeProto]:
    """Those of every node, in the graph and in the local functions, and the functions' defaults."""
    pending = [a for holder in (model.graph, *model.functions) for node in holder.node for a in node.attribute]
    pending += [attribute for function in model.functions for attribute in function.attribute_proto]
    for attribute in pending:  # which grows
        yield attribute
        pending += [a for graph in _graphs_of(attribute) for node in graph.node for a in node.attribute]


def _graphs_of(attribute: onnx.AttributeProto) -> list[onnx.GraphProto]:
    return [attribute.g] if attribute.HasField("g") else list(attribute.graphs)


def model_graphs(model: onnx.ModelProto) -> list[onnx.GraphProto]:
    return [model.graph, *(graph for attribute in all_attributes(model) for graph in _graphs_of(attribute))]


def all_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Every tensor that a file can store, the top graph's initializers first. A sparse one is two."""
    sparse: list[onnx.SparseTensorProto] = []
    for graph in model_graphs(model):
        yield from graph.initializer
        sparse += graph.sparse_initializer
    for attribute in all_attributes(model):
        yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
        sparse += [attribute.sparse_tensor] if attribute.HasField("sparse_tensor") else attribute.sparse_tensors
    yield from (part for tensor in sparse for part in (tensor.values, tensor.indices))


def reads(node: onnx.NodeProto) -> list[str]:
    """A node's operands, then the outer tensors that its subgraphs read."""
    captured: list[str] = []
    for _, graph in subgraphs(node):
        local = {v.name for v in graph.input} | {t.name for t in graph.initializer}
        local.update(name for inner in graph.node for name in inner.output)
        read = [name for inner in graph.node for name in reads(inner)] + [v.name for v in graph.output]
        captured += [name for name in read if name and name not in local]
    return [*node.input, *dict.fromkeys(captured)]
