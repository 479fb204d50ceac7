"""Pair two tensors by their values on the probes, allowing for layout."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from xrt.core.tensors import Array, dtype_name, is_float, largest
from xrt.graphs.align import sample_of

# A pair is only a proposal, which the test of its region confirms. So this is far above a deep model's rounding.
NEAR = 1e-3
MAX_RANK = 6

# For each axis of the file's tensor, the source's axis, or None for an added axis of one.
Axes = tuple[int | None, ...]


@dataclass(frozen=True)
class Link:
    """The file's tensor stands for the source's. Without `axes` they are laid out alike."""

    source: str
    file: str
    axes: Axes | None = None

    def laid_out(self, array: Array) -> Array:
        """The source's value in the file's layout. One that does not fit is left as it is."""
        kept = [axis for axis in self.axes or () if axis is not None]
        dropped = [axis for axis in range(array.ndim) if axis not in kept]
        if self.axes is None or max(kept, default=-1) >= array.ndim or any(array.shape[a] != 1 for a in dropped):
            return array
        return array.transpose(kept + dropped).reshape([1 if a is None else array.shape[a] for a in self.axes])


def _extents(arrays: Sequence[Array]) -> list[tuple[int, ...]]:
    """For each axis, its size on every probe."""
    return list(zip(*(array.shape for array in arrays)))


def layouts(ours: Sequence[Array], theirs: Sequence[Array]) -> Iterator[Axes | None]:
    """The layouts that give the right shape on every probe."""
    before, after, unit = _extents(ours), _extents(theirs), (1,) * len(ours)
    if before == after:
        yield None
    solid = [axis for axis, size in enumerate(before) if size != unit]
    wanted = [size for size in after if size != unit]
    for order in itertools.permutations(solid) if len(wanted) == len(solid) <= MAX_RANK else ():
        if [before[axis] for axis in order] == wanted and (before != after or list(order) != solid):
            axes = iter(order)
            yield tuple(None if size == unit else next(axes) for size in after)


def _near(actual: Array, wanted: Array) -> bool:
    if not is_float(dtype_name(wanted)) or actual.shape != wanted.shape:
        return bool(np.array_equal(actual, wanted))
    picks = sample_of(wanted.size)
    ours, theirs = (array.flat[picks].astype(np.float64) for array in (wanted, actual))
    # The typical magnitude, as a masked score would make everything else look alike.
    typical = largest(np.median(np.abs(ours[ours != 0]))) if ours.any() else 0.0
    return bool(np.allclose(theirs, ours, NEAR, NEAR * typical, equal_nan=True))


def gist_of(array: Array) -> tuple[float, float, float]:
    """The mean, the mean magnitude and how far those can be from a near tensor's, in any layout."""
    if not is_float(dtype_name(array)) or not array.size:
        return 0.0, 0.0, 0.0
    values = np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0)
    return float(values.mean()), float(np.abs(values).mean()), 3 * NEAR * largest(values)


def by_value(source: str, ours: Sequence[Array], file: str, theirs: Sequence[Array]) -> Link | None:
    if ours[0].dtype == theirs[0].dtype:
        for axes in layouts(ours, theirs):
            link = Link(source, file, axes)
            if all(_near(actual, link.laid_out(wanted)) for wanted, actual in zip(ours, theirs)):
                return link
    return None


def is_telling(values: Sequence[Array]) -> bool:
    """A tensor of one repeated value would match anything like it."""
    first = next((array.flat[0] for array in values if array.size), None)
    return any((array != first).any() for array in values)
