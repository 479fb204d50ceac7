"""Put the weights back into a converted graph, and write it."""

from __future__ import annotations

import copy
import os
from collections import Counter
from typing import Any, BinaryIO

import numpy as np
import onnx
from onnx import external_data_helper, helper, numpy_helper

from xrt.core.tensors import Array
from xrt.formats.onnx.export import weights
from xrt.formats.onnx.export.private import field_head
from xrt.formats.onnx.walk import all_graphs, all_nodes

# tract maps external data, and this is the granularity that every platform accepts.
_ALIGNMENT = 65536


def count_readers(graph: onnx.GraphProto) -> Counter[str]:
    """How often each tensor is read. Being an output counts."""
    readers = Counter(name for node in all_nodes(graph) for name in node.input)
    readers.update(value.name for inner in all_graphs(graph) for value in inner.output)
    return readers


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def set_attributes(node: onnx.NodeProto, **values: Any) -> None:
    kept = [attribute for attribute in node.attribute if attribute.name not in values]
    del node.attribute[:]
    node.attribute.extend(kept + [helper.make_attribute(*item) for item in values.items() if item[1] is not None])


def detach(model: onnx.ModelProto, weights: dict[str, Array]) -> dict[str, Array]:
    """Take `weights` out of the graph's inputs, and return every top-level constant as an array."""
    graph = model.graph
    inputs = [value for value in graph.input if value.name not in weights]
    del graph.input[:]
    graph.input.extend(inputs)
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    del graph.initializer[:]
    return {**constants, **weights}


def save(model: onnx.ModelProto, constants: dict[str, Array], path: str) -> None:
    """Write the model with the constants it reads, beside it as `<path>.data` if they do not fit inside."""
    read = count_readers(model.graph)
    used = {name: value for name, value in constants.items() if name in read}
    if sum(value.nbytes for value in used.values()) > weights.EXTERNAL_ABOVE_BYTES:
        with open(path + ".data", "wb") as data:
            for name in [name for name, value in used.items() if value.nbytes >= _ALIGNMENT and value.dtype != object]:
                model.graph.initializer.append(store(_bare(name, used[name]), _content(used.pop(name)), data))
    floats = {name: used.pop(name) for name, value in list(used.items()) if value.dtype.kind == "f"}
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in used.items())
    _stream(model, floats, path)


def _bare(name: str, value: Array) -> onnx.TensorProto:
    return onnx.TensorProto(name=name, dims=value.shape, data_type=helper.np_dtype_to_tensor_dtype(value.dtype))


def _content(value: Array) -> memoryview:
    return np.ascontiguousarray(value).reshape(-1).view(np.uint8).data


def _stream(model: onnx.ModelProto, floats: dict[str, Array], path: str) -> None:
    """Float weights go straight to the file. `onnx.save` copies them three times, and takes ten times as long."""
    heads = []
    for name, value in floats.items():
        head = _bare(name, value).SerializeToString() + field_head(onnx.TensorProto, "raw_data", value.nbytes)
        heads.append(field_head(onnx.GraphProto, "initializer", len(head) + value.nbytes) + head)
    graph, rest = model.graph.SerializeToString(), copy.deepcopy(model)
    rest.ClearField("graph")
    size = len(graph) + sum(map(len, heads)) + sum(value.nbytes for value in floats.values())
    with open(path, "wb") as file:
        file.write(rest.SerializeToString() + field_head(onnx.ModelProto, "graph", size) + graph)
        for head, value in zip(heads, floats.values()):
            file.write(head)
            file.write(_content(value))


def store(tensor: onnx.TensorProto, content: bytes | memoryview, data: BinaryIO) -> onnx.TensorProto:
    """Keep a tensor's bytes in the open file `data`. onnx's own writer wants every weight in the model first."""
    offset = data.seek(-data.tell() % _ALIGNMENT, os.SEEK_CUR)
    tensor.raw_data = b""
    external_data_helper.set_external_data(tensor, os.path.basename(data.name), offset, data.write(content))
    tensor.ClearField("raw_data")
    return tensor
