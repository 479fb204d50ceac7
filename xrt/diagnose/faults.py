"""Name what is wrong with a single node, for the first sentence of its finding."""

from __future__ import annotations

import itertools

import numpy as np

from xrt.core.tensors import Array
from xrt.graphs.graph import Node
from xrt.judge.accounting.sides import Counterpart, changed_attributes, value_key

# A small positive constant that is added, or is a floor, guards a division or a root.
MAX_EPSILON = 0.1


def _text(value: object) -> str:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _of_constant(node: Node, name: str, ours: Array, theirs: Array) -> tuple[str, bool]:
    if theirs.dtype.kind != "f":
        return (
            f"has the wrong {'pads' if node.op == 'Pad' else 'operand'} {_text(theirs) * (theirs.size <= 8)}".strip(),
            False,
        )
    if theirs.size == 1:
        epsilon = node.op in ("Add", "Max") and 0 <= theirs.item() <= MAX_EPSILON
        return f"has the wrong {'epsilon' if epsilon else 'constant'}, {_text(theirs.item())}", False
    transposed = theirs.ndim > 1 and np.array_equal(theirs.swapaxes(-1, -2), ours)
    return f"has {name} transposed" if transposed else f"has other values in {name}", True


def _of_attribute(node: Node, key: str, value: object) -> str:
    if key == "auto_pad":
        return "has the wrong padding"
    if key == "axes" and key not in node.attrs:
        return f"has the wrong axes {_text(value)}"
    return f"has the wrong {key} ({f'{key}={_text(value)}' if key in node.attrs else f'the default {key}'})"


def fault_of(source: Counterpart, ours: Node, file: Counterpart, theirs: Node) -> tuple[str, bool] | None:
    """What follows the op's name, and whether it is about a weight. None if the two are too unlike."""
    names = file.operands(theirs)
    first, second = list(map(source.constant, source.operands(ours))), list(map(file.constant, names))
    keys, other_keys = list(map(value_key, first)), list(map(value_key, second))
    if ours.op != theirs.op:
        return (f"stands where the source has {ours.op}", False) if keys == other_keys else None
    for key in changed_attributes(source, ours, file, theirs):
        return _of_attribute(theirs, key, file.attributes(theirs).get(key)), False
    if sorted(keys) == sorted(other_keys) and not theirs.bodies and len(names) > 1:
        return "has its operands in the wrong order", False
    for name, a, b in itertools.zip_longest(names, first, second):
        if a is not None and b is not None and value_key(a) != value_key(b):
            return _of_constant(theirs, name, a, b)
    return None
