"""Fold into the weights what tf2onnx would have folded had it seen them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import helper

from xrt.core.tensors import Array
from xrt.formats.onnx.export.attach import attributes, count_readers
from xrt.formats.onnx.export.weights import LARGE_BYTES
from xrt.formats.onnx.walk import all_nodes


def _reshape(data: Array, shape: Array, allowzero: int = 0) -> Array:
    return data.reshape([data.shape[i] if size == 0 and not allowzero else size for i, size in enumerate(shape)])


# What tf2onnx's own rules put between a weight and its use.
_FOLDS: dict[str, Callable[..., Any]] = {
    "Identity": lambda data: data,
    "Transpose": lambda data, perm=None: data.transpose(perm),
    "Reshape": _reshape,
    "Squeeze": lambda data, axes=None: data.squeeze(None if axes is None else tuple(axes)),
    "Unsqueeze": lambda data, axes: np.expand_dims(data, tuple(axes)),
    "Cast": lambda data, to: data.astype(helper.tensor_dtype_to_np_dtype(to)),
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Shape": lambda data: np.array(data.shape, np.int64),
    "Gather": lambda data, indices, axis=0: np.take(data, indices, axis),
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
}


def fold(graph: onnx.GraphProto, constants: dict[str, Array]) -> None:
    readers = count_readers(graph)
    outputs = {value.name for value in graph.output}
    kept: list[onnx.NodeProto] = []
    convolutions: dict[str, onnx.NodeProto] = {}
    for node in graph.node:
        if outputs.isdisjoint(node.output) and _compute(node, constants, readers):
            continue
        fed = next((name for name in node.input[:2] if name in convolutions and readers[name] == 1), None)
        if fed and _absorb(convolutions[fed], node, constants, readers):
            convolutions[node.output[0]] = convolutions.pop(fed)
            continue
        if node.op_type == "Conv" and all(name in constants for name in node.input[1:]):
            convolutions[node.output[0]] = node
        kept.append(node)
    del graph.node[:]
    graph.node.extend(kept)


def share(graph: onnx.GraphProto, constants: dict[str, Array]) -> None:
    """Make the nodes that read equal weights read one copy."""
    readers = count_readers(graph)
    alike: dict[Any, list[str]] = {}
    first = {}
    for name, value in constants.items():
        if readers[name] and value.nbytes > LARGE_BYTES and value.dtype != object:
            others = alike.setdefault((value.shape, value.dtype, value.flat[:: value.size // 16 + 1].tobytes()), [])
            first[name] = next((other for other in others if np.array_equal(constants[other], value)), name)
            if first[name] == name:
                others.append(name)
    for node in all_nodes(graph):
        node.input[:] = [first.get(name, name) for name in node.input]


def _compute(node: onnx.NodeProto, constants: dict[str, Array], readers: Counter[str]) -> bool:
    """Compute a node that reads only constants, unless that would make the file larger."""
    if node.op_type not in _FOLDS or not all(name in constants for name in node.input):
        return False
    result = np.asarray(_FOLDS[node.op_type](*(constants[name] for name in node.input), **attributes(node)))
    freed = sum(constants[name].nbytes for name in node.input if readers[name] == 1)
    if result.nbytes > max(freed, LARGE_BYTES):
        return False
    constants[node.output[0]] = result
    return True


def _affine(node: onnx.NodeProto, fed: str, constants: dict[str, Array], kernel: Array) -> tuple[Any, Any] | None:
    """The scale and shift of each channel, if that is all that `node` does to the convolution's result `fed`."""
    others = [constants.get(name) for name in node.input if name != fed]
    values = [value.astype(np.float64) for value in others if value is not None]
    if not values or len(values) != len(others):
        return None
    if node.op_type == "BatchNormalization" and len(node.output) == 1 and node.input[0] == fed:
        gain, offset, mean, variance = values
        scale = gain / np.sqrt(variance + attributes(node).get("epsilon", 1e-5))
        return scale, offset - mean * scale
    shape = (1,) * (kernel.ndim - values[0].ndim) + values[0].shape
    per_channel = len(shape) == kernel.ndim and shape[1] == values[0].size and shape[1] in (1, len(kernel))
    if node.op_type in ("Mul", "Add") and per_channel:
        return (values[0].ravel(), 0.0) if node.op_type == "Mul" else (None, values[0].ravel())
    return None


def _absorb(conv: onnx.NodeProto, node: onnx.NodeProto, constants: dict[str, Array], readers: Counter[str]) -> bool:
    kernel = constants[conv.input[1]]
    affine = _affine(node, conv.output[0], constants, kernel)
    # A shared kernel would have to be stored twice, and a narrow one would be rounded twice.
    if affine is None or kernel.itemsize < 4 or (affine[0] is not None and readers[conv.input[1]] > 1):
        return False
    scale, shift = affine
    if not np.isfinite(shift + (0 if scale is None else scale)).all():
        return False
    bias = constants[conv.input[2]] if len(conv.input) > 2 else np.zeros(len(kernel))
    if scale is not None:
        factors = scale.astype(kernel.dtype).reshape(-1, *[1] * (kernel.ndim - 1))
        constants[conv.input[1]] = np.multiply(kernel, factors, order="C")  # as it is written, or that would copy it
        bias = bias * scale
    name = f"{conv.name}/folded_bias"
    constants[name] = (bias + shift).astype(kernel.dtype)
    conv.input[2:] = [name]
    conv.output[0] = node.output[0]
    return True
