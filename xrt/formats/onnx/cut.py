"""Cut the part of an ONNX model between two sets of tensors. Taps are cuts too."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from onnx import GraphProto, ModelProto, ValueInfoProto

from xrt.core.tensors import Tensors
from xrt.formats.onnx.model import OnnxModel, declare

Declared = Mapping[str, ValueInfoProto]


def _inputs(
    model: OnnxModel, feeds: Tensors | Declared, read: set[str], declared: Declared
) -> Iterator[ValueInfoProto]:
    ports = {port.name: port for port in model.inputs}
    for name in dict.fromkeys([*model.graph.inputs, *feeds]):
        if name in read:
            feed = feeds.get(name, declared.get(name))
            if name in model.containers or (
                name in ports and (not isinstance(feed, np.ndarray) or ports[name].accepts(feed.shape))
            ):
                feed = declared[name]
            yield feed if isinstance(feed, ValueInfoProto) else declare(name, np.asarray(feed))


def _outputs(
    model: OnnxModel, fetches: Sequence[str], examples: Tensors, declared: Declared
) -> Iterator[ValueInfoProto]:
    for name in fetches:
        if name in examples and name not in model.containers:
            value = declare(name, examples[name])
            for dim in value.type.tensor_type.shape.dim:
                dim.Clear()
            yield value
        else:
            yield declared.get(name) or ValueInfoProto(name=name)


def cut(
    model: OnnxModel, feeds: Tensors | Declared, fetches: Sequence[str], examples: Tensors | None = None
) -> OnnxModel:
    """The nodes that compute `fetches` from `feeds`. Feeds that they do not read are left out of its inputs.

    The model's own inputs and outputs keep their declarations; `examples` give the types of other fetches.
    """
    graph, original = model.graph, model.proto.graph
    nodes = graph.ancestors(fetches, stop=feeds.keys())
    kept = {node.name for node in nodes}
    read = {name for node in nodes for name in node.inputs} | set(fetches)

    part = GraphProto(name=original.name or "part")
    part.node.extend(node for node in original.node if node.name in kept)
    for node in part.node:  # a node with several outputs may have one of them fed
        node.output[:] = [f"{name}/unused" if name in feeds else name for name in node.output]
    part.initializer.extend(t for t in original.initializer if t.name in read and t.name not in feeds)
    declared = {value.name: value for value in (*original.input, *original.output)}
    part.input.extend(_inputs(model, feeds, read, declared))
    part.output.extend(_outputs(model, fetches, examples or {}, declared))

    proto = ModelProto(graph=part, opset_import=model.proto.opset_import, functions=model.proto.functions)
    # Before version 4, every initializer had to be an input as well.
    proto.ir_version = max(model.proto.ir_version, 4)
    return OnnxModel(proto, model.folder)
