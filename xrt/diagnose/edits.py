"""Hypotheses about a faulty ONNX node, each an edit that would mend it if it were the cause."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from xrt.core.tensors import Array, Tensors, dtype_name, is_float, is_integer
from xrt.formats.onnx.model import OnnxModel
from xrt.formats.onnx.unroll import origin
from xrt.formats.onnx.walk import all_graphs
from xrt.graphs.graph import Node
from xrt.judge.weights import layouts

Change = Callable[[onnx.NodeProto, onnx.GraphProto], Sequence[onnx.NodeProto] | None]

ACTIVATIONS = """
    Relu Sigmoid Tanh Softmax LogSoftmax Elu Selu Softplus Softsign LeakyRelu HardSigmoid HardSwish
""".split()
_FAMILIES = [
    [*ACTIVATIONS, "Erf", "Exp", "Log", "Abs", "Neg", "Sqrt", "Reciprocal", "Sin", "Cos"],
    ["Floor", "Ceil", "Round"],
    ["Add", "Sub", "Mul", "Div", "Max", "Min", "Pow"],
    ["MaxPool", "AveragePool"],
    ["GlobalMaxPool", "GlobalAveragePool"],
    ["ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL2", "ReduceSumSquare"],
    ["ArgMax", "ArgMin"],
    ["Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal"],
    ["And", "Or", "Xor"],
]
_EPSILONS = (1e-3, 1e-5, 1e-6, 1e-7, 1e-12, 1.001e-5, 1e-4)
_CHOICES = {
    "Resize.mode": ("nearest", "linear", "cubic"),
    "Resize.coordinate_transformation_mode": ("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"),
    "Resize.nearest_mode": ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"),
    "Resize.cubic_coeff_a": (-0.5, -0.75),
    "Pad.mode": ("constant", "reflect", "edge"),
    "DepthToSpace.mode": ("DCR", "CRD"),
    "Gelu.approximate": ("none", "tanh"),
    **{f"{op}.direction": ("forward", "reverse") for op in ("LSTM", "GRU", "RNN")},
}
_FLAGS = """
    keepdims transA transB ceil_mode count_include_pad exclusive reverse largest linear_before_reset fmod
    select_last_index exclude_outside upper
""".split()


@dataclass(frozen=True)
class Edit:
    """`fault` says what is wrong with the node, and `remedy` what the edit does, as in "... restores agreement"."""

    node: str
    fault: str
    remedy: str
    change: Change
    # The stored constant that it replaces, if it is about a weight.
    weight: str | None = None
    # The op that it puts in the node's place, if it is about the op.
    becomes: str | None = None

    def applied(self, model: OnnxModel) -> OnnxModel:
        """Every copy of the node is changed, so an edit inside an unrolled loop holds for all its passes."""
        edited = model.edited()
        for graph in all_graphs(edited.proto.graph):
            for index, node in reversed(list(enumerate(graph.node))):
                if origin(node.name) == origin(self.node):
                    for offset, added in enumerate(self.change(node, edited.proto.graph) or (), 1):
                        graph.node.insert(index + offset, added)
        return edited


def _set(key: str, value: Any, drop: Sequence[str] = ()) -> Change:
    def change(node: onnx.NodeProto, _: onnx.GraphProto) -> None:
        kept = [a for a in node.attribute if a.name not in (key, *drop)]
        del node.attribute[:]
        node.attribute.extend(kept + ([] if value is None else [helper.make_attribute(key, value)]))

    return change


def without_attribute(node: Node, key: str) -> Edit:
    return Edit(node.name, f"has {key}={node.attrs[key]}", f"deleting {key}", _set(key, None))


def lost_activations(node: Node, tensor: str, ops: Sequence[str]) -> list[Edit]:
    """Each of the source's `ops` that ONNX has by that name, put back after the node that makes `tensor`."""

    def edit(op: str) -> Edit:
        def change(proto: onnx.NodeProto, _: onnx.GraphProto) -> list[onnx.NodeProto]:
            slot = node.outputs.index(tensor)
            name, proto.output[slot] = proto.output[slot], f"{proto.output[slot]}/before"
            return [helper.make_node(op, [proto.output[slot]], [name], f"{proto.name}/{op}")]

        return Edit(node.name, f"lost its {op}", f"applying the source's {op} to {origin(tensor)}", change)

    return [edit(op) for op in ops if op in _FAMILIES[0]]


