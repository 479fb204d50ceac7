"""What must hold of an output on every target. It is derived from the source, as the export may be the broken party."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from xrt.core import spill
from xrt.core.cases import Port
from xrt.core.tensors import STRING, Array, dtype_name, float_format, is_float, real
from xrt.core.wording import number
from xrt.graphs.graph import IDENTITIES, REARRANGEMENTS, Graph, Node
from xrt.graphs.precision import cast_type
from xrt.judge import intervals
from xrt.judge.compare import rows_of
from xrt.judge.interval_rules import covered_op
from xrt.judge.intervals import UNBOUNDED, Bounds, Interval

# onnxruntime's sigmoid and tanh overshoot their range by up to two steps, and later ops add their own.
SLACK_STEPS = 16
# Two graphs that compute one bound in different ways get it to within this share.
_SAME_BOUND = 1e-6
_UNCHANGING = IDENTITIES | {"Cast"}


@dataclass(frozen=True)
class Invariant:
    """`kind` is range, finite, sum (rows sum to one) or norm (rows have length one). `op` is what promises it."""

    output: str
    kind: str
    op: str = ""
    node: str | None = None
    low: float = -math.inf
    high: float = math.inf
    axis: int = -1
    # From --expect, so the source itself can break it.
    expected: bool = False
    # The size of the values that are rounded on the way to each bound: 1e7 at both ends of `1e7 * sigmoid(x)`.
    low_scale: float | None = None
    high_scale: float | None = None

    def scales(self) -> list[float]:
        """A released run folder has none, and then a derived range's own size stands in."""
        sizes = [abs(bound) if math.isfinite(bound) else 0.0 for bound in (self.low, self.high)]
        unknown = 0.0 if self.expected else max(sizes)
        known = (self.low_scale, self.high_scale)
        return [max(1.0, size, unknown if scale is None else scale) for size, scale in zip(sizes, known)]

    def __str__(self) -> str:
        texts = {"finite": "finite", "sum": "rows sum to 1", "norm": "rows have norm 1"}
        return texts.get(self.kind) or f"in {Interval(self.low, self.high)}"


@dataclass(frozen=True)
class Violation:
    value: float
    rows: int

    def describe(self, invariant: Invariant) -> str:
        if invariant.kind in ("sum", "norm"):
            return f"a row whose {invariant.kind} is {number(self.value, 1.0)}, not 1"
        if invariant.kind == "finite":
            return f"{self.value}, where the source is finite"
        nearest = invariant.low if self.value < invariant.low else invariant.high
        return f"{number(self.value, float(nearest))}, outside {Interval(invariant.low, invariant.high)}"


def derive(
    graph: Graph, inputs: Sequence[Port], outputs: Sequence[Port], ranked: Mapping[str, Sequence[int]]
) -> list[Invariant]:
    """`ranked` gives the largest operand shape that each argmax or top-k node saw."""
    ranges = intervals.analyse(graph, {port.name: port.dtype for port in inputs})
    found = []
    for port in outputs:
        if port.dtype in (STRING, "bool") or port.dtype.startswith("complex"):
            continue
        node = graph.source_of(port.name, REARRANGEMENTS | _UNCHANGING)
        op, name = (node.op, node.name) if node else ("", None)
        bounds = ranges.get(port.name, Bounds(UNBOUNDED, UNBOUNDED))
        if node and node.name in ranked and not is_float(port.dtype) and _is_index(graph, port.name, node):
            indices = Interval(0, ranked[node.name][_ranked_axis(graph, node)] - 1)
            bounds = Bounds(indices, indices)
        if bounds.stated != UNBOUNDED:
            (low, high), (below, above) = map(float, bounds.stated), bounds.scales
            found.append(Invariant(port.name, "range", op, name, low, high, low_scale=below, high_scale=above))
        if is_float(port.dtype):
            found += [*_row_facts(graph, port.name, _rank(port)), Invariant(port.name, "finite")]
    return found


def _rank(port: Port) -> int | None:
    return None if port.shape is None else len(port.shape)


def scaled(expected: Invariant, derived: Sequence[Invariant]) -> Invariant:
    """The graph, not the far end of a range from --expect, says how much rounding can add to it."""
    own = next((each for each in derived if (each.output, each.kind) == (expected.output, "range")), expected)
    return replace(expected, low_scale=own.low_scale, high_scale=own.high_scale)


def _is_index(graph: Graph, tensor: str, ranking: Node) -> bool:
    path = graph.ancestors([tensor], stop=ranking.outputs)
    return ranking.outputs[-1] in (tensor, *(node.inputs[0] for node in path))


def _ranked_axis(graph: Graph, node: Node) -> int:
    if node.op.startswith("TopK"):
        return int(node.attrs.get("axis", -1))
    return int(graph.scalar(node.inputs[1]) or 0) if len(node.inputs) > 1 else int(node.attrs.get("axis", 0))


def _softmax_axis(node: Node, rank: int | None) -> int | None:
    """The axis along which it sums to 1. Before opset 13 it sums over all the axes from its own on."""
    if not covered_op(node):
        return None
    flattens = 0 < node.opset < 13
    axis = int(node.attrs.get("axis", 1 if flattens else -1))
    return axis if not flattens or axis == -1 or axis + 1 == rank else None


