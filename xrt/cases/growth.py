"""Try other sizes, one axis at a time: odd ones, short and long ones, those past each landmark, and a large batch."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from xrt.cases.casebook import OUTPUT_WORK
from xrt.cases.extras import Extras
from xrt.cases.generate import Sizes
from xrt.core.cases import Port
from xrt.workers.observe import STEP_WORK

# Odd, and just past the powers of two at which text is cut and work is split. Some models take only even sizes.
_LONG, _BATCHES = (1031, 1024, 521, 263, 256, 131, 67), (263, 67)
_MOST_LANDMARKS, _MOST_REJECTIONS, _MOST_ELEMENTS = 4, 12, 2**21

Axes = frozenset[tuple[str, int]]


def free_axes(ports: Sequence[Port], sizes: Sizes, pinned: Sizes) -> dict[int, Axes]:
    """The dynamic axes other than the batch, by their size. Those that began alike may have to stay so."""
    found: dict[int, Axes] = {}
    for port in ports:
        declared = pinned.get(port.name, port.shape)
        for axis, size in enumerate(sizes[port.name]):
            if size and (declared is None or declared[axis] is None):
                found[size] = found.get(size, frozenset()) | {(port.name, axis)}
    return found


def resized(sizes: Sizes, axes: Collection[tuple[str, int]], size: int) -> Sizes:
    return {
        name: tuple(size if (name, axis) in axes else old for axis, old in enumerate(shape))
        for name, shape in sizes.items()
    }


def elements(sizes: Sizes) -> int:
    return sum(math.prod(size or 1 for size in shape) for shape in sizes.values())


def lengths(start: int, shared: Collection[int], disputed: Collection[int]) -> Iterator[Sequence[int]]:
    """Sizes for one axis, most telling first. Each comes with those to fall back on, if too costly or rejected.

    `disputed` are the landmarks that only one of two graphs has.
    """
    marks = sorted({*shared, *disputed}, reverse=True)
    # One more element may not change a maximum, so the longest goes well past the last landmark.
    past = {size for mark in marks for size in (2 * mark + 1, mark + 1, mark)}
    yield from ((mark + 1, mark) for mark in sorted(disputed)[:_MOST_LANDMARKS])
    yield sorted((size for size in {*past, *_LONG, 4 * start + 1} if size > start), reverse=True)
    yield 1, 2, 3
    yield from ((mark + step,) for mark in marks[:_MOST_LANDMARKS] for step in (0, 1))


def _costs(survey: Mapping[str, Any]) -> dict[str, float]:
    works = {f"{op} itself": work for op, work in survey["work"].items()}
    costs = {op: STEP_WORK * count for op, count in survey["steps"].items()} | works
    return costs | {"": 1 + OUTPUT_WORK * sum(np.size(output) for output in survey["outputs"].values())}


@dataclass(frozen=True)
class Growth:
    """Each op's cost at two sizes of one axis, from which its cost at any size follows: attention's is a square."""

    sizes: tuple[int, int]
    costs: tuple[Mapping[str, float], Mapping[str, float]]

    def cost(self, size: int) -> float:
        (first, second), total = self.sizes, 0.0
        for op, cost in self.costs[1].items():
            power = round(math.log(cost / self.costs[0].get(op, cost), second / first))
            total += cost * (size / second) ** min(max(power, 0), 3)
        return total


class _Axis:
    def __init__(self, extras: Extras, start: int, axes: Axes, share: float) -> None:
        self._extras, self._start, self._axes = extras, start, axes
        self._floor = extras.left - share
        self._tried, self._rejected = {start}, set[int]()

    def add(self, shared: Collection[int], disputed: Collection[int]) -> None:
        if (growth := self._measure()) is None:
            return
        for choices in lengths(self._start, shared, disputed):
            for size in choices:
                if size in self._tried or self._try(size, growth.cost(size) * self._extras.book.calls):
                    break

    def _measure(self) -> Growth | None:
        """The first size has the other parity, which shows padding that was worked out for one size."""
        extras, start = self._extras, self._start
        other = 1 - start % 2
        for size in (2 * start + other, 2 * start, start // 2 - start // 2 % 2 + other):
            if size and self._try(size, (extras.fixed_work + extras.row_work) * size / start):
                extras.left -= extras.fixed_work / 2
                survey = extras.book.look(extras.ordinary(1, resized(extras.sizes, self._axes, size)))
                return (survey and Growth((start, size), (_costs(extras.plain), _costs(survey)))) or None
        return None

    def _try(self, size: int, cost: float) -> bool:
        extras, sizes = self._extras, resized(self._extras.sizes, self._axes, size)
        spare = extras.left - self._floor
        if size in self._rejected or len(self._rejected) > _MOST_REJECTIONS:
            return False
        if cost > spare * 0.8 or elements(sizes) > _MOST_ELEMENTS:
            return False
        rows = 2 if extras.batched and 8 * cost < spare else 1
        calls = [extras.ordinary(rows, sizes) for _ in range(extras.book.calls)]
        # A short input may leave nothing to compute on, which runtimes need not accept.
        usable = size > self._start or (extras.answered(calls[0]) is not None and extras.is_defined(calls[0]))
        if usable and extras.add(f"of size {size}", calls):
            extras.left -= rows * cost
            self._tried.add(size)
            return True
        self._rejected.add(size)
        return False


def add_sizes(
    extras: Extras, ports: Sequence[Port], pinned: Sizes, shared: Collection[int], disputed: Collection[int]
) -> None:
    groups = free_axes(ports, extras.sizes, pinned)
    for index, (start, axes) in enumerate(groups.items()):
        _Axis(extras, start, axes, extras.left / (len(groups) - index)).add(shared, disputed)
    for start, axes in groups.items():
        _add_uneven(extras, ports, start, axes)
    if extras.batched:
        _add_batch(extras, {*shared, *disputed})


def _add_uneven(extras: Extras, ports: Sequence[Port], start: int, axes: Axes) -> None:
    """A question and its passage need not be equally long, as ids and their mask must."""
    own = dict(sorted(axes))
    symbols = [port.symbols[own[port.name]] for port in ports if port.name in own and port.symbols]
    masked = any(extras.book.work.domains[name].kind == "mask" for name in own)
    if len(own) > 1 and not masked and len(set(symbols)) == len(symbols) and extras.affordable(2) == 2:
        sizes = resized(extras.sizes, [axis for axis in axes if axis[0] == min(own)], start + 7)
        extras.add("uneven sizes", [extras.ordinary(2, sizes) for _ in range(extras.book.calls)])


def _add_batch(extras: Extras, marks: Collection[int]) -> None:
    largest = max(len(case.feeds[extras.batched[0]]) for case in extras.book.work.cases)
    for rows in sorted({*_BATCHES, *(mark + 1 for mark in marks if 16 <= mark <= 4096)}, reverse=True):
        cost = extras.fixed_work + rows * extras.row_work
        if rows > largest and cost <= extras.left and rows * elements(extras.sizes) <= _MOST_ELEMENTS:
            extras.left -= cost
            if extras.add("a large batch", [extras.ordinary(rows) for _ in range(extras.book.calls)]):
                return
