"""Propagate value ranges through a TensorFlow or ONNX graph.

Ranges hold for inputs that have elements, as long as no tensor holds NaN.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from math import inf

import numpy as np

from xrt.core.tensors import Array, float_format, is_float
from xrt.graphs.graph import REARRANGEMENTS, RESHAPES, Graph, Node, names
from xrt.graphs.precision import cast_type, narrowest_float
from xrt.judge import interval_rules as rules
from xrt.judge.interval_rules import UNBOUNDED, UNIT, Interval

__all__ = ["UNBOUNDED", "Bounds", "Interval", "analyse", "propagate"]

# How far one kernel may be off, in steps. onnxruntime's sigmoid and tanh overshoot their range by up to two float32
# steps, and a mean adds a few. Half-precision kernels compute in float32 and round once.
_ERROR_STEPS = {"float32": 16, "float16": 2, "bfloat16": 2}
# Rounding that adds up to less than this share of a range is left out of its statement.
_NEGLIGIBLE = 2.0**-10
# A float32 sum of many values above this could overflow on the way to their mean.
_LARGEST = {"float32": 2.0**96, "float16": 65504.0, "bfloat16": 2.0**96}
_LAYERS = names("MatMul Gemm Einsum BatchMatMulV2 BatchNormalization LayerNormalization InstanceNormalization PRelu")
_ONLY_FLOATS = (rules.CURVES.keys() - {"Erf"}) | names("Conv ConvTranspose LSTM GRU RNN Exp Sqrt Softmax HardSigmoid")
_ONE_TYPE = names("Add Sub Mul Div Sum Mean Max Min Concat Clip Where MatMul Gemm")
_WINDOWS = names("AveragePool AvgPool AvgPool3D Resize ResizeBilinear")
# These give elements whenever all their operands have some. A slice, a selection or a window may not.
_KEEP_ELEMENTS = (rules.ARITHMETIC.keys() - _WINDOWS) | RESHAPES | _LAYERS | _ONE_TYPE | rules.PREDICATES
_KEEP_ELEMENTS |= names("Relu Relu6 Cast Transpose Maximum Minimum ClipByValue ConcatV2 Pack ReduceMax ReduceMin")


@dataclass(frozen=True)
class Bounds:
    """`rounded` holds every value that kernels give. `stated` leaves out rounding, wherever that is slight."""

    stated: Interval
    rounded: Interval
    # At each end, the size of a value whose own rounding is as large as the gap between the two.
    scales: tuple[float, ...] = (0.0, 0.0)


def _of_array(array: Array | None) -> Interval:
    if array is None or not array.size or array.dtype.kind in "Oc" or math.isnan(array.min()):
        return UNBOUNDED
    return Interval(float(array.min()), float(array.max()))


def _of_dtype(dtype: str) -> Interval:
    if dtype in ("uint8", "int8", "uint16"):
        return Interval(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return UNIT if dtype == "bool" else UNBOUNDED


def _gives_floats(node: Node, floats: set[str]) -> bool:
    """Whether its first result is surely a real float. An ONNX graph does not say."""
    if node.dtypes or node.op == "Cast":
        return is_float(node.dtypes[0] if node.dtypes else cast_type(node))
    if not node.opset or node.op in rules.PREDICATES | rules.COUNTS:
        return False
    keeps_type = node.op in rules.CHOICES or node.op in rules.ARITHMETIC or node.op in _LAYERS
    data = node.inputs if node.op in _ONE_TYPE else node.inputs[:1]
    return node.op in _ONLY_FLOATS or (keeps_type and not floats.isdisjoint(data))


def _results(node: Node) -> tuple[str, ...]:
    """The outputs that its rule is about."""
    return node.outputs if node.op in REARRANGEMENTS - {"Dropout", "IdentityN"} else node.outputs[:1]


def _kinds(graph: Graph, inputs: Mapping[str, str]) -> tuple[set[str], set[str]]:
    """The tensors that surely are real floats, and those that surely have elements."""
    floats = {name for name, dtype in inputs.items() if is_float(dtype)}
    floats |= {name for name, constant in graph.constants.items() if is_float(constant.dtype)}
    filled = {"", *inputs, *(name for name, constant in graph.constants.items() if constant.size)}
    for node in graph.nodes:
        if _gives_floats(node, floats):
            floats.update(_results(node))
        if rules.covered_op(node) in _KEEP_ELEMENTS and filled.issuperset(node.inputs):
            filled.update(node.outputs)
    return floats, filled


@dataclass(frozen=True)
class _Pass:
    """One walk of the graph, in which every kernel that rounds is off by up to the share `error`."""

    floats: set[str]
    filled: set[str]
    dtype: str
    error: float

    def _widened(self, a: Interval, absolute: float = 0.0) -> Interval:
        if not self.error:
            return a
        largest, tiny = _LARGEST[self.dtype], float_format(self.dtype)[1]

        def lowered(bound: float) -> float:
            bound = min(bound, largest)
            bound -= abs(bound) * self.error + absolute
            # Kernels overflow, and flush or coarsely round what is tiny.
            return -inf if bound < -largest else min(bound, 0.0 if bound >= 0 else -tiny) if bound < tiny else bound

        return Interval(lowered(a.low), -lowered(-a.high) + 0.0)

    def result(self, node: Node, operands: list[Interval]) -> Interval:
        op, is_real = rules.covered_op(node), node.outputs[0] in self.floats
        rule = rules.CHOICES.get(op) or (rules.ARITHMETIC.get(op) if is_real else None)
        if not rule or not operands:
            return UNBOUNDED
        rounds = is_real and (op in rules.ARITHMETIC or op == "Cast")
        if rounds and op != "Pow":  # an optimiser may fold it into the op before, and round in another order
            operands = [self._widened(operand) for operand in operands]
        result = rule(node, operands)
        if not result.low <= result.high:
            return UNBOUNDED
        if op in rules.OF_NOTHING and node.inputs[0] not in self.filled:
            result = rules.hull(result, [rules.OF_NOTHING[op]])
        return self._widened(result, self.error * (op in rules.CURVES)) if rounds else result

    def ranges(self, graph: Graph, known: Mapping[str, Interval]) -> dict[str, Interval]:
        ranges = dict(known)
        for node in graph.nodes:
            operands = [ranges.get(name, UNBOUNDED) for name in node.inputs]
            ranges |= dict.fromkeys(node.outputs, UNBOUNDED)
            if node.op == "IdentityN" and node.dtypes:
                ranges |= zip(node.outputs, operands)
            elif node.outputs:
                ranges |= dict.fromkeys(_results(node), self.result(node, operands))
        return ranges


def _bounds(exact: Interval, rounded: Interval, error: float) -> Bounds:
    size = max([1.0, *(abs(bound) for bound in exact if math.isfinite(bound))])
    gaps = [abs(a - b) for a, b in zip(exact, rounded)]
    slight = [gap <= max(_NEGLIGIBLE, 8 * error) * size for gap in gaps]
    stated = Interval(*(a if kept else b for a, b, kept in zip(exact, rounded, slight)))
    return Bounds(stated, rounded, tuple(gap / error if kept else 0.0 for gap, kept in zip(gaps, slight)))


def analyse(
    graph: Graph, inputs: Mapping[str, str], domains: Mapping[str, Interval] | None = None
) -> dict[str, Bounds]:
    """The bounds of every tensor. `inputs` gives each input's dtype, and `domains` any range known for it."""
    known = {name: (domains or {}).get(name) or _of_dtype(dtype) for name, dtype in inputs.items()}
    known |= {name: _of_array(constant.value) for name, constant in graph.constants.items()}
    dtype = next((half for half in ("bfloat16", "float16") if half in inputs.values()), narrowest_float(graph))
    error = _ERROR_STEPS[dtype] * float_format(dtype)[0]
    floats, filled = _kinds(graph, inputs)
    exact, rounded = (_Pass(floats, filled, dtype, each).ranges(graph, known) for each in (0.0, error))
    return {name: _bounds(exact[name] if name in floats else wide, wide, error) for name, wide in rounded.items()}


def propagate(
    graph: Graph, inputs: Mapping[str, str], domains: Mapping[str, Interval] | None = None
) -> dict[str, Interval]:
    """The range of every tensor, up to rounding."""
    return {name: bounds.stated for name, bounds in analyse(graph, inputs, domains).items()}
