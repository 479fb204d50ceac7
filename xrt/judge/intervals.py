"""Propagate value ranges through a TensorFlow or ONNX graph.

A range that is too wide only loses a check, and one too narrow accuses a healthy runtime, so an
unknown op gives no bound. Ranges say nothing of NaN, and hold up to rounding.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from xrt.core.tensors import Array, is_float, is_integer
from xrt.graphs.graph import REARRANGEMENTS, Graph, Node, names

inf = math.inf


class Interval(NamedTuple):
    low: float
    high: float

    def within(self, other: Interval, slack: float = 0.0) -> bool:
        return self.low >= other.low - slack and self.high <= other.high + slack

    def __str__(self) -> str:
        return f"[{self.low:.6g}, {self.high:.6g}]"


UNBOUNDED = Interval(-inf, inf)
UNIT = Interval(0, 1)
NON_NEGATIVE = Interval(0, inf)
_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def _sigmoid(x: float) -> float:
    return 0.5 + 0.5 * math.tanh(x / 2)


def _exp(x: float) -> float:
    return math.exp(x) if x < 700 else inf


def _whole(function: Callable[[float], float]) -> Callable[[float], float]:
    return lambda x: float(function(x)) if math.isfinite(x) else x


FIXED = {
    **dict.fromkeys(names("Softmax Hardmax HardSigmoid"), UNIT),
    **dict.fromkeys(names("Equal NotEqual Less LessEqual Greater GreaterEqual LessOrEqual GreaterOrEqual"), UNIT),
    **dict.fromkeys(names("LogicalAnd LogicalOr LogicalNot And Or Not Xor IsNan IsNaN IsInf IsFinite Any All"), UNIT),
    **dict.fromkeys(names("Sin Cos Sign LpNormalization"), Interval(-1, 1)),
    **dict.fromkeys(names("ArgMax ArgMin Shape Size ComplexAbs ReduceL1 ReduceL2 ReduceSumSquare"), NON_NEGATIVE),
    **dict.fromkeys(names("SquaredDifference EuclideanNorm Rsqrt"), NON_NEGATIVE),
    "LogSoftmax": Interval(-inf, 0),
    "Erfc": Interval(0, 2),
}
RISING: dict[str, Callable[[float], float]] = {
    "Relu": lambda x: max(x, 0.0),
    "Relu6": lambda x: min(max(x, 0.0), 6.0),
    "Sigmoid": _sigmoid,
    "Tanh": math.tanh,
    "Erf": math.erf,
    "Atan": math.atan,
    "Exp": _exp,
    "Softplus": lambda x: x if x > 40 else math.log1p(math.exp(x)),
    "Softsign": lambda x: x / (1 + abs(x)) if math.isfinite(x) else math.copysign(1, x),
    "Sqrt": lambda x: math.sqrt(max(x, 0.0)),
    "Log": lambda x: math.log(x) if x > 0 else -inf,
    "Selu": lambda x: _SELU_SCALE * (x if x > 0 else _SELU_ALPHA * math.expm1(x)),
}
# Rounding could carry the operand over a step, so these widen by one.
STEPS = names("Floor Ceil Round Rint")
# Each result lies between the smallest and the largest element of the first operand.
AVERAGES = names("""
    Mean ReduceMean GlobalAveragePool GlobalMaxPool MaxPool MaxPool3D MaxPoolV2 AvgPool AvgPool3D ReduceMax ReduceMin
    ResizeBilinear ResizeNearestNeighbor
