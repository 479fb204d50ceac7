"""Admit aimed inputs as cases: those that the source answers in earnest, for as long as a budget of work lasts."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from xrt.cases import landmarks
from xrt.cases.casebook import Casebook
from xrt.cases.generate import NORMAL, UNIT, Sizes, with_batch
from xrt.core.cases import Case, shape_text
from xrt.core.tensors import Array, Tensors, dtype_name, is_float
from xrt.graphs.graph import Graph

Feeds = dict[str, Array]
# The most rows for one input's values, and the most calls where it has no batch.
_MOST_ROWS, _MOST_CALLS = 128, 16


class Extras:
    """`sizes` are known to work, and `plain` is the survey of one ordinary row of them."""

    def __init__(self, graph: Graph, book: Casebook, sizes: Sizes, plain: Mapping[str, Any], budget: float) -> None:
        self.book, self.plain, self.left = book, plain, budget
        # Where the first axis is a signal, it is a length like any other.
        self.sizes: Sizes = sizes if book.least_batch == 1 else with_batch(sizes, book.least_batch)
        self.batched = [name for name, shape in self.sizes.items() if shape[:1] == (None,)]
        self.row_work = max(book.row_work, 1) * book.least_batch
        self.fixed_work = book.fixed_work
        self._style = replace(UNIT if any(case.extreme for case in book.work.cases) else NORMAL, filled=True)
        self._excused = {*plain["undefined"], *landmarks.guarded(graph)}
        # Minus infinity is an ordinary masked logit only in a model that always gives some.
        self._masks = any(np.isneginf(array).any() for array in _floats(plain["outputs"]))

    def ordinary(self, rows: int, sizes: Sizes | None = None) -> Feeds:
        return self.book.generator.draw(with_batch(sizes or self.sizes, rows), self._style)

    def affordable(self, rows: int) -> int:
        """How many of these rows one step may have, leaving most of the budget to the others."""
        if self.left < self.fixed_work + self.row_work:
            return 0
        each = self.row_work + (0 if self.batched else self.fixed_work)
        return int(min(rows, _MOST_ROWS, max(1, self.left / 4 // each)))

    def varied(self, name: str, rows: int, change: Callable[[Array], Array]) -> Iterator[Feeds]:
        """Ordinary inputs, with the rows of `name` changed. An input with no batch takes one call for each row."""
        if not (rows := self.affordable(rows)):
            return
        if name in self.batched:
            feeds = self.ordinary(rows)
            yield feeds | {name: change(feeds[name])}
        else:
            calls = [self.ordinary(1) for _ in range(min(rows, _MOST_CALLS))]
            changed = change(np.stack([feeds[name] for feeds in calls]))
            yield from (feeds | {name: np.asarray(row)} for feeds, row in zip(calls, changed))

    def offer(self, label: str, offered: Iterable[Feeds], guessed: bool = False, excused: Collection[str] = ()) -> None:
        """Inputs that differ only in their rows share a case. Nothing vouches for the scale of `guessed` ones."""
        groups: list[list[Feeds]] = []
        for feeds in offered:
            if self.left <= 0:
                break
            self.left -= self._rows(feeds) * self.row_work
            if (kept := self.answered(feeds)) is None:
                continue
            if groups and self._joinable(groups[-1][0], kept):
                groups[-1].append(kept)
            else:
                groups.append([kept])
                self.left -= self.fixed_work
        for group in groups:
            if not self.is_defined(self.joined(group), excused):
                parts = group if len(group) > 1 else self._quarters(group[0])
                group = [feeds for feeds in parts if self.is_defined(feeds, excused)]
            if group:
                self.add(label, (self.joined(group),) * self.book.calls, guessed)

    def add(self, label: str, calls: Sequence[Tensors], guessed: bool = False) -> Case | None:
        sized = shape_text(max((array.shape for array in calls[0].values()), key=math.prod, default=()))
        case = self.book.add(
            Case(f"{next(self.book.numbers)}: {label}, shape {sized}", tuple(calls), stretched=guessed)
        )
        if case and case.extreme:
            del self.book.work.reference[case]
            return None
        return case

    def answered(self, feeds: Feeds) -> Feeds | None:
        """These inputs, less the rows on which the source gives NaN or overflows."""
        if (outputs := self.book.answer(Case("aimed", (feeds,) * self.book.calls))) is None:
            return None
        broken = [np.isnan(a) | np.isposinf(a) if self._masks else ~np.isfinite(a) for a in _floats(outputs)]
        if not (broken := [mask for mask in broken if mask.any()]):
            return feeds
        rows = self._rows(feeds)
        if not self.batched or any(mask.shape[:1] != (rows,) for mask in broken):
            return None
        sound = ~np.any([mask.reshape(rows, -1).any(1) for mask in broken], 0)
        return feeds | {name: feeds[name][sound] for name in self.batched} if sound.any() else None

    def is_defined(self, feeds: Tensors, excused: Collection[str] = ()) -> bool:
        """Whether no node on the way but the `excused` meets operands on which runtimes may honestly differ."""
        survey = self.book.look(feeds)
        if survey is None or not self._excused.union(excused).issuperset(survey["undefined"]):
            return False
        if not set(self.plain["empty"]).issuperset(survey["empty"]):
            return False
        self.book.work.coverage.add(survey)
        return True

    def joined(self, group: Sequence[Tensors]) -> Feeds:
        return {**group[0], **{name: np.concatenate([feeds[name] for feeds in group]) for name in self.batched}}

    def _quarters(self, feeds: Feeds) -> list[Feeds]:
        """Rows hold their values in order, so a part may be free of the one that spoils the whole."""
        parts = np.array_split(np.arange(rows := self._rows(feeds)), 4)
        return [feeds | {name: feeds[name][part] for name in self.batched} for part in parts if 0 < part.size < rows]

    def _joinable(self, first: Tensors, second: Tensors) -> bool:
        shared = (name for name in first if name not in self.batched)
        return bool(self.batched) and all(np.array_equal(first[name], second[name]) for name in shared)

    def _rows(self, feeds: Tensors) -> int:
        return len(feeds[self.batched[0]]) if self.batched else 1


def _floats(outputs: Mapping[str, Array | None]) -> list[Array]:
    return [array for array in outputs.values() if isinstance(array, np.ndarray) and is_float(dtype_name(array))]
