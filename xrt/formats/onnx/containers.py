"""What an ONNX graph's inputs and outputs hold, when that is no plain tensor. Workers read this too."""

from __future__ import annotations

import onnx
from onnx import helper

from xrt.core.containers import Container
from xrt.core.tensors import STRING

# Where ZipMap and DictVectorizer list their keys.
_KEY_LISTS = ("classlabels_strings", "classlabels_int64s", "string_vocabulary", "int64_vocabulary")


def dtype_of(code: int) -> str:
    if code not in helper.get_all_tensor_dtypes():
        return "undefined"
    return STRING if code == onnx.TensorProto.STRING else helper.tensor_dtype_to_np_dtype(code).name


def unwrapped(declared: onnx.TypeProto) -> tuple[tuple[str, ...], onnx.TypeProto.Tensor | onnx.TypeProto.SparseTensor]:
    """The containers, from the outside in, and the tensor inside them."""
    field = declared.WhichOneof("value")
    if field in ("sequence_type", "optional_type", "map_type"):
        holder = getattr(declared, field)
        kinds, tensor = unwrapped(holder.value_type if field == "map_type" else holder.elem_type)
        return (field.removesuffix("_type"), *kinds), tensor
    return (("sparse",), declared.sparse_tensor_type) if field == "sparse_tensor_type" else ((), declared.tensor_type)


def _keys(graph: onnx.GraphProto, name: str) -> tuple[str | int, ...]:
    """Those of a map, from the op that makes or reads it."""
    names = {name}
    for node in [*reversed(graph.node), *graph.node]:
        ends = {*node.input, *node.output}
        if node.op_type == "Identity" and names & ends:
            names |= ends
        for attribute in node.attribute if names & ends else ():
            if attribute.name in _KEY_LISTS:
                return (*attribute.ints, *(text.decode(errors="replace") for text in attribute.strings))
    return ()


def containers(graph: onnx.GraphProto) -> dict[str, Container]:
    found = {}
    for value in (*graph.input, *graph.output):
        kinds, tensor = unwrapped(value.type)
        if kinds:
            dtype = dtype_of(tensor.elem_type).replace("undefined", "float32")
            found[value.name] = Container(kinds, dtype, _keys(graph, value.name) if "map" in kinds else ())
    return found
