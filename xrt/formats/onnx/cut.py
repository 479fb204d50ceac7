"""Cut the part of an ONNX model between two sets of tensors. Taps are cuts too."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from xrt.core.tensors import Tensors
from xrt.formats.onnx.model import OnnxModel, declare


def cut(
    model: OnnxModel,
    feeds: Tensors | Mapping[str, onnx.ValueInfoProto],
    fetches: Sequence[str],
    examples: Tensors | None = None,
) -> OnnxModel:
    """The nodes that compute `fetches` from `feeds`. Feeds that they do not read are left out of its inputs.

    The model's own inputs and outputs keep their declarations; `examples` give the types of other fetches.
    """
    graph, original = model.graph, model.proto.graph
    nodes = graph.ancestors(fetches, stop=feeds.keys())
    kept = {node.name for node in nodes}
    read = {name for node in nodes for name in node.inputs} | set(fetches)
    declared = {value.name: value for value in (*original.input, *original.output)}

    ports = {port.name: port for port in model.inputs}
    part = onnx.GraphProto(name=original.name or "part")
    part.node.extend(node for node in original.node if node.name in kept)
    for node in part.node:  # a node with several outputs may have one of them fed
        node.output[:] = [f"{name}/unused" if name in feeds else name for name in node.output]
    part.initializer.extend(t for t in original.initializer if t.name in read and t.name not in feeds)
    for name in dict.fromkeys([*graph.inputs, *feeds]):
        if name in read:
            feed = feeds.get(name, declared.get(name))
            if name in ports and (not isinstance(feed, np.ndarray) or ports[name].accepts(feed.shape)):
                feed = declared[name]
            part.input.append(feed if isinstance(feed, onnx.ValueInfoProto) else declare(name, np.asarray(feed)))
    for name in fetches:
        if examples and name in examples:
            part.output.append(declare(name, examples[name]))
            for dim in part.output[-1].type.tensor_type.shape.dim:
                dim.Clear()
        else:
            part.output.append(declared.get(name) or onnx.ValueInfoProto(name=name))

    proto = onnx.ModelProto(graph=part, opset_import=model.proto.opset_import, functions=model.proto.functions)
    # Before version 4, every initializer had to be an input as well.
    proto.ir_version = max(model.proto.ir_version, 4)
    return OnnxModel(proto, model.folder)
