"""Read off a graph the numbers at which it changes its behaviour: values of its inputs, and sizes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from xrt.cases.domains import CHOICES, COMPARISONS, GATHERS, JOINS, SIZE_OPERANDS
from xrt.core.tensors import Array
from xrt.graphs.graph import REARRANGEMENTS, RESHAPES, SHAPE_READERS, Graph, Node, names

_CLAMPS = names("Minimum Maximum Min Max Clip ClipByValue")
_REMAINDERS = names("Mod FloorMod TruncateMod FloorDiv")
_SLICES = names("Slice StridedSlice")
_BOUNDED = COMPARISONS | _CLAMPS | names("UpperBound LowerBound")
_COUNTED = _BOUNDED | _REMAINDERS | _SLICES | names("Sub Range TopK TopKV2 MatrixBandPart Trilu Loop")
_WHOLE = np.arange(-3.0, 5.0)
_OWN_EDGES = {
    **dict.fromkeys(("Round", "Rint"), _WHOLE + 0.5),
    **dict.fromkeys(("Floor", "Ceil"), _WHOLE),
    **dict.fromkeys(("IsNan", "IsNaN"), np.array([np.nan])),
    "IsInf": np.array([np.inf, -np.inf]),
    "IsFinite": np.array([np.nan, np.inf, -np.inf]),
    "Sign": np.zeros(1),
}
_FOLDS: dict[str, Callable[..., Array]] = {"Sqrt": np.sqrt, "Neg": np.negative, "Maximum": np.maximum}
_INVERSES: dict[str, Callable[[Array], Array]] = {"Log": np.exp, "Log1p": np.expm1, "Exp": np.log, "Sqrt": np.square}
# The operand that gives result `y` beside constant `c`, as the first operand and as the second.
_SOLVED: dict[str, tuple[Callable[[Array, Array], Array], ...]] = {
    **dict.fromkeys(("Add", "AddV2", "BiasAdd"), (np.subtract, np.subtract)),
    **dict.fromkeys(("Div", "RealDiv", "FloorDiv"), (np.multiply, lambda y, c: c / y)),
    "Sub": (np.add, lambda y, c: c - y),
    "Mul": (np.divide, np.divide),
}
# Whatever goes into these, what comes out is too small to be a harmful size.
_ABSORBING = SHAPE_READERS | COMPARISONS | GATHERS | names("Mod FloorMod OneHot MatMul TensorListFromTensor")
# Smaller constants are axes and ranks, and every ordinary size is past them. Larger ones stand for "no limit".
_LEAST_SIZE, _MOST_SIZE = 5, 2**20
_MOST_VALUES = 512


@dataclass(frozen=True)
class Edge:
    """A value of an input at which a test, a clamp or a rounding changes sides."""

    value: float
    # Nothing on the way rounds, so every runtime must put the value itself on the same side.
    exact: bool = True
    # It is tested for equality, so its neighbours mean nothing.
    sentinel: bool = False


def constant(graph: Graph, tensor: str) -> Array | None:
    """A small constant's numbers, looking through the ops that only spread or prepare one."""
    if (value := graph.value(tensor)) is not None:
        return value.astype(np.float64).ravel() if value.dtype.kind in "iuf" else None
    if (node := graph.producer.get(tensor)) is None:
        return None
    if node.op == "Constant":  # ONNX's short form, such as `value_float`
        value = np.ravel(list(node.attrs.values()))
        return value.astype(np.float64) if value.dtype.kind in "iuf" else None
    if node.op in RESHAPES or node.op in ("Cast", "Tile", "BroadcastTo", "Expand", "Fill"):
        return constant(graph, node.inputs[node.op == "Fill"])
    operands = [constant(graph, name) for name in node.inputs] if node.op in _FOLDS else [None]
    known = [operand for operand in operands if operand is not None]
    return _FOLDS[node.op](*known) if len(known) == len(operands) and known[-1].size in (1, known[0].size) else None


def _wraps_an_index(graph: Graph, node: Node) -> bool:
    """Keras adds a table's height to negative ids, which is no sign that any are sent."""
    choices = [reader for reader in graph.consumers.get(node.outputs[0], ()) if reader.op in CHOICES]
    # TensorFlow's Where has only one operand.
    added = [graph.producer.get(name) for choice in choices for name in choice.inputs[1:2]]
    return node.op == "Less" and any(add and add.op.startswith("Add") and node.inputs[0] in add.inputs for add in added)


def _own_edges(graph: Graph, node: Node) -> Array:
    """The values of a node's varying operand at which it changes sides."""
    if node.op in _OWN_EDGES:
        return _OWN_EDGES[node.op]
    if node.op in ("Equal", "NotEqual") and node.inputs[0] == node.inputs[1]:
        return _OWN_EDGES["IsNan"]
    found = [np.ravel(node.attrs.get(key, ())) for key in ("boundaries", "min", "max") if key in node.attrs]
    if node.op in _BOUNDED | _REMAINDERS and not _wraps_an_index(graph, node):
        found += [value for name in node.inputs if (value := constant(graph, name)) is not None]
    values = np.concatenate([np.zeros(0), *found])
    return values if node.op in ("Equal", "NotEqual") else values[np.isfinite(values)]


