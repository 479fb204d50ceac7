"""The range of one op's result, from those of its operands, in exact arithmetic.

A range that is too wide only loses a check, and one too narrow accuses a healthy runtime or proves what is false.
So an op, attribute or opset has a rule only if tests/checks/test_intervals.py holds it to the real kernel.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from math import inf
from typing import NamedTuple

import numpy as np
import onnx

from xrt.core.tensors import is_float, is_integer
from xrt.graphs.graph import REARRANGEMENTS, Node, names
from xrt.graphs.precision import cast_type


class Interval(NamedTuple):
    low: float
    high: float

    def within(self, other: "Interval") -> bool:
        return self.low >= other.low and self.high <= other.high

    def __str__(self) -> str:
        return f"[{self.low:.6g}, {self.high:.6g}]"


Rule = Callable[[Node, Sequence[Interval]], Interval]
UNBOUNDED, UNIT, NON_NEGATIVE, ZERO = Interval(-inf, inf), Interval(0, 1), Interval(0, inf), Interval(0, 0)
OPSETS = range(7, 29)
ATTRIBUTES = names("""
    allowzero alpha antialias auto_pad axes axis batch_axis batch_dims beta blocksize ceil_mode
    coordinate_transformation_mode count_include_pad cubic_coeff_a detect_negative detect_positive dilations end ends
    exclude_outside exclusive extrapolation_value gamma k keep_aspect_ratio_policy keepdims kernel_shape largest max min
    mode nearest_mode noop_with_empty_axes num_outputs p pads perm reverse round_mode saturate select_last_index sorted
    split start starts storage_order strides time_axis to value
""")
TENSORFLOW_ATTRIBUTES = names("""
    align_corners alpha axis bad_indices_policy batch_dim batch_dims begin_mask block_size data_format ellipsis_mask
    end_mask exclusive explicit_paddings half_pixel_centers incompatible_shape_error keep_dims ksize message mode
    new_axis_mask num num_split padding reverse seq_dim shape shrink_axis_mask sorted squeeze_dims strides
    validate_indices DstT Index N SrcT T Taxis Tblock_shape Tcrops Tdim Tidx Tindices Tk Tlen Tmultiples Tout Tpaddings
    Tparams Tperm Truncate Tshape Tshift index_type out_type output_type
