"""Rewrite each form of quantised op as the float op that it stands for.

Every node of the file stays on offer, so an op that has no rule here keeps the integer nodes that it needs.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper

from xrt.core.tensors import Array, dtype_name, is_integer
from xrt.formats.onnx.model import OnnxModel
from xrt.formats.onnx.quantised.grids import Grid, Misread, Point, Weight
from xrt.graphs.graph import REARRANGEMENTS, Node, names

# These move levels without changing their grid.
CARRIERS = REARRANGEMENTS | names("MaxPool GlobalMaxPool Resize Pad")
_INDEXERS = names("ArgMax ArgMin Shape Size")
_OWN_ATTRIBUTES = names("channels_last opset")


@dataclass(frozen=True)
class _Form:
    """Each operand is a slot, with its scale and zero point in the next two. `axis` is that of a weight's channels."""

    op: str
    operands: tuple[int, ...]
    result: int
    axis: int = -1
    bias: int | None = None


_FORMS = {
    "QLinearConv": _Form("Conv", (0, 3), 6, 0, 8),
    "QLinearConvTranspose": _Form("ConvTranspose", (0, 3), 6, 1, 8),
    "QLinearMatMul": _Form("MatMul", (0, 3), 6),
    "QGemm": _Form("Gemm", (0, 3), 7, 1, 6),
    "QLinearWhere": _Form("Where", (1, 4), 7),
    "QLinearConcat": _Form("Concat", (), 0),
    **{f"QLinear{op}": _Form(op, (0, 3), 6) for op in ("Add", "Mul")},
    **{f"QLinear{op}": _Form(op, (0,), 3) for op in names("Sigmoid LeakyRelu Softmax AveragePool GlobalAveragePool")},
}


class _NoRule(Exception):
    """This node is not in a form that the rule knows."""


def _slot(node: Node, index: int | None) -> str:
    return node.inputs[index] if index is not None and index < len(node.inputs) else ""


