"""Find inputs just on either side of a threshold deep in the model, which show whether a file has moved it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator

import numpy as np

from xrt.cases.landmarks import constant
from xrt.core.tensors import Array, Tensors, dtype_name, is_float
from xrt.graphs.graph import Graph, names

_ORDERINGS = names("Greater GreaterEqual GreaterOrEqual Less LessEqual LessOrEqual")
# Each round narrows the gap fifteenfold, so the last one's rows are 1/3375 of the way apart.
POINTS, ROUNDS = 16, 3


def thresholds(graph: Graph) -> Iterator[tuple[str, float]]:
    """Each computed tensor that is compared with a number, the last first. At zero there is usually only a kink."""
    for node in reversed(graph.nodes):
        for slot in (0, 1) if node.op in _ORDERINGS else ():
            value, operand = constant(graph, node.inputs[1 - slot]), node.inputs[slot]
            if value is not None and operand in graph.varying and operand in graph.producer:
                yield from ((operand, number) for number in np.unique(value[value != 0])[:4].tolist())


def approach(
    run: Callable[[Tensors], Array], threshold: float, feeds: Tensors, batched: Collection[str], free: Collection[str]
) -> list[dict[str, Array]]:
    """Ever finer batches on the line between two rows of `feeds` that `run` puts on opposite sides.

    Only the `free` inputs move along it.
    """
    values, rows = run(feeds), len(feeds[next(iter(batched))])
    if not is_float(dtype_name(values)) or values.shape[:1] != (rows,) or not values.size:
        return []
    above = values.reshape(rows, -1) > threshold
    if not (mixed := above.any(0) & ~above.all(0)).any():
        return []
    column, found = mixed.argmax(), []
    ends = above[:, column].argmin(), above[:, column].argmax()
    for _ in range(ROUNDS):
        line = {name: array[[ends[0]] * POINTS] if name in batched else array for name, array in feeds.items()}
        for name in free:
            line[name] = np.linspace(feeds[name][ends[0]], feeds[name][ends[1]], POINTS).astype(line[name].dtype)
        feeds = line
        sides = run(feeds).reshape(POINTS, -1)[:, column] > threshold
        if not (changes := np.flatnonzero(sides[1:] != sides[:-1])).size:
            break
        found.append(line)
        ends = changes[0], changes[0] + 1
    return found
