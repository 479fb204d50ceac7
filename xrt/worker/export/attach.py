"""Put the weights back into a converted graph, folding what tf2onnx would have folded had it seen them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from xrt.tensors import Array

# A protobuf cannot reach 2 GiB; the margin is for the graph itself.
EXTERNAL_ABOVE_BYTES = 2**31 - 2**26
# tract maps external data, and this is the granularity that every platform accepts.
_ALIGNMENT = 65536


def _reshape(data: Array, shape: Array, allowzero: int = 0) -> Array:
    return data.reshape([data.shape[i] if size == 0 and not allowzero else size for i, size in enumerate(shape)])


_FOLDS: dict[str, Callable[..., Any]] = {
    "Identity": lambda data: data,
    "Transpose": lambda data, perm=None: data.transpose(perm),
    "Reshape": _reshape,
    "Squeeze": lambda data, axes=None: data.squeeze(None if axes is None else tuple(axes)),
    "Unsqueeze": lambda data, axes: np.expand_dims(data, tuple(axes)),
    "Cast": lambda data, to: data.astype(helper.tensor_dtype_to_np_dtype(to)),
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
}


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_nodes(attribute.g)


def detach(model: onnx.ModelProto, weights: dict[str, Array]) -> dict[str, Array]:
    """Take `weights` out of the graph's inputs, and return every top-level constant as an array."""
    graph = model.graph
    inputs = [value for value in graph.input if value.name not in weights]
    del graph.input[:]
    graph.input.extend(inputs)
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    del graph.initializer[:]
    return {**constants, **weights}


def fold(model: onnx.ModelProto, constants: dict[str, Array]) -> None:
    """Compute the nodes that read only constants, unless that would make the file larger."""
    graph = model.graph
    outputs = {value.name for value in graph.output}
    readers: dict[str, int] = {}
    for node in all_nodes(graph):
        for name in node.input:
            readers[name] = readers.get(name, 0) + 1
    kept = []
    for node in graph.node:
        if node.op_type in _FOLDS and not outputs & set(node.output) and all(n in constants for n in node.input):
            operands = [constants[name] for name in node.input]
            attrs = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
            result = np.asarray(_FOLDS[node.op_type](*operands, **attrs))
            freed = sum(constants[name].nbytes for name in node.input if readers[name] == 1)
            if result.nbytes <= max(freed, 4096):
                constants[node.output[0]] = result
                continue
        kept.append(node)
    del graph.node[:]
    graph.node.extend(kept)


def save(model: onnx.ModelProto, constants: dict[str, Array], path: str) -> None:
    """Write the model with the constants it reads, beside it as `<path>.data` if they do not fit inside."""
    read = {name for node in all_nodes(model.graph) for name in node.input} | {v.name for v in model.graph.output}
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


def _save_inside(model: onnx.ModelProto, used: dict[str, Array], path: str) -> None:
    for name, value in used.items():
        model.graph.initializer.append(numpy_helper.from_array(value, name))
    with open(path, "wb") as file:
        file.write(model.SerializeToString())