def _unpacked(packed: Array, bits: int, count: int) -> Array:
    """Each row's first `count` values, low bits first."""
    parts = [(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return np.stack(parts, -1).reshape(len(packed), -1)[:, :count]


class Lowering:
    def __init__(self, model: OnnxModel) -> None:
        self._model, self._graph = model, model.graph
        self._protos = {node.name: node for node in model.proto.graph.node}
        self.nodes: list[onnx.NodeProto] = []
        self.points: dict[str, Point] = {}
        self.weights: dict[str, Weight] = {}
        self.misreads: list[Misread] = []
        # For each tensor of levels whose real values are in the float graph: their name there, and their grid.
        self._held: dict[str, tuple[str, Grid | None]] = {}
        self._levels: dict[str, Array] = {}
        for node in self._graph.nodes:
            rule = self._linear if node.op in _FORMS else getattr(self, f"_{node.op}", self._carry)
            count = len(self.nodes)
            try:
                rule(node)
            except (_NoRule, ValueError, IndexError, KeyError):  # the latter for operands that do not fit each other
                del self.nodes[count:]

    def _constant(self, name: str) -> Array | None:
        return self._model.weight(name) if name in self._graph.constants else self._levels.get(name)

    def _emit(self, name: str, op: str, inputs: Sequence[str], outputs: Sequence[str], **attributes: Any) -> str:
        self.nodes.append(helper.make_node(op, inputs, outputs, name, **attributes))
        return outputs[0]

    def _like(self, node: Node, op: str, inputs: Sequence[str], outputs: Sequence[str]) -> str:
        self._emit(node.name, op, inputs, outputs)
        self.nodes[-1].attribute.extend(a for a in self._protos[node.name].attribute if a.name not in _OWN_ATTRIBUTES)
        return outputs[0]

    def _grid(self, scale: str, zero: str, levels: Array | None = None, axis: int = 1, block: int = 0) -> Grid:
        scales, zeros = self._constant(scale), self._constant(zero)
        typed = zeros if levels is None else levels
        dtype = "uint8" if typed is None else dtype_name(typed)
        if scales is None or (zero and zeros is None) or not is_integer(dtype) or (levels is None and scales.size > 1):
            raise _NoRule
        return Grid.of(dtype, scales, zeros, () if levels is None else levels.shape, axis, block)

    def _weight(self, node: Node, tensor: str, grid: Grid, levels: Array) -> str:
        taken = self.weights.get(name := f"{tensor}/real")
        name = name if taken is None or taken.grid.is_like(grid) else f"{name}/{node.name}"
        return self.weights.setdefault(name, Weight(name, node.name, grid, levels)).name

    def _real(self, node: Node, tensor: str, scale: str, zero: str, axis: int = 1, block: int = 0) -> str:
        """The float graph's tensor for an operand of `node`."""
        if (levels := self._constant(tensor)) is not None:
            return self._weight(node, tensor, self._grid(scale, zero, levels, axis, block), levels)
        if tensor not in self._held:
            return self._table(node, tensor, scale, zero)
        real, written = self._held[tensor]
        if written and not written.is_like(read := self._grid(scale, zero)):
            self.misreads.append(Misread(name := f"{node.name}/{tensor}", node.name, written, read))
            return self._emit(name, "Identity", [real], [name])
        return real

    def _table(self, reader: Node, tensor: str, scale: str, zero: str) -> str:
        """A table is looked up first, and scaled after. Levels from any other origin are not the file's to round."""
        maker = self._graph.producer.get(tensor)
        if not maker or maker.op not in CARRIERS or self._constant(scale) is None or self._model.weight(scale).size > 1:
            raise _NoRule
        operands = [self._real(reader, maker.inputs[0], scale, zero), *maker.inputs[1:]]
        self._held[tensor] = self._like(maker, maker.op, operands, [f"{tensor}/real"]), None
        return self._held[tensor][0]

    def _round(self, node: Node, name: str, real: str, grid: Grid | None) -> None:
        levels = node.outputs[0]
        self._held[levels] = self._emit(name, "Identity", [real], [f"{levels}/real"]), grid
        self.points[name] = Point(name, node.name, grid, node.outputs)

    def _QuantizeLinear(self, node: Node) -> None:
        zero, values = _slot(node, 2), self._constant(node.inputs[0])
        if values is None:
            self._round(node, node.name, node.inputs[0], self._grid(node.inputs[1], zero))
            return
        typed = np.zeros(values.shape, np.uint8 if not zero else self._model.weight(zero).dtype)
        grid = self._grid(node.inputs[1], zero, typed, node.attrs.get("axis", 1), node.attrs.get("block_size", 0))
        self._levels[node.outputs[0]] = np.rint(grid.levels(grid.rounded(values))).astype(typed.dtype)

    def _DynamicQuantizeLinear(self, node: Node) -> None:
        self._round(node, node.name, node.inputs[0], None)

    def _DequantizeLinear(self, node: Node) -> None:
        axis, block = node.attrs.get("axis", 1), node.attrs.get("block_size", 0)
        real = self._real(node, node.inputs[0], node.inputs[1], _slot(node, 2), axis, block)
        self._emit(node.name, "Identity", [real], node.outputs)

    def _carry(self, node: Node) -> None:
        if _slot(node, 0) not in self._held or node.op not in CARRIERS | _INDEXERS:
            return
        (real, grid), others = self._held[node.inputs[0]], list(node.inputs[1:])
        if node.op == "Pad" and (value := self._constant(_slot(node, 2))) is not None and grid:
            others[1] = self._weight(node, others[1], grid, value)
        carried = node.outputs[:1] if node.op == "MaxPool" else node.outputs if node.op in CARRIERS else ()
        self._like(
            node, node.op, [real, *others], [f"{name}/real" if name in carried else name for name in node.outputs]
        )
        self._held |= {name: (f"{name}/real", grid) for name in carried}

    def _linear(self, node: Node) -> None:
        form, inputs = _FORMS[node.op], node.inputs
        if node.attrs.get("channels_last") or (node.attrs.get("alpha", 1) != 1 and form.op == "Gemm"):
            raise _NoRule
        axis = 0 if node.attrs.get("transB") else form.axis
        operands = [*inputs[: form.op == "Where"]] + [
            self._real(node, inputs[slot], inputs[slot + 1], _slot(node, slot + 2), axis)
            for slot in form.operands or range(2, len(inputs), 3)
        ]
        if (bias := self._constant(_slot(node, form.bias))) is not None:
            scale = self._model.weight(inputs[1]) * self._model.weight(inputs[4])
            operands.append(
                self._weight(node, _slot(node, form.bias), Grid.of("int32", scale, None, bias.shape, -1), bias)
            )
        if not (scale_name := _slot(node, form.result)):
            self._like(node, form.op, operands, node.outputs)
            return
        grid = self._grid(scale_name, _slot(node, form.result + 1))
        self._round(node, f"{node.name}/rounded", self._like(node, form.op, operands, [f"{node.name}/exact"]), grid)

    def _MatMulInteger(self, node: Node) -> None:
        """Its sums are cast to float, and multiplied by the product of its operands' scales."""
        (cast,) = self._graph.consumers[node.outputs[0]]
        (scaling,) = self._graph.consumers[cast.outputs[0]]
        (product,) = (self._graph.producer[name] for name in scaling.inputs if name != cast.outputs[0])
        if (cast.op, scaling.op, product.op) != ("Cast", "Mul", "Mul"):
            raise _NoRule
        scales = sorted(product.inputs, key=lambda name: name in self._graph.constants)
        op = node.op.removesuffix("Integer")
        operands = [self._real(node, node.inputs[i], scales[i], _slot(node, i + 2), -(op == "MatMul")) for i in (0, 1)]
        self._like(node, op, operands, scaling.outputs)

    _ConvInteger = _MatMulInteger

    def _product(self, node: Node, left: str, right: str, bias: str, loose: bool = False) -> None:
        self._emit(node.name, "MatMul", [left, right], [f"{node.name}/product"] if bias else node.outputs)
        if bias:
            self._emit(f"{node.name}/bias", "Add", [f"{node.name}/product", bias], node.outputs)
        if loose:
            self.points[self.nodes[-1].name] = Point(self.nodes[-1].name, node.name, None, node.outputs, loose=True)

    def _MatMulIntegerToFloat(self, node: Node) -> None:
        left, right = (self._real(node, node.inputs[i], node.inputs[i + 2], _slot(node, i + 4), -1) for i in (0, 1))
        self._product(node, left, right, _slot(node, 6))

    def _DynamicQuantizeMatMul(self, node: Node) -> None:
        right = self._real(node, node.inputs[1], node.inputs[2], _slot(node, 3), -1)
        self._product(node, node.inputs[0], right, _slot(node, 4), loose=True)

    def _MatMulNBits(self, node: Node) -> None:
        depth, width, bits, block = (node.attrs[key] for key in ("K", "N", "bits", "block_size"))
        if _slot(node, 4) or bits not in (2, 4, 8):
            raise _NoRule
        levels = _unpacked(self._model.weight(node.inputs[1]).reshape(width, -1), bits, depth).T
        scales, zeros = self._model.weight(node.inputs[2]).reshape(width, -1), self._constant(_slot(node, 3))
        zeros = np.full(scales.shape, 2 ** (bits - 1)) if zeros is None else zeros.reshape(width, -1)
        zeros = _unpacked(zeros, bits, scales.shape[1]) if zeros.dtype == np.uint8 else zeros
        grid = Grid.of(f"uint{bits}", scales.T, zeros.T, levels.shape, 0, block)
        right = self._weight(node, node.inputs[1], grid, levels)
        self._product(node, node.inputs[0], right, _slot(node, 5), loose=node.attrs.get("accuracy_level", 0) > 1)

    def _GatherBlockQuantized(self, node: Node) -> None:
        axis, block = node.attrs.get("quantize_axis", 1), node.attrs.get("block_size", 128)
        if self._graph.constants[node.inputs[0]].dtype == "uint8":  # packed, with a zero point of its own
            raise _NoRule
        table = self._real(node, node.inputs[0], node.inputs[2], _slot(node, 3), axis, block)
        self._emit(node.name, "Gather", [table, node.inputs[1]], node.outputs, axis=node.attrs.get("gather_axis", 0))

    def _DynamicQuantizeLSTM(self, node: Node) -> None:
        """Its weights have their last two axes exchanged, and a scale for each direction or each channel of one."""
        operands = list(node.inputs[:8])
        for slot, (scale, zero) in ((1, node.inputs[8:10]), (2, node.inputs[10:12])):
            levels = self._model.weight(operands[slot]).swapaxes(1, 2)
            scales, zeros = (
                self._model.weight(n).astype(np.float32).reshape(len(levels), -1, 1) for n in (scale, zero)
            )
            grid = Grid(dtype_name(levels), scales, zeros, "channel" if scales.shape[1] > 1 else "tensor")
            operands[slot] = self._weight(node, operands[slot], grid, levels)
        self._like(node, "LSTM", operands, node.outputs)
        self.points[node.name] = Point(node.name, node.name, None, tuple(filter(None, node.outputs)), loose=True)


def float_name(node: str) -> str:
    """A node's name in the file that was quantised, which is what its quantiser's options take."""
    return re.sub(r"(_quant|_Q\d|_Bnb4)?(/bias)?$", "", node, count=1)