def _row_facts(graph: Graph, output: str, rank: int | None) -> list[Invariant]:
    """Patterns are matched loosely, because a fact is held only on the rows where the reference has it."""
    node = graph.source_of(output, _UNCHANGING | {"Reshape"})
    if node is None:
        return []
    if node.op == "Softmax" and (axis := _softmax_axis(node, rank)) is not None:
        return [Invariant(output, "sum", node.op, node.name, axis=axis)]
    if node.op == "LpNormalization" and node.attrs.get("p", 2) == 2:
        return [Invariant(output, "norm", node.op, node.name, axis=int(node.attrs.get("axis", -1)))]
    divides = node.op in ("Mul", "RealDiv", "Div") and len(node.inputs) == 2
    for data, divisor in (node.inputs, node.inputs[::-1]) if divides else ():
        if total := _total_of(graph, data, divisor):
            summed = graph.scalar(total.inputs[1]) if len(total.inputs) > 1 else None
            kind = "sum" if total.inputs[0] == data and "Sum" in total.op else "norm"
            return [Invariant(output, kind, node.op, node.name, axis=-1 if summed is None else int(summed))]
    return []


def _total_of(graph: Graph, data: str, divisor: str) -> Node | None:
    between = graph.ancestors([divisor], stop=[data])
    sums = [node for node in between if node.op in ("Sum", "ReduceSum", "ReduceL2", "EuclideanNorm")]
    return sums[0] if len(sums) == 1 and len(between) <= 8 and any(data in n.inputs for n in between) else None


def _broken(invariant: Invariant, array: Array, epsilon: float) -> tuple[Array, Array] | None:
    """The values that the invariant is about, and by how much each is beyond its slack."""
    values = real(array)
    with np.errstate(all="ignore"):
        if invariant.kind == "finite":
            return values, np.where(np.isfinite(values), 0.0, 1.0)
        if invariant.kind == "range":
            below, above = (SLACK_STEPS * epsilon * scale for scale in invariant.scales())
            # An infinite value at an open end gives NaN on that side, and only the other side counts.
            excess = np.fmax(invariant.low - values - below, values - invariant.high - above)
            return values, np.where(np.isnan(values), float(invariant.expected), np.nan_to_num(excess))
        if not -values.ndim <= invariant.axis < values.ndim:
            return None
        totals = values.sum(invariant.axis) if invariant.kind == "sum" else np.linalg.norm(values, axis=invariant.axis)
        slack = SLACK_STEPS * epsilon * max(1.0, math.sqrt(values.shape[invariant.axis]))
        return totals, np.nan_to_num(np.abs(totals - 1) - slack, nan=0.0)


def _is_kept_in_blocks(invariant: Invariant, array: Array, epsilon: float) -> bool:
    """Clears a large array without copying it whole."""
    along_rows = invariant.kind in ("finite", "range") or invariant.axis in (-1, array.ndim - 1)
    if not spill.is_large(array) or not along_rows:
        return False
    width, by_row = (
        1 if invariant.kind in ("finite", "range") else array.shape[-1],
        dataclasses.replace(invariant, axis=-1),
    )
    found = (_broken(by_row, part.reshape(-1, width), epsilon) for (part,) in spill.blocks(array, unit=width))
    return not any(each is not None and (each[1] > 0).any() for each in found)


def violation(
    invariant: Invariant, array: Array, reference: Array | None, coarsest: str = "float32"
) -> Violation | None:
    """The worst breach in `array` that `reference` does not share. `coarsest` is the narrowest type it met."""
    if not isinstance(array, np.ndarray) or dtype_name(array) == STRING or not array.size:
        return None
    epsilon = max(float_format(dtype)[0] for dtype in (coarsest, "float32")) if is_float(dtype_name(array)) else 0.0
    if _is_kept_in_blocks(invariant, array, epsilon) or (found := _broken(invariant, array, epsilon)) is None:
        return None
    values, excess = found
    if reference is not None and not invariant.expected and (own := _broken(invariant, reference, epsilon)) is not None:
        if own[1].shape == excess.shape:
            excess = np.where(own[1] > 0, 0.0, excess)
        elif (own[1] > 0).any():
            return None
    excess = np.asarray(excess)
    if not (excess > 0).any():
        return None
    return Violation(float(np.ravel(values)[excess.argmax()]), rows_of(excess > 0))


def is_proved(invariant: Invariant, graph: Graph, output: Port, ranges: Mapping[str, Interval]) -> bool:
    """Whether the ONNX graph itself guarantees the invariant for every input, barring NaN.

    No norm is ever proved, as a row of zeros has none.
    """
    if invariant.kind == "range":
        low, high = invariant.low, invariant.high
        allowed = Interval(low - _SAME_BOUND * abs(low), high + _SAME_BOUND * abs(high))
        return ranges.get(output.name, UNBOUNDED).within(allowed)
    node, rank = graph.producer.get(output.name), _rank(output)
    while node and covered_op(node) and (node.op == "Identity" or cast_type(node) in ("float32", "float64")):
        node = graph.producer.get(node.inputs[0])
    if invariant.kind != "sum" or not node or node.op != "Softmax" or (axis := _softmax_axis(node, rank)) is None:
        return False
    return axis == invariant.axis or abs(axis - invariant.axis) == rank
