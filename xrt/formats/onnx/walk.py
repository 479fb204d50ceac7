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


def all_tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    for inner in all_graphs(graph):
        yield from inner.initializer
        yield from (a.t for node in inner.node for a in node.attribute if a.HasField("t"))


def reads(node: onnx.NodeProto) -> list[str]:
    """A node's operands, then the outer tensors that its subgraphs read."""
    captured: list[str] = []
    for _, graph in subgraphs(node):
        local = {v.name for v in graph.input} | {t.name for t in graph.initializer}
        local.update(name for inner in graph.node for name in inner.output)
        read = [name for inner in graph.node for name in reads(inner)] + [v.name for v in graph.output]
        captured += [name for name in read if name and name not in local]
    return [*node.input, *dict.fromkeys(captured)]
