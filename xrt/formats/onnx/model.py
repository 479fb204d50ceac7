"""Read an ONNX file into a light model whose large weights stay on disk, so that edits and cuts cost nothing."""

from __future__ import annotations

import functools
import graphlib
import itertools
import math
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from xrt.core.cases import Port
from xrt.core.containers import Container
from xrt.core.errors import UsageError
from xrt.core.tensors import STRING, Array, as_strings, dtype_name
from xrt.formats.onnx.containers import containers, dtype_of, unwrapped
from xrt.formats.onnx.walk import all_attributes, all_graphs, all_nodes, all_tensors, model_graphs, reads, subgraphs
from xrt.graphs.graph import Constant, Graph, Node
from xrt.storage.folder import ENTRIES, MANIFEST

# Axes, shapes, thresholds and biases stay inside the light model.
SMALL_BYTES = 2048
# So many weights take 1 GB in float64.
MAX_INSIDE = 2**27
_ALIGNMENT = 4096
_WEIGHTS = "weights.data"
# Types that share a byte between elements in a file, and not in NumPy.
_PACKED = re.compile(r"(u?int|float)[246](?!\d)")
# No tensor inside a model can be larger, so no runtime could expand a sparse one beyond this either.
_MAX_DENSE_BYTES = 2**31
_counter = itertools.count()


class Unreadable(Exception):
    """The file is no ONNX model. The text completes a sentence that starts with its name."""


def location(tensor: onnx.TensorProto) -> str | None:
    if tensor.data_location != onnx.TensorProto.EXTERNAL:
        return None
    return next((entry.value for entry in tensor.external_data if entry.key == "location"), "")


def declare(name: str, array: Array) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


def _port(value: onnx.ValueInfoProto, container: Container | None) -> Port:
    kinds, tensor = unwrapped(value.type)
    keys, dims = container.keys if container else (), tensor.shape.dim
    if not tensor.HasField("shape") and "map" not in kinds:
        return Port(value.name, dtype_of(tensor.elem_type), None, held_in=kinds)
    axes = [(len(keys) or None) if kind == "map" else None for kind in kinds if kind in ("sequence", "map")]
    sizes = (*axes, *(dim.dim_value if dim.dim_value > 0 else None for dim in dims))
    symbols = (*[None] * len(axes), *(dim.dim_param or None for dim in dims))
    return Port(value.name, dtype_of(tensor.elem_type), sizes, (), symbols, kinds, keys)


def parse(path: Path) -> onnx.ModelProto:
    model = onnx.ModelProto()
    try:
        model.ParseFromString(path.read_bytes())
    except DecodeError as error:
        raise Unreadable("does not parse as ONNX: it is truncated, damaged or another kind of file") from error
    if not model.graph.output:
        raise Unreadable("is empty" if not path.stat().st_size else "holds no ONNX graph with outputs")
    for graph in all_graphs(model.graph):
        texts = [value.name for value in (*graph.input, *graph.output, *graph.initializer)]
        texts += [text for n in graph.node for text in (n.name, n.op_type, n.domain, *n.input, *n.output)]
        if not all(isinstance(text, str) for text in texts + [a.name for n in graph.node for a in n.attribute]):
            raise Unreadable("is damaged: it has names that are not text")
    return model


def data_files(model: onnx.ModelProto, path: Path) -> list[str]:
    """The external data files that the model names, each checked to be there and inside the model's folder."""
    found = sorted({name for tensor in all_tensors(model) if (name := location(tensor)) is not None})
    for name in found:
        if not name or Path(name).is_absolute() or ".." in Path(name).parts:
            raise Unreadable(f"keeps its weights in {name!r}, outside its own folder, which ONNX forbids")
        if not (path.parent / name).is_file():
            raise Unreadable(f"keeps its weights in the external data file {name}, which is missing")
        if (path.parent / name).is_symlink() or not (path.parent / name).resolve().is_relative_to(
            path.parent.resolve()
        ):
            raise Unreadable(f"keeps its weights in {name}, a symbolic link, which ONNX refuses to follow")
    return found


def copy_with_data(path: Path, files: list[str], folder: Path) -> None:
    for name in files:
        if Path(name).parts[0] in (*ENTRIES, MANIFEST):
            raise UsageError(
                f"{path} keeps its weights in {name}, a name that a run folder needs for itself.",
                "Save the model with another name for its external data.",
            )
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path.parent / name, folder / name)


