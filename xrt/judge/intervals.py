"""Propagate value ranges through a TensorFlow or ONNX graph.

A range that is too wide only loses a check, and one too narrow accuses a healthy runtime, so an
unknown op gives no bound. Ranges say nothing of NaN, and hold up to rounding.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from math import inf
from typing import NamedTuple

import numpy as np

from xrt.core.tensors import Array, is_float, is_integer
from xrt.graphs.graph import REARRANGEMENTS, Graph, Node, names
from xrt.graphs.precision import cast_type


class Interval(NamedTuple):
    low: float
    high: float

    def within(self, other: "Interval", slack: float = 0.0) -> bool:
        return self.low >= other.low - slack and self.high <= other.high + slack

    def __str__(self) -> str:
        return f"[{self.low:.6g}, {self.high:.6g}]"


# From a node and its operands' ranges to the range of its first result.
Rule = Callable[[Node, Sequence[Interval]], Interval]
UNBOUNDED, UNIT, NON_NEGATIVE, ZERO = Interval(-inf, inf), Interval(0, 1), Interval(0, inf), Interval(0, 0)
_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def _hull(*values: Sequence[float]) -> Interval:
    return Interval(min(map(min, values)), max(map(max, values)))


def _product(a: Interval, b: Interval) -> Interval:
    return _hull([0.0 if x == 0 or y == 0 else x * y for x in a for y in b])


def _reciprocal(a: Interval) -> Interval:
    return Interval(1 / a.high, 1 / a.low) if a.low > 0 or a.high < 0 else UNBOUNDED


def _magnitude(a: Interval) -> Interval:
    return Interval(max(a.low, -a.high, 0.0), max(-a.low, a.high))


def _square(a: Interval) -> Interval:
    return _product(_magnitude(a), _magnitude(a))


def _each(function: Callable[[Sequence[float]], float], *operands: Interval) -> Interval:
    """For a function that rises with every operand."""
    return Interval(*map(function, zip(*operands)))


def _rising(function: Callable[[float], float]) -> Rule:
    return lambda _, x: Interval(*(float(function(bound)) for bound in x[0]))


def _leaky(node: Node, x: Sequence[Interval]) -> Interval:
    curve, default = (math.expm1, 1.0) if node.op == "Elu" else (float, 0.01)
    alpha = node.attrs.get("alpha", default)
    return Interval(*(bound if bound > 0 else alpha * curve(bound) for bound in x[0])) if alpha > 0 else UNBOUNDED


def _selu(node: Node, x: Sequence[Interval]) -> Interval:
    if node.attrs.keys() & {"alpha", "gamma"}:
        return UNBOUNDED
    return Interval(*(_SELU_SCALE * (bound if bound > 0 else _SELU_ALPHA * math.expm1(bound)) for bound in x[0]))


def _cast(node: Node, x: Sequence[Interval]) -> Interval:
    dtype, a = cast_type(node), x[0]
    if dtype in ("float32", "float64"):
        return a
    if is_float(dtype):
        return Interval(*(b if abs(b) <= 256 and b == int(b) else side * inf for b, side in zip(a, (-1, 1))))
    if dtype in ("int32", "int64") and a.within(Interval(-(2**31), 2**31 - 1)):
        return Interval(math.floor(a.low), math.ceil(a.high))
    return UNIT if dtype == "bool" else UNBOUNDED


def _setting(node: Node, x: Sequence[Interval], index: int, key: str, default: float) -> Interval:
    """What is an operand in later opsets, and an attribute in earlier ones."""
    return x[index] if any(node.inputs[index : index + 1]) else Interval(*[node.attrs.get(key, default)] * 2)


def _clip(node: Node, x: Sequence[Interval]) -> Interval:
    return _each(min, _each(max, x[0], _setting(node, x, 1, "min", -inf)), _setting(node, x, 2, "max", inf))


def _resize(node: Node, x: Sequence[Interval]) -> Interval:
    crops = node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    return UNBOUNDED if node.attrs.get("mode") == "cubic" else _hull(x[0], ZERO if crops else x[0])


def _table(rules: Mapping[str, Rule]) -> dict[str, Rule]:
    return {op: rule for ops, rule in rules.items() for op in ops.split()}


_CHOICES = _table({
    " ".join(REARRANGEMENTS - {"IdentityN", "Dropout"}): lambda _, x: x[0],
    "Mean ReduceMean GlobalAveragePool AvgPool AvgPool3D ResizeBilinear ResizeNearestNeighbor": lambda _, x: x[0],
    "GlobalMaxPool MaxPool MaxPool3D MaxPoolV2 ReduceMax ReduceMin TopK TopKV2": lambda _, x: x[0],
    "Softmax Hardmax HardSigmoid IsNan IsNaN IsInf IsFinite Any All LogicalAnd LogicalOr LogicalNot": lambda *_: UNIT,
    "Equal NotEqual Less LessEqual Greater GreaterEqual LessOrEqual GreaterOrEqual And Or Not Xor": lambda *_: UNIT,
    "ArgMax ArgMin Shape Size ComplexAbs ReduceL1 ReduceL2 ReduceSumSquare": lambda *_: NON_NEGATIVE,
    "SquaredDifference EuclideanNorm Rsqrt": lambda *_: NON_NEGATIVE,
    "Sin Cos Sign LpNormalization": lambda *_: Interval(-1, 1),
    "LogSoftmax": lambda *_: Interval(-inf, 0),
    "Erfc": lambda *_: Interval(0, 2),
    "Relu": _rising(lambda x: max(x, 0)),
    "Relu6": _rising(lambda x: min(max(x, 0), 6)),
    "Sigmoid": _rising(lambda x: 0.5 + 0.5 * math.tanh(x / 2)),
    "Tanh": _rising(math.tanh),
    "Erf": _rising(math.erf),
    "Atan": _rising(math.atan),
    "Exp": _rising(lambda x: math.exp(x) if x < 700 else inf),
    "Softplus": _rising(lambda x: np.logaddexp(0, x)),
    "Softsign": _rising(lambda x: x / (1 + abs(x)) if math.isfinite(x) else math.copysign(1, x)),
    "Sqrt": _rising(lambda x: math.sqrt(max(x, 0))),
    "Log": _rising(lambda x: math.log(x) if x > 0 else -inf),
    "Floor Ceil Round Rint": lambda _, x: Interval(float(np.floor(x[0].low)), float(np.ceil(x[0].high))),
    "Pad AveragePool": lambda node, x: _hull(x[0], _setting(node, x, 2, "value", 0)),
    "Concat Pack": lambda _, x: _hull(*x),
    "ConcatV2": lambda _, x: _hull(*x[:-1]),
    "Select SelectV2 Where": lambda _, x: _hull(*x[1:] or [UNBOUNDED]),
    "Maximum Max": lambda _, x: _each(max, *x),
    "Minimum Min": lambda _, x: _each(min, *x),
    "Clip ClipByValue": _clip,
    "Resize": _resize,
    "Selu": _selu,
    "Cast": _cast,
})  # fmt: skip
# On integers these can wrap round or truncate.
_ARITHMETIC = _table({
    "Add AddV2 AddN BiasAdd Sum": lambda _, x: _each(sum, *x),
    "Sub": lambda _, x: Interval(x[0].low - x[1].high, x[0].high - x[1].low),
    "Neg": lambda _, x: Interval(-x[0].high, -x[0].low),
    "Abs": lambda _, x: _magnitude(x[0]),
    "Square": lambda _, x: _square(x[0]),
    "Pow": lambda _, x: _square(x[0]) if x[1] == (2, 2) else UNBOUNDED,
    "Mul": lambda node, x: _square(x[0]) if node.inputs[0] == node.inputs[1] else _product(*x),
    "RealDiv Div": lambda _, x: _product(x[0], _reciprocal(x[1])),
    "Reciprocal": lambda _, x: _reciprocal(x[0]),
    "ReduceSum Cumsum CumSum": lambda _, x: _product(x[0], NON_NEGATIVE),
    "Elu LeakyRelu": _leaky,
})  # fmt: skip
_TENSORFLOW_NAMES = {"Max": "ReduceMax", "Min": "ReduceMin", "Sum": "ReduceSum"}


def _of_array(array: Array | None) -> Interval:
    if array is None or not array.size or array.dtype.kind in "Oc" or math.isnan(array.min()):
        return UNBOUNDED
    return Interval(float(array.min()), float(array.max()))


def _of_dtype(dtype: str) -> Interval:
    if dtype in ("uint8", "int8", "uint16"):
        return Interval(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return UNIT if dtype == "bool" else UNBOUNDED


def _gives_integers(node: Node, integers: set[str]) -> bool:
    if node.dtypes or node.op == "Cast":
        return not is_float(node.dtypes[0] if node.dtypes else cast_type(node))
    data = node.inputs[1:2] if node.op == "Where" else node.inputs[:1]
    return node.op in names("ArgMax ArgMin Shape Size") or not integers.isdisjoint(data)


def _result(node: Node, operands: list[Interval], whole: bool) -> Interval:
    op = _TENSORFLOW_NAMES.get(node.op, node.op) if node.dtypes else node.op
    if op == "Split" and node.dtypes:  # TensorFlow puts the axis first
        operands.reverse()
    rule = _CHOICES.get(op) or (None if whole else _ARITHMETIC.get(op))
    result = rule(node, operands) if rule and operands else UNBOUNDED
    return result if result.low <= result.high else UNBOUNDED


def propagate(
    graph: Graph, inputs: Mapping[str, str], domains: Mapping[str, Interval] | None = None
) -> dict[str, Interval]:
    """The range of every tensor. `inputs` gives each input's dtype, and `domains` any range known for it."""
    ranges = {name: (domains or {}).get(name) or _of_dtype(dtype) for name, dtype in inputs.items()}
    ranges |= {name: _of_array(constant.value) for name, constant in graph.constants.items()}
    integers = {name for name, dtype in inputs.items() if not is_float(dtype)}
    integers |= {name for name, constant in graph.constants.items() if is_integer(constant.dtype)}
    for node in graph.nodes:
        if whole := _gives_integers(node, integers):
            integers.update(node.outputs)
        result = _result(node, [ranges.get(name, UNBOUNDED) for name in node.inputs], whole)
        for index, name in enumerate(node.outputs):
            ranges[name] = result if index == 0 or node.op in REARRANGEMENTS else UNBOUNDED
    return ranges
