"""What the source can put in each of its tensors. Operands outside that prove nothing about the file."""

from __future__ import annotations

from collections.abc import Mapping

from xrt.core.tensors import Tensors
from xrt.graphs.graph import REARRANGEMENTS, SHAPE_READERS, Graph, names
from xrt.judge import intervals
from xrt.judge.accounting.operands import Limits
from xrt.judge.accounting.sides import Counterpart
from xrt.judge.intervals import Interval

_ROUNDING = names("Floor Ceil Round Sign")
_KEEP_WHOLE = names("Cast Add Sub Mul Neg Abs Min Max Concat ReduceSum ReduceMax ReduceMin CumSum")
# The operands that say how large a result is, or how long a loop runs.
_SIZE_SLOTS = {
    "ConstantOfShape": (0,),
    "Range": (0, 1, 2),
    "Loop": (0,),
    "Resize": (2, 3),
    **dict.fromkeys(names("Expand Tile Pad OneHot Reshape"), (1,)),
}
_ARITHMETIC = _KEEP_WHOLE | _ROUNDING | REARRANGEMENTS | names("Div Mod Where Clip ReduceProd")


def sizing(graph: Graph) -> set[str]:
    found: set[str] = set()
    for node in reversed(list(graph.walk())):
        found.update(name for slot, name in enumerate(node.inputs) if slot in _SIZE_SLOTS.get(node.op, ()))
        if node.op in _ARITHMETIC and node.op not in SHAPE_READERS and not found.isdisjoint(node.outputs):
            found.update(node.inputs)
    return found


def _whole(side: Counterpart, known: set[str]) -> set[str]:
    def is_whole(name: str) -> bool:
        constant = side.graph.constants.get(name)
        value = constant.value if constant else None
        return name in known or (
            value is not None and value.dtype.kind not in "Oc" and bool((value == value // 1).all())
        )

    for node in side.graph.nodes:
        operands = node.inputs[:1] if node.op in REARRANGEMENTS else node.inputs if node.op in _KEEP_WHOLE else ()
        if node.op in _ROUNDING or (operands and all(map(is_whole, operands))):
            known.update(node.outputs)
    return known


def limits_of(side: Counterpart, given: Mapping[str, Limits], taps: Tensors) -> dict[str, Limits]:
    """`given` are the inputs' limits, and `taps` an example of every tensor."""
    domains = {name: Interval(limits.low, limits.high) for name, limits in given.items()}
    ranges = intervals.propagate(side.graph, {port.name: port.dtype for port in side.inputs}, domains)
    integers = {name for name, array in taps.items() if array.dtype.kind in "iub"}
    whole = _whole(side, integers | {name for name, limits in given.items() if limits.whole})
    fixed = sizing(side.graph) | {name for name, limits in given.items() if limits.fixed}
    return {name: Limits(*ranges.get(name, intervals.UNBOUNDED), name in whole, name in fixed) for name in taps}