def _step_back(graph: Graph, node: Node, values: Array) -> Iterator[tuple[str, Array, bool]]:
    """Each operand that can make the node give `values`, the values that do, and whether they do so exactly."""
    if node.op in ("Abs", "Neg"):
        yield node.inputs[0], np.concatenate([-values, values] if node.op == "Abs" else [-values]), True
    elif node.op in _INVERSES:
        yield node.inputs[0], _INVERSES[node.op](values), False
    elif node.op in REARRANGEMENTS or node.op in ("Cast", "Relu"):
        yield node.inputs[node.op == "Split" and bool(node.dtypes)], values, True
    elif node.op in JOINS | _CLAMPS | CHOICES:
        yield from ((name, values, True) for name in node.inputs[node.op in CHOICES :])
    for slot, solve in enumerate(_SOLVED.get(node.op, ())):
        if (other := constant(graph, node.inputs[1 - slot])) is not None:
            # A runtime may divide by multiplying with the reciprocal, which is exact only for a power of two.
            exact = "Div" not in node.op or bool((np.abs(np.frexp(other)[0]) == 0.5).all())
            solved = solve(values if other.size == values.size else values[:, None], other)
            yield node.inputs[slot], solved.ravel()[:_MOST_VALUES], exact


def edges(graph: Graph) -> dict[str, set[Edge]]:
    """For each input, the edges that can be traced back to it one element at a time."""
    found: dict[str, set[Edge]] = {name: set() for name in graph.inputs}
    with np.errstate(all="ignore"):
        for node in graph.nodes:
            own, seen = _own_edges(graph, node), set()
            pending = [(name, own, True) for name in node.inputs if own.size]
            while pending:
                name, values, exact = pending.pop()
                if name in found:
                    sentinel = node.op in ("Equal", "NotEqual")
                    real = values[np.isfinite(values)] if np.isfinite(own).all() else values
                    found[name].update(Edge(value, exact, sentinel) for value in real.tolist())
                elif name in graph.varying and name not in seen:
                    seen.add(name)
                    pending += [(n, v, exact and e) for n, v, e in _step_back(graph, graph.producer[name], values)]
    return found


def _counts(graph: Graph, node: Node) -> list[float]:
    if node.op not in _COUNTED and "NonMaxSuppression" not in node.op:
        return []
    values = [value for name in node.inputs if (value := constant(graph, name)) is not None]
    return [number for value in values if value.size <= 8 for number in np.abs(value).tolist()]


def _positions(graph: Graph, node: Node) -> tuple[int, ...]:
    """The heights of a table whose rows are picked by no input's values."""
    if node.op not in _SLICES | GATHERS or not graph.varying.isdisjoint(node.inputs):
        return ()
    table = node.inputs[0]
    while (producer := graph.producer.get(table)) and (producer.op in RESHAPES or producer.op == "Cast"):
        table = producer.inputs[0]
    shape = graph.constants[table].shape if table in graph.constants else ()
    return shape[:-1] or shape


def sizes(graph: Graph) -> set[int]:
    """Where it may cut, cap or split an axis or a run of calls, and the heights of its tables of positions."""
    found = [number for node in graph.walk() for number in _counts(graph, node)]
    found += [height for node in graph.nodes for height in _positions(graph, node)]
    return {int(number) for number in found if _LEAST_SIZE <= number <= _MOST_SIZE and number == int(number)}


def sets_a_size(graph: Graph, name: str) -> bool:
    """Whether a large value of this input could ask for a tensor or a loop of that size."""
    reached = {name}
    for node in graph.descendants([name]):
        slots = {slot for slot, operand in enumerate(node.inputs) if operand in reached}
        counts = any(word in node.op for word in ("While", "Range", "Bincount", "Segment", "ScatterNd"))
        if SIZE_OPERANDS.get(node.op) in slots or (slots and counts) or (node.op == "OneHot" and 1 in slots):
            return True
        if slots and (node.op not in _ABSORBING or (node.op in GATHERS and 0 in slots)):
            reached.update(node.outputs)
    return False


def guarded(graph: Graph) -> set[str]:
    """The nodes whose results a later choice can discard, after a test for NaN or infinity."""
    tests = [node.outputs[0] for node in graph.nodes if not np.isfinite(_own_edges(graph, node)).all()]
    choices = [node for node in graph.descendants(tests) if node.op in CHOICES]
    return {node.name for node in graph.ancestors(name for choice in choices for name in choice.inputs[1:])}