""")
# The two frameworks give these names to different ops.
_TENSORFLOW_NAMES = {
    "Max": "ReduceMax",
    "Min": "ReduceMin",
    "Sum": "ReduceSum",
    "Mean": "ReduceMean",
    "Where": "",
    "TopK": "",
}
_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def hull(*values: Sequence[float]) -> Interval:
    return Interval(min(map(min, values)), max(map(max, values)))


def _product(a: Interval, b: Interval) -> Interval:
    return hull([0.0 if x == 0 or y == 0 else x * y for x in a for y in b])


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


def _rectifier(node: Node, x: Sequence[Interval]) -> Interval:
    defaults = {"Elu": 1.0, "Selu": _SELU_ALPHA, "LeakyRelu": 0.2 if node.dtypes else 0.01}
    alpha, curve = node.attrs.get("alpha", defaults[node.op]), float if node.op == "LeakyRelu" else math.expm1
    scale = node.attrs.get("gamma", _SELU_SCALE if node.op == "Selu" else 1)
    rises = alpha > 0 and scale > 0
    return Interval(*(scale * (bound if bound > 0 else alpha * curve(bound)) for bound in x[0])) if rises else UNBOUNDED


def _softplus(_: Node, x: Sequence[Interval]) -> Interval:
    """Some kernels take the exponential first, which overflows float16 above 11."""
    low, high = np.logaddexp(0, x[0]).tolist()
    return Interval(low, high if high < 11 else inf)


def _cast(node: Node, x: Sequence[Interval]) -> Interval:
    dtype = cast_type(node)
    if is_float(dtype):
        return UNBOUNDED if "8" in dtype or "4" in dtype.removesuffix("64") else x[0]
    if is_integer(dtype) and dtype.endswith(("8", "16", "32", "64")):
        limits = np.iinfo(dtype)
        if limits.min - 1 < x[0].low and x[0].high < limits.max + 1:
            return Interval(*map(math.trunc, x[0]))
    return UNIT if dtype == "bool" else UNBOUNDED


def _setting(node: Node, x: Sequence[Interval], index: int, key: str, default: float) -> Interval:
    """What is an operand in later opsets, and an attribute in earlier ones."""
    return x[index] if any(node.inputs[index : index + 1]) else Interval(*[node.attrs.get(key, default)] * 2)


def _clip(node: Node, x: Sequence[Interval]) -> Interval:
    low, high = _setting(node, x, 1, "min", -inf), _setting(node, x, 2, "max", inf)
    # Where the limits cross, kernels differ in which one wins.
    return hull(_each(min, _each(max, x[0], low), high), _each(max, _each(min, x[0], high), low))


def _resize(node: Node, x: Sequence[Interval]) -> Interval:
    outside = [node.attrs.get("extrapolation_value", 0.0)]
    crops = node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    return UNBOUNDED if node.attrs.get("mode") == "cubic" else hull(x[0], outside if crops else x[0])


def _max_pool(node: Node, x: Sequence[Interval]) -> Interval:
    """A window can miss every element: between dilated taps, past the end, or in explicit padding."""
    gaps = node.attrs.get("ceil_mode") or max(node.attrs.get("dilations") or [1]) > 1
    return Interval(-inf, x[0].high) if gaps or any(node.attrs.get("explicit_paddings", ())) else x[0]


def _total(node: Node, x: Sequence[Interval]) -> Interval:
    """Asked to reduce no axis, some kernels hand back the operand itself."""
    return hull(NON_NEGATIVE, x[0]) if node.attrs.get("noop_with_empty_axes") else NON_NEGATIVE


def _table(rules: Mapping[str, Rule]) -> dict[str, Rule]:
    return {op: rule for ops, rule in rules.items() for op in ops.split()}


PREDICATES = names("""
    IsNan IsNaN IsInf IsFinite Any All LogicalAnd LogicalOr LogicalNot And Or Not Xor
    Equal NotEqual Less LessEqual Greater GreaterEqual LessOrEqual GreaterOrEqual
