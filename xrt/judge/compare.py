"""Compare one output with its reference, given an allowance."""

import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from xrt.core import spill
from xrt.core.cases import shape_text
from xrt.core.tensors import STRING, Array, dtype_name, is_inexact, real
from xrt.core.wording import number
from xrt.judge.noise import Allowance


@dataclass(frozen=True)
class Deviation:
    """The element furthest from the reference. A score above 1 is outside its allowance."""

    score: float
    index: tuple[int, ...] = ()
    expected: float | str | None = None
    actual: float | str | None = None
    error: float | None = None
    allowed: float | None = None
    wrong: int = 0
    wrong_rows: int = 0
    unjudged: int = 0
    # Every wrong element is NaN or infinite on one side.
    only_non_finite: bool = False
    # Set when the two could not be compared element by element.
    misfit: str | None = None

    @property
    def agrees(self) -> bool:
        return self.score <= 1

    def __str__(self) -> str:
        if self.misfit:
            return self.misfit
        at = f" at {list(self.index)}" if self.index else ""
        return f"{number(self.actual, self.expected)}{at}, where the source gives {number(self.expected, self.actual)}"


def rows_of(mask: Array) -> int:
    """How many rows, along the first axis, hold a true element."""
    return int(mask.reshape(mask.shape[0], -1).any(1).sum()) if mask.ndim and mask.size else int(mask.any())


def _item(value: object) -> float | str:
    return value.decode(errors="replace") if isinstance(value, bytes) else float(value)  # type: ignore[arg-type]


def deviation(actual: Array | None, reference: Array, allowance: Allowance) -> Deviation:
    if allowance.unstable:
        return Deviation(0.0, unjudged=reference.size)
    if not isinstance(actual, np.ndarray):
        return Deviation(math.inf, misfit="no tensor")
    if actual.shape != reference.shape:
        return Deviation(math.inf, misfit=f"shape {shape_text(actual.shape)}, not {shape_text(reference.shape)}")
    kinds = [(dtype_name(array) == STRING, array.dtype.kind == "c") for array in (actual, reference)]
    if kinds[0] != kinds[1]:
        return Deviation(math.inf, misfit=f"type {dtype_name(actual)}, not {dtype_name(reference)}")
    if not reference.size:
        return Deviation(0.0)
    if spill.is_large(reference):
        return _in_blocks(actual, reference, allowance)
    return _compared(actual, reference, allowance)[0]


def _in_blocks(actual: Array, reference: Array, allowance: Allowance) -> Deviation:
    found, start, rows = [], 0, np.zeros(len(reference), bool)
    for want, got, amount, unjudged in spill.blocks(reference, actual, allowance.amount, allowance.unjudged):
        part, wrong = _compared(got, want, Allowance(amount, unjudged))
        rows[(start + np.flatnonzero(wrong)) // (reference.size // len(reference))] = True
        found.append((part, start + part.index[0]))
        start += want.size
    worst, at = max(found, key=lambda each: each[0].score)
    failing = [part for part, _ in found if part.wrong]
    return dataclasses.replace(
        worst,
        index=tuple(map(int, np.unravel_index(at, reference.shape))),
        wrong=sum(part.wrong for part in failing),
        wrong_rows=int(rows.sum()),
        unjudged=sum(part.unjudged for part, _ in found),
        only_non_finite=bool(failing) and all(part.only_non_finite for part in failing),
    )


def _compared(actual: Array, reference: Array, allowance: Allowance) -> tuple[Deviation, Array]:
    """With the mask of the wrong elements."""
    if is_inexact(dtype_name(reference)):
        got, want = real(actual), real(reference)
        finite = np.isfinite(got) & np.isfinite(want)
        with np.errstate(all="ignore"):
            errors = np.abs(got - want)
            if not finite.all():
                same = (got == want) | (np.isnan(got) & np.isnan(want))
                errors = np.where(same, 0.0, np.where(finite, errors, np.inf))
            scores = np.where(errors > 0, errors / allowance.amount, 0.0)
    else:
        got, want, finite = actual, reference, np.ones(reference.shape, bool)
        errors = scores = np.where(actual != reference, np.inf, 0.0)
    skipped = int(np.count_nonzero(allowance.unjudged))
    scores = np.where(allowance.unjudged, 0.0, scores)
    index = tuple(int(i) for i in np.unravel_index(scores.argmax(), scores.shape))
    wrong = scores > 1
    exact = not is_inexact(dtype_name(reference))
    found = Deviation(
        score=float(scores[index]),
        index=index,
        expected=_item(want[index]),
        actual=_item(got[index]),
        error=None if exact or allowance.unjudged[index] else float(errors[index]),
        allowed=None if exact else float(allowance.amount[index]),
        wrong=int(wrong.sum()),
        wrong_rows=rows_of(wrong),
        unjudged=skipped,
        only_non_finite=bool(wrong.any() and not (wrong & finite).any()),
    )
    return found, wrong


def cosine(pairs: Iterable[tuple[Array, Array]]) -> float | None:
    """Between all the first arrays, end to end, and all the second."""
    sums = np.zeros(3)
    with np.errstate(all="ignore"):
        for got, want in (map(np.ravel, map(real, parts)) for pair in pairs for parts in spill.blocks(*pair)):
            sums += got @ want, got @ got, want @ want
        value = sums[0] / (np.sqrt(sums[1]) * np.sqrt(sums[2]))
    return float(value) if np.isfinite(value) else None