""")


def hull(intervals: Sequence[Interval]) -> Interval:
    return Interval(min(i.low for i in intervals), max(i.high for i in intervals))


def _product(a: Interval, b: Interval) -> Interval:
    corners = [0.0 if x == 0 or y == 0 else x * y for x in a for y in b]
    return Interval(min(corners), max(corners))


def _reciprocal(a: Interval) -> Interval:
    return Interval(1 / a.high, 1 / a.low) if a.low > 0 or a.high < 0 else UNBOUNDED


def _magnitude(a: Interval) -> Interval:
    return Interval(max(a.low, -a.high, 0.0), max(-a.low, a.high))


def _extreme(pick: Callable[..., float], operands: Sequence[Interval]) -> Interval:
    return Interval(pick(i.low for i in operands), pick(i.high for i in operands))


def _of_array(array: Array) -> Interval:
    if not array.size or array.dtype.kind in "Oc":
        return UNBOUNDED
    low, high = float(array.min()), float(array.max())
    return UNBOUNDED if math.isnan(low) else Interval(low, high)


def _of_dtype(dtype: str) -> Interval:
    if dtype == "bool":
        return UNIT
    return Interval(np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype in ("uint8", "int8", "uint16") else UNBOUNDED


def _cast(node: Node, a: Interval) -> Interval:
    code = node.attrs.get("to")
    # The ONNX codes of float32, float16, float64, bfloat16; bool; int32, int64.
    by_code = {1: "float32", 10: "float16", 11: "float64", 16: "bfloat16", 9: "bool", 6: "int32", 7: "int64"}
    dtype = node.attrs.get("DstT") or by_code.get(code if isinstance(code, int) else 0, "")
    if dtype in ("float32", "float64"):
        return a
    if is_float(dtype):
        return Interval(
            *(x if abs(x) <= 256 and float(x).is_integer() else math.copysign(inf, s) for x, s in zip(a, (-1, 1)))
        )
    if dtype in ("int32", "int64") and a.within(Interval(-(2**31), 2**31 - 1)):
        return Interval(math.floor(a.low), math.ceil(a.high))
    return UNIT if dtype == "bool" else UNBOUNDED


def _clip(node: Node, operands: Sequence[Interval]) -> Interval:
    bounds = []
    for index, (key, default) in enumerate((("min", -inf), ("max", inf)), 1):
        given = index < len(node.inputs) and node.inputs[index]
        bounds.append(operands[index] if given else Interval(*[node.attrs.get(key, default)] * 2))
    return _extreme(min, [_extreme(max, [operands[0], bounds[0]]), bounds[1]])


def _rule(graph: Graph, node: Node, operands: Sequence[Interval], integers: bool) -> Interval:
    op, a = node.op, operands[0] if operands else UNBOUNDED
    is_tensorflow = bool(node.dtypes)
    if op in FIXED:
        return FIXED[op]
    if op in RISING and not (op == "Selu" and node.attrs.keys() & {"alpha", "gamma"}):
        return Interval(RISING[op](a.low), RISING[op](a.high))
    if op in REARRANGEMENTS - {"IdentityN", "Dropout"} or op in AVERAGES or (is_tensorflow and op in ("Max", "Min")):
        return a
    if op in ("TopK", "TopKV2") or (op == "Resize" and node.attrs.get("mode", "nearest") != "cubic"):
        return (
            hull([a, Interval(0, 0)]) if node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize" else a
        )
    if op in ("Pad", "AveragePool"):
        fill = operands[2] if op == "Pad" and len(node.inputs) > 2 and node.inputs[2] else Interval(0, 0)
        return hull([a, fill, Interval(*[node.attrs.get("value", 0.0)] * 2)])
    if op in ("Concat", "Pack", "ConcatV2", "Select", "SelectV2") or (op == "Where" and len(operands) == 3):
        return hull(operands[:-1] if op == "ConcatV2" else operands if op in ("Concat", "Pack") else operands[1:])
    if op in ("Maximum", "Max", "Minimum", "Min"):
        return _extreme(max if op.startswith("Max") else min, operands)
    if op in ("Clip", "ClipByValue"):
        return _clip(node, operands)
    if op == "Cast":
        return _cast(node, a)
    if op in STEPS:
        return Interval(_whole(math.floor)(a.low), _whole(math.ceil)(a.high))
    if integers:  # arithmetic on them can wrap round or truncate
        return UNBOUNDED
    return _arithmetic(graph, node, operands)


def _arithmetic(graph: Graph, node: Node, operands: Sequence[Interval]) -> Interval:
    op, a, b = node.op, operands[0] if operands else UNBOUNDED, operands[-1] if operands else UNBOUNDED
    if op in ("Add", "AddV2", "AddN", "BiasAdd") or (op == "Sum" and not node.dtypes):
        return Interval(sum(i.low for i in operands), sum(i.high for i in operands))
    if op == "Sub":
        return Interval(a.low - b.high, a.high - b.low)
    if op == "Neg":
        return Interval(-a.high, -a.low)
    if op == "Abs":
        return _magnitude(a)
    squared = op == "Square" or (op == "Mul" and node.inputs[0] == node.inputs[1])
    if squared or (op == "Pow" and graph.scalar(node.inputs[1]) == 2):
        return _product(_magnitude(a), _magnitude(a))
    if op == "Mul":
        return _product(a, b)
    if op in ("RealDiv", "Div"):
        return _product(a, _reciprocal(b))
    if op == "Reciprocal":
        return _reciprocal(a)
    if op in ("Sum", "ReduceSum", "Cumsum", "CumSum"):
        return Interval(0 if a.low >= 0 else -inf, 0 if a.high <= 0 else inf)
    if op in ("Elu", "LeakyRelu") and (alpha := node.attrs.get("alpha", 1.0 if op == "Elu" else 0.01)) > 0:
        return Interval(*(x if x > 0 else alpha * (math.expm1(x) if op == "Elu" else x) for x in a))
    return UNBOUNDED


def propagate(
    graph: Graph, inputs: Mapping[str, str], domains: Mapping[str, Interval] | None = None
) -> dict[str, Interval]:
    """The range of every tensor. `inputs` gives each input's dtype, and `domains` any range known for it."""
    ranges = {name: (domains or {}).get(name) or _of_dtype(dtype) for name, dtype in inputs.items()}
    integers = {name for name, dtype in inputs.items() if not is_float(dtype)}
    for name, constant in graph.constants.items():
        ranges[name] = UNBOUNDED if constant.value is None else _of_array(constant.value)
        if is_integer(constant.dtype):
            integers.add(name)
    for node in graph.nodes:
        if _gives_integers(node, integers):
            integers.update(node.outputs)
        operands = [ranges.get(name, UNBOUNDED) for name in node.inputs]
        if node.op == "Split" and node.dtypes:  # TensorFlow puts the axis first
            operands.reverse()
        result = _rule(graph, node, operands, integers=bool(node.outputs) and node.outputs[0] in integers)
        if math.isnan(result.low) or math.isnan(result.high):
            result = UNBOUNDED
        for index, name in enumerate(node.outputs):
            ranges[name] = result if index == 0 or node.op in REARRANGEMENTS else UNBOUNDED
    return ranges


def _gives_integers(node: Node, integers: set[str]) -> bool:
    if node.dtypes:
        return not is_float(node.dtypes[0])
    if node.op == "Cast":
        return node.attrs.get("to") not in (1, 10, 11, 16)
    data = node.inputs[1:2] if node.op == "Where" else node.inputs[:1]
    return node.op in ("ArgMax", "ArgMin", "Shape", "Size") or any(name in integers for name in data)