class OnnxModel:
    """`proto` has its nodes named and sorted, and its large weights in a file under `folder`."""

    def __init__(self, proto: onnx.ModelProto, folder: Path, was_sparse: bool = False) -> None:
        self.proto, self.folder, self.was_sparse = proto, folder, was_sparse

    @classmethod
    def lighten(cls, model: onnx.ModelProto, origin: Path, folder: Path) -> OnnxModel:
        """Take over `model`, which was parsed from a file in the folder `origin`."""
        folder.mkdir(exist_ok=True)
        was_sparse = any(graph.sparse_initializer for graph in model_graphs(model))
        try:
            _densify(model, origin)
        except (ValueError, TypeError, KeyError, IndexError) as error:
            raise Unreadable("has a damaged sparse weight") from error
        _hoist_constants(model.graph)
        try:
            with (folder / _WEIGHTS).open("wb") as data:
                for tensor in all_tensors(model):
                    _move_out(tensor, origin, data)
        except (ValueError, TypeError, KeyError, OverflowError) as error:
            raise Unreadable(f"has a damaged or truncated weight, {tensor.name}") from error
        _name_nodes(model.graph)
        sort_nodes(model.graph)
        # A fresh parse gives back the memory that the weights took.
        return cls(onnx.ModelProto.FromString(model.SerializeToString()), folder, was_sparse)

    def edited(self) -> OnnxModel:
        """A copy whose `proto` may be changed before anything else of it is used."""
        proto = onnx.ModelProto()
        proto.CopyFrom(self.proto)
        return OnnxModel(proto, self.folder)

    @functools.cached_property
    def path(self) -> Path:
        path = self.folder / f"light-{next(_counter)}.onnx"
        path.write_bytes(self.proto.SerializeToString())
        return path

    @functools.cached_property
    def containers(self) -> dict[str, Container]:
        return containers(self.proto.graph)

    @functools.cached_property
    def inputs(self) -> tuple[Port, ...]:
        stored = {tensor.name for tensor in self.proto.graph.initializer}
        return tuple(_port(v, self.containers.get(v.name)) for v in self.proto.graph.input if v.name not in stored)

    @functools.cached_property
    def outputs(self) -> tuple[Port, ...]:
        return tuple(_port(value, self.containers.get(value.name)) for value in self.proto.graph.output)

    @functools.cached_property
    def tensors(self) -> dict[str, onnx.TensorProto]:
        return {tensor.name: tensor for graph in all_graphs(self.proto.graph) for tensor in graph.initializer}

    @functools.cached_property
    def graph(self) -> Graph:
        constants = {
            name: Constant(dtype_of(t.data_type), tuple(t.dims), None if location(t) else self.weight(name))
            for name, t in self.tensors.items()
        }
        return _plain_graph(self.proto.graph, constants, self.opset)

    @property
    def opset(self) -> int:
        return next((entry.version for entry in self.proto.opset_import if entry.domain in ("", "ai.onnx")), 0)

    def weight(self, name: str) -> Array:
        return self._array(self.tensors[name])

    def standalone(self) -> onnx.ModelProto:
        """The model with its weights back inside."""
        proto = self.edited().proto
        for tensor in all_tensors(proto):
            if location(tensor):
                tensor.CopyFrom(numpy_helper.from_array(np.array(self._array(tensor)), tensor.name))
        return proto

    def save(self, path: Path) -> None:
        """Write it with its weights, which go to `<path>.data` if a protobuf's 2 GB might not hold them."""
        large = sum(constant.size for constant in self.graph.constants.values()) > MAX_INSIDE
        onnx.save(self.standalone(), path, save_as_external_data=large, location=path.name + ".data")

    def _array(self, tensor: onnx.TensorProto) -> Array:
        if not location(tensor):
            array = numpy_helper.to_array(tensor)
            return as_strings(array) if dtype_name(array) == STRING else array
        offset = next(int(entry.value) for entry in tensor.external_data if entry.key == "offset")
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        return np.asarray(np.memmap(self.folder / _WEIGHTS, dtype, "r", offset, tuple(tensor.dims)))


def _values(tensor: onnx.TensorProto, origin: Path) -> Array:
    """External data is read here, once `data_files` has checked it. ONNX's own reader refuses a hard link."""
    if any(size < 0 for size in tensor.dims):  # NumPy would read -1 as "the rest"
        raise ValueError(tensor.dims)
    if name := location(tensor):
        entries = {entry.key: entry.value for entry in tensor.external_data}
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", 0))
        if min(offset, length) < 0 or offset + length > (origin / name).stat().st_size:
            raise ValueError(entries)
        with (origin / name).open("rb") as file:
            file.seek(offset)
            data = file.read(length or -1)
        tensor = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data)
    return numpy_helper.to_array(tensor)


