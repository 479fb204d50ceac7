"""A file with its quantisation stripped, and what it takes to put any of that back."""

from __future__ import annotations

import dataclasses
import functools
import tempfile
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from xrt.core.tensors import Array, Tensors, is_float, numpy_dtype
from xrt.formats.onnx.cut import cut
from xrt.formats.onnx.model import OnnxModel, sort_nodes
from xrt.formats.onnx.quantised.grids import Grid, Misread, Point, Weight
from xrt.formats.onnx.quantised.lowering import CARRIERS, Lowering
from xrt.formats.onnx.steps import retype
from xrt.graphs.graph import SHAPE_READERS, Node
from xrt.graphs.precision import is_quantiser

_HALVES = {onnx.TensorProto.FLOAT16: "float16", onnx.TensorProto.BFLOAT16: "bfloat16"}
# A low and a high bound that a quantiser has left to the ends of its grid.
Clamp = tuple[float, float]


@dataclass(frozen=True, eq=False)
class Stripped:
    """`model` is in float32, with an Identity wherever the file only rounds."""

    model: OnnxModel
    points: Mapping[str, Point]
    weights: Mapping[str, Weight]
    misreads: tuple[Misread, ...]
    # The file's op types that have rounded their operands, such as QLinearConv.
    forms: frozenset[str]

    @property
    def leftovers(self) -> list[str]:
        """The quantised ops that could not be stripped."""
        return sorted({node.op for node in self.model.graph.walk() if is_quantiser(node)})

    @property
    def is_static(self) -> bool:
        """Whether `as_qdq` can write all of it."""
        grids = [point.grid for point in self.points.values()] + [weight.grid for weight in self.weights.values()]
        return bool(self.forms) and not self.leftovers and all(grid and grid.per != "block" for grid in grids)

    @property
    def precision(self) -> str:
        sizes = Counter[tuple[str, str]]()
        for weight in self.weights.values():
            sizes[weight.grid.dtype, weight.grid.per] += weight.levels.size
        kinds = Counter(f"{p.grid.dtype}" if p.grid else "dynamic uint8" for p in self.points.values())
        parts = [f"{t} weights" + f" per {per}" * (not is_float(t)) for (t, per), _ in sizes.most_common(1)]
        parts += [f"{kind} activations" for kind, _ in kinds.most_common(1)]
        form = "QDQ" if self.forms <= {"QuantizeLinear", "DequantizeLinear"} else "operator"
        return (" and ".join(parts) or "quantised ops") + f" in {form} form" * bool(self.forms)

    def _is_free(self, node: Node) -> bool:
        return node.op in CARRIERS or node.op == "Cast" or (node.name in self.points and node.op in ("Relu", "Clip"))

    def _readers(self, tensor: str) -> list[str]:
        nodes = self.model.graph.consumers.get(tensor, ())
        nodes = [node for node in nodes if node.op not in SHAPE_READERS]
        return [name for n in nodes for name in (self._readers(n.outputs[0]) if self._is_free(n) else [n.name])]

    def maker(self, point: str) -> str | None:
        """The op whose result a point rounds."""
        node = self.model.graph.by_name.get(self.users[point][0])
        return node.op if node else None

    @functools.cached_property
    def users(self) -> dict[str, list[str]]:
        """For each point and weight, the nodes for whose sake it is quantised. It counts as the first one's own."""
        graph = self.model.graph
        found = {name: self._readers(name) or [weight.reader] for name, weight in self.weights.items()}
        for name, point in self.points.items():
            node, readers = graph.by_name[name], self._readers(graph.by_name[name].outputs[0])
            maker: Node | None = node
            while maker and self._is_free(maker):
                maker = graph.producer.get(maker.inputs[0])
            own = [maker.name] if maker and (point.grid or point.loose) else []
            found[name] = own if point.loose or (point.grid and is_float(point.grid.dtype)) else own + readers
            found[name] = found[name] or [point.rounder]
        return found

    def without(self, excluded: Collection[str]) -> list[str]:
        """The points and weights that are still quantised when these nodes are left in float."""
        return [name for name, nodes in self.users.items() if not set(nodes) <= set(excluded)]

    def with_values(self, values: Tensors, scratch: Path) -> Stripped:
        proto = self.model.standalone()
        for tensor in (tensor for tensor in proto.graph.initializer if tensor.name in values):
            tensor.CopyFrom(numpy_helper.from_array(np.asarray(values[tensor.name], np.float32), tensor.name))
        return dataclasses.replace(self, model=_light(proto, scratch))

    def with_clamps(self, clamps: Mapping[str, Clamp]) -> Stripped:
        edited = self.model.edited()
        for node in (node for node in edited.proto.graph.node if node.name in clamps):
            node.op_type = "Relu" if clamps[node.name] == (0, np.inf) else "Clip"
            for side, bound in zip(("low", "high"), clamps[node.name]) if node.op_type == "Clip" else ():
                node.input.append(f"{node.name}/{side}")
                edited.proto.graph.initializer.append(
                    numpy_helper.from_array(np.array(bound, np.float32), node.input[-1])
                )
        return dataclasses.replace(self, model=edited)

    def as_qdq(self, chosen: Collection[str]) -> OnnxModel:
        """A file that a runtime can be tried on, with these points and weights quantised."""
        edited = self.model.edited()
        graph, added = edited.proto.graph, list[onnx.NodeProto]()

        def operands(name: str, grid: Grid, **more: Array) -> list[str]:
            zero = np.broadcast_to(grid.zero, grid.scale.shape).astype(numpy_dtype(grid.dtype))
            arrays = {**more, "scale": grid.scale.squeeze(), "zero": zero.squeeze()}
            graph.initializer.extend(numpy_helper.from_array(a, f"{name}/{key}") for key, a in arrays.items())
            return [f"{name}/{key}" for key in arrays]

        for node in graph.node:
            if node.name in chosen and (point := self.points.get(node.name)) and point.grid:
                exact, levels, result = f"{node.name}/exact", f"{node.name}/levels", node.output[0]
                node.output[0], shared = exact, operands(node.name, point.grid)
                added.append(helper.make_node("QuantizeLinear", [exact, *shared], [levels], levels))
                added.append(helper.make_node("DequantizeLinear", [levels, *shared], [result], f"{node.name}/read"))
        for index, tensor in reversed(list(enumerate(graph.initializer))):
            if tensor.name in chosen and (weight := self.weights.get(tensor.name)):
                del graph.initializer[index]
                axis: dict[str, Any] = (
                    {"axis": int(np.argmax(weight.grid.scale.shape))} if weight.grid.per == "channel" else {}
                )
                given = operands(weight.name, weight.grid, levels=weight.levels)
                added.append(helper.make_node("DequantizeLinear", given, [weight.name], weight.name, **axis))
        graph.node.extend(added)
        sort_nodes(graph)
        _drop_identities(graph)
        return edited