def _constant(slot: int, value: Array) -> Change:
    def change(node: onnx.NodeProto, graph: onnx.GraphProto) -> None:
        node.input.extend([""] * (slot + 1 - len(node.input)))
        node.input[slot] = name = f"{origin(node.name)}/mended{slot}"
        if all(tensor.name != name for tensor in graph.initializer):
            graph.initializer.append(numpy_helper.from_array(np.array(value, order="C"), name))

    return change


def _become(op: str, inputs: Callable[[list[str]], list[str]] = list, **attrs: Any) -> Change:
    def change(node: onnx.NodeProto, _: onnx.GraphProto) -> None:
        allowed = onnx.defs.get_schema(op).attributes if op != node.op_type else {a.name for a in node.attribute}
        dropped = {*attrs, "alpha"} if op != node.op_type else set(attrs)
        kept = [a for a in node.attribute if a.name in allowed and a.name not in dropped]
        node.op_type, node.input[:] = op, inputs(list(node.input))
        del node.attribute[:]
        node.attribute.extend(kept + [helper.make_attribute(key, value) for key, value in attrs.items()])

    return change


def _swapped(first: int, second: int, names: list[str]) -> list[str]:
    names[first], names[second] = names[second], names[first]
    return names


def _replaced(slot: int, other: str, names: list[str]) -> list[str]:
    return [*names[:slot], other, *names[slot + 1 :]]


def _append(op: str) -> Change:
    def change(node: onnx.NodeProto, _: onnx.GraphProto) -> list[onnx.NodeProto]:
        output, node.output[0] = node.output[0], f"{node.name}/before"
        return [helper.make_node(op, [node.output[0]], [output], f"{node.name}/{op}")]

    return change


def _floor_division(node: onnx.NodeProto, _: onnx.GraphProto) -> list[onnx.NodeProto]:
    (a, b), output, name = node.input, node.output[0], node.name
    node.op_type, node.output[0] = "Mod", f"{name}/rest"
    return [
        helper.make_node("Sub", [a, f"{name}/rest"], [f"{name}/even"], f"{name}/Sub"),
        helper.make_node("Div", [f"{name}/even", b], [output], f"{name}/Div"),
    ]


def _cap_at_six(node: onnx.NodeProto, graph: onnx.GraphProto) -> None:
    _become("Clip")(node, graph)
    for slot, bound in ((1, 0.0), (2, 6.0)):
        _constant(slot, np.array(bound, np.float32))(node, graph)


@dataclass(frozen=True)
class Clues:
    """What the hypotheses draw on: the tensors around the node, and the source's constants and attributes there."""

    values: Tensors
    constants: Mapping[str, Array]
    source_constants: Mapping[str, Array]
    source_attrs: Sequence[Any]
    source_ops: Sequence[str]
    # Earlier tensors that are known to be right, which the node may have been meant to read.
    neighbours: Sequence[str]

    def numbers(self) -> list[float]:
        found = [float(c.item()) for c in self.source_constants.values() if c.size == 1 and c.dtype.kind in "fiu"]
        found += [value for value in self.source_attrs if isinstance(value, float)]
        return list(dict.fromkeys([*found, *(1 / value for value in found if value), *_EPSILONS, 0.0, 1.0, 6.0, 0.2]))


def _show(value: Any) -> str:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _list_values(key: str, now: Any, rank: int) -> Iterable[Any]:
    """Other values for an attribute that holds one item for each axis or gate."""
    if key == "axes":
        return map(list, itertools.combinations(range(rank), len(now)))
    if key == "pads":
        half = len(now) // 2
        evenly = [[n] * len(now) for n in range(4)]
        return [now[half:] + now[:half], *evenly, *([n] * half + [n + 1] * half for n in range(3))]
    if key == "activations":
        return [None, *(_replaced(gate, name, now) for gate in range(len(now)) for name in ACTIVATIONS[:3])]
    return [[n] * len(now) for n in (1, 2, 3)] + [now[::-1]]


def _attribute_values(node: Node, key: str, rank: int, clues: Clues) -> Iterable[Any]:
    now = node.attrs.get(key)
    if f"{node.op}.{key}" in _CHOICES:
        return _CHOICES[f"{node.op}.{key}"]
    if key in _FLAGS:
        return (0, 1)
    if key == "axis":
        return range(rank)
    if key == "perm":
        return map(list, itertools.permutations(range(rank))) if rank <= 5 else ()
    if key in ("axes", "pads", "activations", "strides", "dilations", "kernel_shape") and now:
        return _list_values(key, now, rank)
    return clues.numbers() if isinstance(now, float) or key in ("epsilon", "alpha", "beta") else ()


