"""The values that random draws never hit: edges and sentinels, an integer type's whole range, and empty rows."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

from xrt.cases.domains import Domain
from xrt.cases.landmarks import Edge
from xrt.core.tensors import STRING, Array, Tensors, float_format, integer_limits, is_integer, numpy_dtype

# A neighbour is this share of an edge away from it, which rounding cannot cross.
_NEAR = 1e-3
# Further edges stand for infinity, and nearer ones for zero.
_FARTHEST, _NEAREST = 1e18, 1e-18


def around(edges: Collection[Edge], dtype: str) -> Array:
    """Sorted values of this type on each edge, on either side of it, between two edges and beyond them all."""
    usable = [e for e in edges if e.value == 0 or _NEAREST < abs(e.value) < _FARTHEST]
    steps = np.unique([edge.value for edge in usable if not edge.sentinel])
    whole = is_integer(dtype)
    near = 1 if whole else np.where(steps, np.abs(steps), 1) * max(_NEAR, 4 * float_format(dtype)[0])
    ends = np.concatenate([steps[:1], steps[-1:]])
    on = [edge.value for edge in usable if edge.exact]
    values = np.concatenate([on, steps - near, steps + near, (steps[1:] + steps[:-1]) / 2, 1.5 * ends, 10 * ends])
    if whole:
        limits = integer_limits(dtype)
        values = np.rint(values[(limits.min <= values) & (values < limits.max + 1.0)])
    with np.errstate(over="ignore"):
        typed = np.unique(values).astype(numpy_dtype(dtype))
    return np.asarray(typed[np.isfinite(typed)])


def whole_range(like: Array, rng: np.random.Generator, bits: int = 64) -> Array:
    """Positive integers of every length that the type holds, up to `bits`."""
    dtype, shape = like.dtype, like.shape
    top = min(int(integer_limits(dtype).max), 2**bits - 1)
    values = rng.integers(top // 2, top, shape, np.uint64, endpoint=True)
    shifts = rng.integers(top.bit_length(), size=shape).astype(np.uint64)
    if shifts.ndim:
        shifts[::2] = 0
    return np.asarray(values >> shifts).astype(dtype)


def spread(pool: Array, ordinary: Array, rng: np.random.Generator) -> Array:
    """Rows like `ordinary` that hold the sorted `pool`.

    Each row gets neighbouring values only, or a large one would drown what a small one shows. The first half of the
    rows is filled with them, so that every column meets every value, and the second has them in one place or a few.
    """
    rows = ordinary.reshape(len(ordinary), -1).copy()
    filled = (len(rows) + 1) // 2
    for index, row in enumerate(rows):
        start = index % filled * pool.size // filled
        own = pool[start : max(start + 1, (index % filled + 1) * pool.size // filled)]
        if index < filled:
            places = np.arange(row.size)
        else:
            places = (index + rng.permutation(row.size)[: row.size // 4] if index % 2 else np.array([index])) % row.size
        row[places] = np.resize(rng.permutation(own), places.size)
    return rows.reshape(ordinary.shape)


def in_columns(value: float, columns: slice, ordinary: Array) -> Array:
    rows = ordinary.reshape(len(ordinary), -1).copy()
    rows[:, columns] = value
    return rows.reshape(ordinary.shape)


def blanks(feeds: Tensors, domains: Mapping[str, Domain]) -> dict[str, Array]:
    """For each input that can be empty, what it then holds: padding, zeros or no text."""
    found: dict[str, Array] = {}
    for name, array in feeds.items():
        domain = domains[name]
        if array.dtype == numpy_dtype(STRING):
            found |= {name: np.full_like(array, b"")} if domain.kind == "words" else {}
        elif domain.kind == "length" or (domain.kind != "fixed" and domain.low <= 0 <= domain.high):
            found[name] = np.zeros_like(array)
    return found