def _drop_identities(graph: onnx.GraphProto) -> None:
    """They would keep a runtime from seeing the patterns that it runs on integers."""
    same, outputs = dict[str, str](), {value.name for value in graph.output}
    for node in list(graph.node):
        node.input[:] = [same.get(name, name) for name in node.input]
        if node.op_type == "Identity" and node.output[0] not in outputs:
            same[node.output[0]] = node.input[0]


def _light(proto: onnx.ModelProto, scratch: Path) -> OnnxModel:
    return OnnxModel.lighten(proto, scratch, Path(tempfile.mkdtemp(prefix="stripped-", dir=scratch)))


def _widened(model: OnnxModel, scratch: Path) -> Stripped:
    """A half-precision file in float32."""
    proto, inferred = model.standalone(), onnx.shape_inference.infer_shapes(model.proto).graph
    types = {v.name: v.type.tensor_type.elem_type for v in (*inferred.value_info, *inferred.output)}
    points = {
        node.name: Point(node.name, node.name, Grid(_HALVES[kind]))
        for node in model.graph.nodes
        if (kind := types.get(node.outputs[0])) in _HALVES and node.op not in CARRIERS
    }
    weights = {
        name: Weight(name, readers[0].name, Grid(constant.dtype), model.weight(name))
        for name, constant in model.graph.constants.items()
        if constant.dtype in _HALVES.values() and (readers := model.graph.consumers.get(name))
    }
    retype(proto.graph, _HALVES, onnx.TensorProto.FLOAT)
    return Stripped(_light(proto, scratch), points, weights, (), frozenset())


def _lowered(model: OnnxModel, lowering: Lowering) -> onnx.ModelProto:
    edited = model.edited()
    graph, made = edited.proto.graph, {name for node in lowering.nodes for name in node.output}
    kept, replaced = [node for node in graph.node if made.isdisjoint(node.output)], {n.name for n in lowering.nodes}
    for node in (node for node in kept if node.name in replaced):
        node.name += "/levels"
    del graph.node[:]
    graph.node.extend([*kept, *lowering.nodes])
    graph.initializer.extend(numpy_helper.from_array(w.values, name) for name, w in lowering.weights.items())
    sort_nodes(graph)
    proto = cut(edited, {}, model.graph.outputs).standalone()
    del proto.graph.input[:]
    proto.graph.input.extend(value for value in graph.input if value.name in model.graph.inputs)
    return proto


def strip(model: OnnxModel, half: bool, scratch: Path) -> Stripped:
    """With `half`, it is its float16 or bfloat16 that is stripped."""
    if half:
        return _widened(model, scratch)
    lowering = Lowering(model)
    used = _light(_lowered(model, lowering), scratch)
    return Stripped(
        used,
        {name: point for name, point in lowering.points.items() if name in used.graph.by_name},
        {name: weight for name, weight in lowering.weights.items() if name in used.graph.constants},
        tuple(misread for misread in lowering.misreads if misread.node in used.graph.by_name),
        frozenset(node.op for node in model.graph.walk() if is_quantiser(node)),
    )