""")
COUNTS = names("ArgMax ArgMin Shape Size")
# These hold for operands of any type.
CHOICES = _table({
    " ".join(REARRANGEMENTS - {"IdentityN", "Dropout", "Gather", "GatherNd", "Split"}): lambda _, x: x[0],
    "Gather GlobalMaxPool ReduceMax ReduceMin TopK TopKV2 ResizeNearestNeighbor": lambda _, x: x[0],
    "GatherNd": lambda node, x: hull(x[0], ZERO) if node.attrs.get("bad_indices_policy") else x[0],
    "Split": lambda node, x: x[1] if node.dtypes else x[0],  # TensorFlow puts the axis first
    "MaxPool MaxPool3D MaxPoolV2": _max_pool,
    " ".join(PREDICATES): lambda *_: UNIT,
    " ".join(COUNTS): lambda *_: NON_NEGATIVE,
    "Sign": lambda *_: Interval(-1, 1),
    "Relu": _rising(lambda x: max(x, 0)),
    "Relu6": _rising(lambda x: min(max(x, 0), 6)),
    "Floor": _rising(np.floor),
    "Ceil": _rising(np.ceil),
    "Round Rint": _rising(np.rint),
    "Pad": lambda node, x: hull(x[0], _setting(node, x, 2, "value", 0)),
    "Concat Pack": lambda _, x: hull(*x),
    "ConcatV2": lambda _, x: hull(*x[:-1]),
    "Select SelectV2 Where": lambda _, x: hull(*x[1:]),
    "Maximum Max": lambda _, x: _each(max, *x),
    "Minimum Min": lambda _, x: _each(min, *x),
    "Clip ClipByValue": _clip,
    "Cast": _cast,
})  # fmt: skip
# Kernels approximate these to an absolute accuracy, so they can leave even the function's own range.
CURVES = _table({
    "Sigmoid": _rising(lambda x: 0.5 + 0.5 * math.tanh(x / 2)),
    "Tanh": _rising(math.tanh),
    "Erf": _rising(math.erf),
    "Erfc": lambda *_: Interval(0, 2),
    "Atan": _rising(math.atan),
    "Sin Cos": lambda *_: Interval(-1, 1),
    "Softplus": _softplus,
    "Log": _rising(lambda x: math.log(x) if x > 0 else -inf),
    "LogSoftmax": lambda *_: Interval(-inf, 0),
    "Elu Selu": _rectifier,
})  # fmt: skip
# These hold for real floats alone: integers wrap round, and complex numbers have no order.
ARITHMETIC = CURVES | _table({
    "Add AddV2 AddN BiasAdd Sum": lambda _, x: _each(sum, *x),
    "Mean": lambda _, x: _each(lambda bounds: sum(bounds) / len(bounds), *x),
    "Sub": lambda _, x: Interval(x[0].low - x[1].high, x[0].high - x[1].low),
    "Neg": lambda _, x: Interval(-x[0].high, -x[0].low),
    "Abs": lambda _, x: _magnitude(x[0]),
    "Square": lambda _, x: _square(x[0]),
    "Pow": lambda _, x: _square(x[0]) if x[1] == (2, 2) else UNBOUNDED,
    "Mul": lambda node, x: _square(x[0]) if node.inputs[0] == node.inputs[1] else _product(*x),
    "RealDiv Div": lambda _, x: _product(x[0], _reciprocal(x[1])),
    "Reciprocal": lambda _, x: _reciprocal(x[0]),
    "Sqrt": _rising(lambda x: math.sqrt(max(x, 0))),
    "Rsqrt": lambda _, x: NON_NEGATIVE if x[0].low > 0 else UNBOUNDED,  # that of -0 is -inf
    "Exp": _rising(lambda x: math.exp(x) if x < 700 else inf),
    "Softsign": _rising(lambda x: x / (1 + abs(x)) if math.isfinite(x) else math.copysign(1, x)),
    "LeakyRelu": _rectifier,
    "Softmax Hardmax HardSigmoid": lambda *_: UNIT,
    "LpNormalization": lambda *_: Interval(-1, 1),
    "ReduceSum Cumsum CumSum": lambda _, x: _product(x[0], NON_NEGATIVE),
    "ReduceL1 ReduceL2 ReduceSumSquare EuclideanNorm SquaredDifference ComplexAbs": _total,
    "ReduceMean GlobalAveragePool AvgPool AvgPool3D ResizeBilinear": lambda _, x: x[0],
    "AveragePool": lambda _, x: hull(x[0], ZERO),
    "Resize": _resize,
})  # fmt: skip
# What each reduction gives when it has nothing to reduce. A mean may also be NaN.
OF_NOTHING = {"ReduceMax": -inf, "GlobalMaxPool": -inf, "ReduceMin": inf, "ReduceMean": 0.0, "GlobalAveragePool": 0.0}


def covered_op(node: Node) -> str:
    """The node's name in the tables, or nothing if its domain, opset, operands or attributes are not covered."""
    if node.dtypes:
        known = all(key in TENSORFLOW_ATTRIBUTES or key.startswith("_") for key in node.attrs)
        return _TENSORFLOW_NAMES.get(node.op, node.op) if known else ""
    covered = node.opset in OPSETS and ATTRIBUTES.issuperset(node.attrs)
    return node.op if covered and (node.bodies or len(node.inputs) in _operand_counts(node.op, node.opset)) else ""


@functools.cache
def _operand_counts(op: str, opset: int) -> range:
    """A file that the checker rejects is still run, so a node may have any number."""
    if not onnx.defs.has(op, opset):
        return range(0)
    schema = onnx.defs.get_schema(op, opset)
    return range(schema.min_input, schema.max_input + 1)
