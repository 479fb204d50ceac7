"""Compare one output with its reference, given an allowance."""

import math
from dataclasses import dataclass

import numpy as np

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
    if is_inexact(dtype_name(reference)):
        got, want = real(actual), real(reference)
        finite = np.isfinite(got) & np.isfinite(want)
        with np.errstate(all="ignore"):
            errors = np.where(finite, np.abs(got - want), np.inf)
            errors = np.where((got == want) | (np.isnan(got) & np.isnan(want)), 0.0, errors)
            scores = np.where(errors > 0, errors / allowance.amount, 0.0)
    else:
        got, want, finite = actual, reference, np.ones(reference.shape, bool)
        errors = scores = np.where(actual != reference, np.inf, 0.0)
    skipped = int(np.count_nonzero(allowance.unjudged))
    scores = np.where(allowance.unjudged, 0.0, scores)
    index = tuple(int(i) for i in np.unravel_index(scores.argmax(), scores.shape))
    wrong = scores > 1
    exact = not is_inexact(dtype_name(reference))
    return Deviation(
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


def cosine(actual: Array, reference: Array) -> float | None:
    got, want = real(actual).ravel(), real(reference).ravel()
    with np.errstate(all="ignore"):
        value = got @ want / (np.linalg.norm(got) * np.linalg.norm(want))
    return float(value) if np.isfinite(value) else None
