"""What must hold of an output on every target. It is derived from the source, as the export may be the broken party."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from xrt.core.cases import Port
from xrt.core.tensors import STRING, Array, dtype_name, float_format, is_float, real
from xrt.core.wording import number
from xrt.graphs.graph import IDENTITIES, REARRANGEMENTS, Graph, Node
from xrt.judge import intervals
from xrt.judge.compare import rows_of
from xrt.judge.intervals import UNBOUNDED, Interval

# onnxruntime's sigmoid and tanh overshoot their range by up to two steps, and later ops add their own.
SLACK_STEPS = 16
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
    ranges = intervals.propagate(graph, {port.name: port.dtype for port in inputs})
    found = []
    for port in outputs:
        if port.dtype in (STRING, "bool") or port.dtype.startswith("complex"):
            continue
        node = graph.source_of(port.name, REARRANGEMENTS | _UNCHANGING)
        op, name = (node.op, node.name) if node else ("", None)
        bounds = ranges.get(port.name, UNBOUNDED)
        if node and node.name in ranked and not is_float(port.dtype) and _is_index(graph, port.name, node):
            bounds = Interval(0, ranked[node.name][_ranked_axis(graph, node)] - 1)
        if bounds != UNBOUNDED:
            found.append(Invariant(port.name, "range", op, name, float(bounds.low), float(bounds.high)))
        if is_float(port.dtype):
            found += [*_row_facts(graph, port.name), Invariant(port.name, "finite")]
    return found


def _is_index(graph: Graph, tensor: str, ranking: Node) -> bool:
    path = graph.ancestors([tensor], stop=ranking.outputs)
    return ranking.outputs[-1] in (tensor, *(node.inputs[0] for node in path))


def _ranked_axis(graph: Graph, node: Node) -> int:
    if node.op.startswith("TopK"):
        return int(node.attrs.get("axis", -1))
    return int(graph.scalar(node.inputs[1]) or 0) if len(node.inputs) > 1 else int(node.attrs.get("axis", 0))


def _row_facts(graph: Graph, output: str) -> list[Invariant]:
    """Patterns are matched loosely, because a fact is held only on the rows where the reference has it."""
    node = graph.source_of(output, _UNCHANGING | {"Reshape"})
    if node is None:
        return []
    if node.op in ("Softmax", "LpNormalization"):
        kind = "sum" if node.op == "Softmax" else "norm"
        return [Invariant(output, kind, node.op, node.name, axis=int(node.attrs.get("axis", -1)))]
    divides = node.op in ("Mul", "RealDiv", "Div") and len(node.inputs) == 2
    for data, divisor in (node.inputs, node.inputs[::-1]) if divides else ():
        if total := _total_of(graph, data, divisor):
            axis = graph.scalar(total.inputs[1]) if len(total.inputs) > 1 else None
            kind = "sum" if total.inputs[0] == data and "Sum" in total.op else "norm"
            return [Invariant(output, kind, node.op, node.name, axis=-1 if axis is None else int(axis))]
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
            scale = max([1.0] + [abs(bound) for bound in (invariant.low, invariant.high) if math.isfinite(bound)])
            excess = np.maximum(invariant.low - values, values - invariant.high) - SLACK_STEPS * epsilon * scale
            return values, np.nan_to_num(excess, nan=1.0 if invariant.expected else 0.0)
        if not -values.ndim <= invariant.axis < values.ndim:
            return None
        totals = values.sum(invariant.axis) if invariant.kind == "sum" else np.linalg.norm(values, axis=invariant.axis)
        slack = SLACK_STEPS * epsilon * max(1.0, math.sqrt(values.shape[invariant.axis]))
        return totals, np.nan_to_num(np.abs(totals - 1) - slack, nan=0.0)


def violation(invariant: Invariant, array: Array, reference: Array, coarsest: str = "float32") -> Violation | None:
    """The worst breach in `array`. `coarsest` is the narrowest float type that computed it."""
    if not isinstance(array, np.ndarray) or dtype_name(array) == STRING or not array.size:
        return None
    epsilon = max(float_format(dtype)[0] for dtype in (coarsest, "float32")) if is_float(dtype_name(array)) else 0.0
    if (found := _broken(invariant, array, epsilon)) is None:
        return None
    values, excess = found
    if not invariant.expected and (own := _broken(invariant, reference, epsilon)) is not None:
        if own[1].shape == excess.shape:
            excess = np.where(own[1] > 0, 0.0, excess)
        elif (own[1] > 0).any():
            return None
    excess = np.asarray(excess)
    if not (excess > 0).any():
        return None
    return Violation(float(np.ravel(values)[excess.argmax()]), rows_of(excess > 0))


def is_proved(invariant: Invariant, graph: Graph, output: str, ranges: Mapping[str, Interval]) -> bool:
    """Whether the ONNX graph itself guarantees the invariant for every input, barring NaN."""
    if invariant.kind == "range":
        slack = 1e-6 * max([1.0] + [abs(b) for b in (invariant.low, invariant.high) if math.isfinite(b)])
        return ranges.get(output, UNBOUNDED).within(Interval(invariant.low, invariant.high), slack)
    node = graph.source_of(output, _UNCHANGING)
    promised = {"sum": "Softmax", "norm": "LpNormalization"}.get(invariant.kind)
    return node is not None and node.op == promised and node.attrs.get("axis", -1) == invariant.axis
