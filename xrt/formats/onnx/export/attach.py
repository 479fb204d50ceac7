"""Put the weights back into a converted graph, and write it."""

from __future__ import annotations

import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from xrt.core.tensors import Array
from xrt.formats.onnx.walk import all_graphs, all_nodes

# A protobuf cannot reach 2 GiB; the margin is for the graph itself.
EXTERNAL_ABOVE_BYTES = 2**31 - 2**26
# tract maps external data, and this is the granularity that every platform accepts.
_ALIGNMENT = 65536
_COPIERS = 2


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
    if sum(value.nbytes for value in used.values()) <= EXTERNAL_ABOVE_BYTES:
        _save_inside(model, used, path)
        return
    with open(path + ".data", "wb") as data:
        for name, value in used.items():
            if value.nbytes < _ALIGNMENT or value.dtype == object:
                model.graph.initializer.append(numpy_helper.from_array(value, name))
                continue
            offset = data.seek(-data.tell() % _ALIGNMENT, os.SEEK_CUR)
            np.ascontiguousarray(value).tofile(data)
            code = helper.np_dtype_to_tensor_dtype(value.dtype)
            tensor = model.graph.initializer.add(name=name, dims=value.shape, data_type=code)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, item in (
                ("location", os.path.basename(path) + ".data"),
                ("offset", offset),
                ("length", value.nbytes),
            ):
                tensor.external_data.add(key=key, value=str(item))
    onnx.save(model, path)


def _field(message: Any, name: str, size: int) -> bytes:
    """What precedes `size` bytes of a field in protobuf's wire format: its tag, and that size as a varint."""
    groups = [size >> shift & 0x7F for shift in range(0, max(size.bit_length(), 1), 7)]
    tag = message.DESCRIPTOR.fields_by_name[name].number << 3 | 2
    return bytes([tag, *(group | 0x80 for group in groups[:-1]), groups[-1]])


def _save_inside(model: onnx.ModelProto, used: dict[str, Array], path: str) -> None:
    """Float weights go straight to the file, as protobuf would first copy them all three times."""
    floats = []
    for name, value in used.items():
        if value.dtype.kind != "f":
            model.graph.initializer.append(numpy_helper.from_array(value, name))
            continue
        tensor = onnx.TensorProto(name=name, dims=value.shape, data_type=helper.np_dtype_to_tensor_dtype(value.dtype))
        head = tensor.SerializeToString() + _field(tensor, "raw_data", value.nbytes)
        floats.append((_field(model.graph, "initializer", len(head) + value.nbytes) + head, value))
    rest = onnx.ModelProto()
    rest.CopyFrom(model)
    rest.ClearField("graph")
    graph = model.graph.SerializeToString()
    size = len(graph) + sum(len(head) + value.nbytes for head, value in floats)
    # Kernels are transposed views, and laying them out takes longer than writing them.
    with open(path, "wb") as file, ThreadPoolExecutor(_COPIERS) as pool:
        file.write(rest.SerializeToString() + _field(model, "graph", size) + graph)
        for (head, _), value in zip(floats, pool.map(np.ascontiguousarray, [value for _, value in floats])):
            file.write(head)
            file.write(value.reshape(-1).view(np.uint8).data)
