"""Excuse the detections of an image whose boxes tie. Which box wins is then anyone's choice, and moves all the rest."""

from collections.abc import Mapping, Sequence

import numpy as np

from xrt.core.cases import output_of
from xrt.core.tensors import STRING, Array, dtype_name, largest, real
from xrt.graphs.graph import Graph, Node
from xrt.judge.noise import Allowance

# Rounding moves no value by this share of its output's size, so another box was chosen.
JUMP = 0.01


def _reordered(reference: Array, probes: Sequence[Array | None]) -> Array:
    """For each row, whether any probe made a value jump."""
    values = np.atleast_1d(np.nan_to_num(real(reference), posinf=0, neginf=0))
    jumped, limit = np.zeros(values.shape, bool), JUMP * largest(reference)
    for probe in probes:
        if probe is not None and probe.shape == reference.shape:
            jumped |= np.abs(real(probe) - values) > limit
    return np.asarray(jumped.any(tuple(range(1, jumped.ndim))))


def _made_from(graph: Graph, nodes: list[Node]) -> set[str]:
    later = graph.descendants(name for node in nodes for name in node.outputs)
    return {name for node in nodes + later for name in node.outputs}


def excuse_ties(
    graph: Graph,
    reference: Mapping[str, Array],
    probes: Sequence[Mapping[str, Array]],
    allowances: Mapping[str, Allowance],
) -> dict[str, Allowance]:
    """New allowances for the outputs that come from a non-maximum suppression, if probes changed its choice."""
    holders = [node for node in graph.nodes if "NonMaxSuppression" in node.op]
    after = _made_from(graph, holders)
    rows = {
        key: _reordered(array, [probe.get(key) for probe in probes])
        for key, array in reference.items()
        if output_of(key) in after and dtype_name(array) != STRING
    }
    if not any(map(np.any, rows.values())):
        return {}
    # Only the combined op takes a batch, whose images are independent.
    batched = all(node.op.startswith("Combined") for node in holders) and len({len(r) for r in rows.values()}) == 1
    tied = np.any(list(rows.values()), 0) if batched else np.array([True])
    excused = {}
    for key in rows:
        old = allowances[key]
        mask = tied.reshape(-1, *[1] * (old.unjudged.ndim - 1)) if old.unjudged.ndim else tied.any()
        excused[key] = Allowance(old.amount, np.asarray(old.unjudged | mask), old.unstable)
    return excused