def _dense(sparse: onnx.SparseTensorProto, origin: Path) -> onnx.TensorProto | None:
    values, indices = _values(sparse.values, origin), _values(sparse.indices, origin)
    if math.prod(sparse.dims) * values.itemsize >= _MAX_DENSE_BYTES:
        return None
    array = np.full(tuple(sparse.dims), "" if values.dtype == object else 0, values.dtype)
    array.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), array.shape)] = values
    return numpy_helper.from_array(array, sparse.values.name)


def _densify(model: onnx.ModelProto, origin: Path) -> None:
    """Runtimes expand sparse weights as they load them, so ops see ordinary ones."""
    for graph in model_graphs(model):
        for index, sparse in reversed(list(enumerate(graph.sparse_initializer))):
            if dense := _dense(sparse, origin):
                graph.initializer.append(dense)
                del graph.sparse_initializer[index]
                for value in (value for value in (*graph.output, *graph.value_info) if value.name == dense.name):
                    value.type.CopyFrom(helper.make_tensor_type_proto(dense.data_type, dense.dims))
    for attribute in all_attributes(model):
        holds_one = attribute.name == "sparse_value" and attribute.HasField("sparse_tensor")
        if holds_one and (dense := _dense(attribute.sparse_tensor, origin)):
            attribute.CopyFrom(helper.make_attribute("value", dense))


def _move_out(tensor: onnx.TensorProto, origin: Path, data: Any) -> None:
    array = _values(tensor, origin)
    if array.nbytes <= SMALL_BYTES or array.dtype == object or _PACKED.match(array.dtype.name):
        if location(tensor):
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
        return
    offset = data.seek(-data.tell() % _ALIGNMENT, 1)
    data.write(np.ascontiguousarray(array).view(np.uint8).data)
    light = onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
    light.data_location = onnx.TensorProto.EXTERNAL
    for key, value in (("location", _WEIGHTS), ("offset", offset), ("length", array.nbytes)):
        light.external_data.add(key=key, value=str(value))
    tensor.CopyFrom(light)


def _hoist_constants(top: onnx.GraphProto) -> None:
    """Some exporters write weights as Constant nodes. As initializers, they all look alike."""
    for graph in all_graphs(top):
        outputs = {value.name for value in graph.output}
        for index, node in reversed(list(enumerate(graph.node))):
            holds_tensor = node.op_type == "Constant" and [a.name for a in node.attribute] == ["value"]
            if holds_tensor and len(node.output) == 1 and node.output[0] not in outputs:
                graph.initializer.append(node.attribute[0].t)
                graph.initializer[-1].name = node.output[0]
                del graph.node[index]


def _name_nodes(graph: onnx.GraphProto) -> None:
    taken: set[str] = set()
    for node in all_nodes(graph):
        if not node.name or node.name in taken:
            node.name = next(
                (name for name in node.output if name and name not in taken), f"{node.op_type}_{len(taken)}"
            )
        taken.add(node.name)


def sort_nodes(graph: onnx.GraphProto) -> None:
    made = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    needs = {index: {made[name] for name in reads(node) if name in made} for index, node in enumerate(graph.node)}
    if all(earlier < index for index, before in needs.items() for earlier in before):
        return
    try:
        nodes = [graph.node[index] for index in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        raise Unreadable("is no valid graph: its nodes form a cycle") from error
    del graph.node[:]
    graph.node.extend(nodes)


def attribute_value(attribute: onnx.AttributeProto) -> Any:
    try:
        value = helper.get_attribute_value(attribute)
    except ValueError:
        return None
    if isinstance(value, list):
        return [item.decode(errors="replace") if isinstance(item, bytes) else item for item in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _plain_graph(graph: onnx.GraphProto, constants: Mapping[str, Constant], opset: int) -> Graph:
    nodes = tuple(
        Node(
            node.name,
            node.op_type,
            tuple(reads(node)),
            tuple(node.output),
            {a.name: attribute_value(a) for a in node.attribute if not a.HasField("g")},
            {key: _plain_graph(inner, constants, opset) for key, inner in subgraphs(node)},
            opset=opset if node.domain in ("", "ai.onnx") else 0,
        )
        for node in graph.node
    )
    inputs = tuple(value.name for value in graph.input if value.name not in constants)
    return Graph(nodes, inputs, tuple(value.name for value in graph.output), constants)