def _attribute_edits(node: Node, clues: Clues) -> Iterator[Edit]:
    rank = max((np.ndim(clues.values.get(name, 0)) for name in node.inputs), default=0)
    schema = onnx.defs.get_schema(node.op).attributes if onnx.defs.has(node.op) else {}
    for key in dict.fromkeys([*node.attrs, *sorted(schema)]):
        has = f"{key}={_show(node.attrs[key])}" if key in node.attrs else f"the default {key}"
        for value in _attribute_values(node, key, rank, clues):
            if value != node.attrs.get(key):
                remedy = f"deleting {key}" if value is None else f"{key}={_show(value)}"
                yield Edit(node.name, f"has the wrong {key} ({has})", remedy, _set(key, value))
    for mode in ("SAME_UPPER", "SAME_LOWER", "VALID") if "auto_pad" in schema else ():
        yield Edit(node.name, "has the wrong padding", f"auto_pad={mode}", _set("auto_pad", mode, drop=["pads"]))


def _integer_values(node: Node, now: Array, rank: int) -> Iterator[Array]:
    if now.size == 1 or (node.op.startswith("Reduce") and now.size <= rank):
        yield from (np.array(axes).reshape(now.shape) for axes in itertools.combinations(range(rank), now.size))
    if node.op == "Pad":
        yield np.roll(now, now.size // 2)
        yield np.tile((now[: now.size // 2] + now[now.size // 2 :]) // 2, 2)
    for index, step in itertools.product(range(now.size if now.size <= 8 else 0), (-1, 1)):
        yield now + step * (np.arange(now.size) == index).reshape(now.shape)
    for first, second in itertools.combinations(range(now.size if now.ndim == 1 and now.size <= 6 else 0), 2):
        swapped = now.copy()
        swapped[[first, second]] = now[[second, first]]
        yield swapped


def _constant_edits(node: Node, clues: Clues) -> Iterator[Edit]:
    rank = np.ndim(clues.values.get(node.inputs[0], 0)) if node.inputs else 0
    for slot, name in enumerate(node.inputs):
        if (now := clues.constants.get(name)) is None:
            continue
        if is_integer(dtype_name(now)):
            for value in _integer_values(node, now, rank):
                what = "axes" if node.op.startswith("Reduce") else "pads" if node.op == "Pad" else "operand"
                fault = f"has the wrong {what} {_show(now)}"
                yield Edit(node.name, fault, f"using {_show(value)}", _constant(slot, value.astype(now.dtype)))
        elif now.size == 1 and is_float(dtype_name(now)):
            what = "epsilon" if node.op in ("Add", "Max") and 0 <= now.item() <= 0.1 else "constant"
            for number in clues.numbers():
                change = _constant(slot, np.full(now.shape, number, now.dtype))
                yield Edit(node.name, f"has the wrong {what}, {float(now.item()):.6g}", f"using {number:.6g}", change)
    if node.op == "Clip":
        yield from _lost_bounds(node, clues)


def _lost_bounds(node: Node, clues: Clues) -> Iterator[Edit]:
    for (slot, bound), number in itertools.product(((1, "lower"), (2, "upper")), clues.numbers()):
        if slot >= len(node.inputs) or not node.inputs[slot]:
            change = _constant(slot, np.array(number, np.float32))
            yield Edit(node.name, f"lost its {bound} bound", f"clipping at {number:.6g}", change)


def _rearranged(name: str, now: Array) -> Iterator[tuple[str, str, Array]]:
    for first, second in itertools.combinations(range(now.ndim), 2):
        if now.shape[first] == now.shape[second] > 1:
            yield f"has {name} transposed", f"swapping its axes {first} and {second}", now.swapaxes(first, second)
    if now.ndim > 2:
        yield f"has its kernel {name} flipped", "flipping it back", np.flip(now, tuple(range(2, now.ndim)))


def _source_weights(now: Array, clues: Clues) -> Iterator[tuple[str, Array]]:
    for source, weight in clues.source_constants.items():
        if weight.size == now.size:
            fitting = [layout for layout in layouts(weight) if layout.shape == now.squeeze().shape]
            yield from ((source.removesuffix(":0"), layout) for layout in fitting or [weight])


def _put_back(name: str, now: Array, clues: Clues, mended: Mapping[str, Array]) -> Iterator[tuple[str, str, Array]]:
    options = [(name, mended[name])] if name in mended else []
    options += _source_weights(now, clues)
    # The export may have folded a per-channel scale, such as BatchNorm's, into it.
    scales = [c.reshape(-1, *[1] * (now.ndim - 1)) for c in clues.source_constants.values() if c.shape == now.shape[:1]]
    plain = [(source, w.reshape(now.shape)) for source, w in options if source != name and now.ndim > 2]
    options += [(source, weight * scale) for source, weight in plain for scale in scales]
    for source, weight in options:
        if not np.array_equal(value := weight.reshape(now.shape).astype(now.dtype), now):
            what = source if source != name else "weight"
            yield f"has other values in {name}", f"putting back the source's {what}", value


def weight_edits(node: Node, clues: Clues, mended: Mapping[str, Array]) -> Iterator[Edit]:
    """`mended` holds, for stored weights already known to differ, the source's values in their layout."""
    for slot, name in enumerate(node.inputs):
        now = clues.constants.get(name)
        if now is not None and now.size != 1 and is_float(dtype_name(now)):
            # Rearrangements come first, as they say more than that other values would do.
            for fault, remedy, value in itertools.chain(_rearranged(name, now), _put_back(name, now, clues, mended)):
                yield Edit(node.name, fault, remedy, _constant(slot, value), name)


def _other_ops(node: Node, clues: Clues) -> Iterator[Edit]:
    for op in next((family for family in _FAMILIES if node.op in family), ()):
        alphas = [value for value in clues.source_attrs if isinstance(value, float)] if op == "LeakyRelu" else []
        for attrs in [{"alpha": alpha} for alpha in alphas] or [{}] if op != node.op else ():
            change = _become(op, list, **attrs)
            yield Edit(node.name, f"stands where the source has {op}", f"making it {op}", change, becomes=op)
    if node.op == "Clip":
        change = _become("Relu", lambda names: names[:1])
        yield Edit(node.name, "clips where the source only has Relu", "making it Relu", change, becomes="Relu")


def _other_operands(node: Node, clues: Clues) -> Iterator[Edit]:
    for slot, name in enumerate(node.inputs if "#" not in node.name else ()):
        for other in clues.neighbours if name in clues.values else ():
            if other != name and clues.values[other].shape == clues.values[name].shape:
                rewire = _become(node.op, partial(_replaced, slot, other))
                yield Edit(node.name, f"reads {name} by mistake", f"feeding it {other}", rewire)


def _wiring_edits(node: Node, clues: Clues) -> Iterator[Edit]:
    slots = range(1 if node.op == "Where" else 0, len(node.inputs)) if len(node.inputs) <= 4 and not node.bodies else ()
    for first, second in itertools.combinations(slots, 2):
        swap = _become(node.op, partial(_swapped, first, second))
        yield Edit(node.name, "has its operands in the wrong order", "swapping them", swap)
    yield from _other_ops(node, clues)
    if node.op in ACTIVATIONS and "Relu6" in clues.source_ops:
        yield Edit(node.name, "stands where the source has Relu6", "capping it at 6", _cap_at_six)
    if node.op == "Div" and is_integer(dtype_name(clues.values.get(node.outputs[0], np.zeros(0)))):
        remedy = "rounding down, as TensorFlow does,"
        yield Edit(node.name, "rounds integer division towards zero", remedy, _floor_division)
    if len(node.outputs) == 1 and not node.bodies:
        for slot in range(min(len(node.inputs), 2)):
            keep = _become("Identity", lambda names, slot=slot: [names[slot]])  # type: ignore[misc]
            yield Edit(node.name, "is not in the source", "removing it", keep)
    yield from _other_operands(node, clues)


def hypotheses(nodes: Sequence[Node], last: Node | None, clues: Clues, mended: Mapping[str, Array]) -> Iterator[Edit]:
    """The cheapest and likeliest kinds first, each over all the suspect nodes."""
    for node in nodes:
        yield from itertools.islice(weight_edits(node, clues, mended), int(any(name in mended for name in node.inputs)))
    # Another op could be made to mimic the source's, so the source's own op is tried before any attribute.
    for node in nodes:
        yield from (edit for edit in _other_ops(node, clues) if edit.becomes in clues.source_ops)
    for kind in (_attribute_edits, _constant_edits, _wiring_edits):
        for node in nodes:
            yield from kind(node, clues)
    for node in nodes:
        yield from weight_edits(node, clues, {})
    for op in ACTIVATIONS:
        if last and op in clues.source_ops:
            yield Edit(last.name, f"lost the {op} after it", f"applying {op} to its result", _append(op))
