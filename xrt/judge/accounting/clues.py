"""Read from two sets of nodes which values and sizes could tell them apart."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from xrt.core.tensors import Array, as_strings
from xrt.graphs.graph import Node, names
from xrt.judge.accounting.sides import Counterpart

# A larger constant is a weight, whose values say nothing about an operand's. Bucket edges seldom pass a hundred.
MAX_LISTED = 128
# So many of the places where two constants differ are tried one by one.
MAX_PLACES = 6
# A constant of up to so many values holds thresholds, sizes or axes.
FEW = 4
# Slices say "to the end" with a billion or more.
MAX_LENGTH = 2**22
_NO_CLUES = names("to axis axes perm keepdims noop_with_empty_axes auto_pad mode")
_TABLES = names("Gather GatherND GatherElements Slice")
_WEIGHTED = names("Conv ConvTranspose FusedConv MatMul FusedMatMul Gemm FusedGemm BatchNormalization LSTM GRU RNN")

# Floats just past what each integer type and float16 can hold.
_PAST_ENDS = (200.0, 300.0, 2049.0, 7e4, 3e9)

Number = int | float


@dataclass(frozen=True)
class Clues:
    """Each has the most telling first."""

    numbers: tuple[Number, ...] = ()
    sizes: tuple[int, ...] = ()
    texts: tuple[bytes, ...] = ()
    # Constants that hold a value for each column, or a whole vocabulary.
    arrays: tuple[Array, ...] = ()
    # Whether the source tests for NaN or infinity. Only then are they ordinary operands.
    nan: bool = False


def unshared(
    source: Counterpart, ours: Sequence[Node], file: Counterpart, theirs: Sequence[Node]
) -> tuple[list[Node], list[Node]]:
    """Each side's nodes, those in bodies included, that have no like on the other."""

    def beyond(side: Counterpart, nodes: Sequence[Node], other: Counterpart, others: Sequence[Node]) -> list[Node]:
        likes = collections.defaultdict(list)
        for node in side.flat(nodes):
            likes[side.local_key(node)].append(node)
        for node in other.flat(others):
            if found := likes.get(other.local_key(node)):
                # Among several alike, names are the only hint of which one is left over.
                found.remove(next((like for like in found if like.name == node.name), found[0]))
        left = {node for found in likes.values() for node in found}
        return [node for node in side.flat(nodes) if node in left]

    return beyond(source, ours, file, theirs), beyond(file, theirs, source, ours)


def _constants(side: Counterpart, nodes: Sequence[Node]) -> Iterator[tuple[Node, Array]]:
    """A Reshape's are left out: a size that is baked into one shows at any other size."""
    for node in (node for node in nodes if node.op not in _WEIGHTED and node.op != "Reshape"):
        attributes = [value for key, value in node.attrs.items() if key not in _NO_CLUES]
        for value in [*map(side.constant, side.operands(node)), *attributes]:
            if isinstance(value, np.ndarray | list | int | float | str) and (array := np.asarray(value)).size:
                is_text = array.dtype.kind in "SU" or isinstance(array.flat[0], str | bytes)
                if is_text or array.dtype.kind in "fiu":
                    yield node, as_strings(array) if is_text else array


def _changes(ours: Sequence[Array], theirs: Sequence[Array]) -> Iterator[Number | bytes]:
    """Where constants of one kind differ: the value between the two, both values, and the row."""
    for a, b in itertools.product(ours[: FEW * FEW], theirs[: FEW * FEW]):
        if a.dtype != b.dtype or a.ndim != b.ndim:
            continue
        if a.shape != b.shape:
            yield from np.setxor1d(a, b)[:MAX_PLACES].tolist() if a.ndim == 1 else ()
            continue
        places = np.flatnonzero(a != b)
        for place in places[:: len(places) // MAX_PLACES + 1]:
            x, y = a.item(place), b.item(place)
            if a.ndim < 2 or a.size <= MAX_LISTED:
                yield from (x, y) if a.dtype == object else ((x + y) / 2, x, y)
            if a.size > 1:
                yield int(place // (a.size // len(a)))


def _is_list(array: Array) -> bool:
    return array.size > 1 and (array.size <= MAX_LISTED or array.ndim == 1)


def _items(constants: Sequence[tuple[Node, Array]]) -> Iterator[Number | bytes]:
    """Single values and the heights of tables, and then what longer lists hold."""
    for node, array in constants:
        yield from [len(array)] if node.op in _TABLES and array.ndim and len(array) > FEW else ()
        yield from array.ravel().tolist() if array.size <= FEW else ()
    for _, array in constants:
        yield from array.ravel().tolist() if FEW < array.size <= MAX_LISTED else ()


def _sizes(numbers: Sequence[Number], changed: Sequence[Array], on_sizes: bool) -> tuple[int, ...]:
    """A float is a length only among nodes that work `on_sizes`. A baked-in shape is an axis of a constant."""
    lengths = [abs(number) for number in numbers[: FEW * MAX_PLACES] if on_sizes or isinstance(number, int)]
    lengths += [size for array in changed if array.size > FEW for size in array.shape]
    return tuple(dict.fromkeys(int(n) for n in lengths if FEW <= n <= MAX_LENGTH and n == int(n)))[:MAX_PLACES]


def read_clues(
    source: Counterpart, ours: Sequence[Node], file: Counterpart, theirs: Sequence[Node], nan: bool
) -> Clues:
    own, other = unshared(source, ours, file, theirs)
    first, second = list(_constants(source, own)), list(_constants(file, other))
    every = [*first, *second, *_constants(source, [node for node in source.flat(ours) if node not in own])]
    before, after = ([array for _, array in side] for side in (first, second))
    casts = any(node.op == "Cast" for node in (*own, *other))
    found = dict.fromkeys([*_changes(before, after), *_items(every), *_PAST_ENDS * casts])
    numbers = tuple(item for item in found if not isinstance(item, bytes) and math.isfinite(item))
    return Clues(
        numbers,
        _sizes(numbers, before + after, not source.graph.varying.issuperset(node.outputs[0] for node in ours)),
        tuple(item for item in found if isinstance(item, bytes)),
        tuple(filter(_is_list, (array for _, array in every)))[:MAX_PLACES],
        nan,
    )
