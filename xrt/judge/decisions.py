"""Count the decisions that differ between a target's outputs and the reference's."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from xrt.core.cases import output_of
from xrt.core.tensors import Array, Tensors, dtype_name, is_float, is_inexact, real
from xrt.judge.invariants import Invariant


@dataclass(frozen=True)
class Flips:
    flipped: int
    total: int
    # Some output was taken for class scores by its shape alone.
    assumed: bool

    def __str__(self) -> str:
        condition = ", if a row's largest value is its decision" if self.assumed else ""
        return f"{self.flipped:,} of {self.total:,} decisions flip{condition}"


def _is_ranked(arrays: Iterable[Array]) -> bool:
    """The scores of a top-k are sorted, so the first wins whichever items they belong to."""
    return all(a.ndim > 1 and a.shape[-1] > 1 and not (np.diff(real(a)) > 0).any() for a in arrays)


def _is_assumed(arrays: Sequence[Array], facts: Collection[str]) -> bool | None:
    """Whether it is only assumed that a user acts on this output. None for one that is no decision."""
    array = arrays[0]
    if not is_inexact(dtype_name(array)) or "sum" in facts:
        return False
    if array.ndim < 2 or array.shape[-1] < 2:
        return False if "range" in facts else None
    scores = is_float(dtype_name(array)) and ("range" in facts or array.ndim == 2) and "norm" not in facts
    return True if scores and not _is_ranked(arrays) else None


def _flipped(actual: Array, expected: Array) -> Array:
    """A label, an index or a text decides by itself, a row of scores by its largest, and a probability by one half."""
    if not is_float(dtype_name(expected)):
        return np.asarray(actual != expected)
    got, want = real(actual), real(expected)
    lost = np.isnan(got) != np.isnan(want)
    if want.ndim > 1 and want.shape[-1] > 1:
        return np.asarray((got.argmax(-1) != want.argmax(-1)) | lost.any(-1))
    return np.asarray(((got > 0.5) != (want > 0.5)) | lost)


def marks(actual: Tensors, expected: Tensors, deciding: Collection[str]) -> list[Array]:
    """For one case, whether each decision flips. Beside labels or indices, a row is one decision over all outputs."""
    keys = [key for key in expected if output_of(key) in deciding and key in actual and expected[key].size]
    found = [
        _flipped(actual[key], expected[key])
        if np.shape(actual[key]) == expected[key].shape
        else np.ones(expected[key].shape[:1], bool)
        for key in keys
    ]
    if all(is_float(dtype_name(expected[key])) for key in keys):
        return found
    rows: dict[tuple[str, int], Array] = {}
    for key, mark in zip(keys, found):
        each = np.asarray(mark.reshape(len(mark) if mark.ndim else 1, -1).any(1))
        place = (key.removeprefix(output_of(key)), len(each))
        rows[place] = rows.get(place, each) | each
    return list(rows.values())


def kinds(cases: Iterable[Tensors], invariants: Collection[Invariant]) -> dict[str, bool | None]:
    facts = [i for i in invariants if i.kind != "range" or (i.low, i.high) == (0, 1)]
    arrays: dict[str, list[Array]] = {}
    for outputs in cases:
        for key, array in outputs.items():
            arrays.setdefault(output_of(key), []).append(array)
    return {name: _is_assumed(arrays[name], {i.kind for i in facts if i.output == name}) for name in arrays}


def flips(pairs: Sequence[tuple[Tensors, Tensors]], invariants: Collection[Invariant]) -> Flips | None:
    """`pairs` holds a target's outputs and the reference's, for each case. None if no output is a decision."""
    assumed = kinds((expected for _, expected in pairs), invariants)
    deciding = [name for name, each in assumed.items() if each is not None]
    found = [mark for actual, expected in pairs for mark in marks(actual, expected, deciding)]
    total = sum(mark.size for mark in found)
    return Flips(sum(int(mark.sum()) for mark in found), total, any(assumed.values())) if total else None
