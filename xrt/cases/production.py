"""Aim cases at what production sends and random draws miss: special values, other sizes and long runs."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from xrt.cases import crossings, growth, landmarks, values
from xrt.cases.domains import Domain
from xrt.cases.extras import Extras, Feeds
from xrt.cases.generate import Sizes
from xrt.cases.landmarks import Edge
from xrt.core.cases import Port
from xrt.core.errors import Stopped
from xrt.core.tensors import Array, Tensors, is_float, is_integer
from xrt.graphs.graph import REARRANGEMENTS, Graph

_MOST_THRESHOLDS, _MOST_COLUMNS = 4, 64
_LEAST_CALLS, _MOST_CALLS = 12, 1100
# An input that sets a size is never given more than this.
_HARMLESS = 1024
# Enough for today's date in milliseconds.
_QUANTITY_BITS = 41
_PADDING = REARRANGEMENTS | {"Pad"}


@dataclass(frozen=True)
class Counterpart:
    """A file from elsewhere that is held against the source. `inputs` has its name for each of the source's."""

    graph: Graph
    inputs: Mapping[str, str]
    # It is in a coarser type, so its constants are those of the conversion, and large values may overflow in it.
    converted: bool = False


def add_cases(extras: Extras, graph: Graph, ports: Sequence[Port], pinned: Sizes, file: Counterpart | None) -> None:
    """The cheap and the telling come first, as the budget may not last."""
    converted = file is not None and file.converted
    file = None if converted else file
    inputs = _numeric_inputs(extras, graph, ports)
    _add_values(extras, graph, inputs, file, converted)
    marks = landmarks.sizes(graph)
    others = landmarks.sizes(file.graph) if file else marks
    if extras.book.calls > 1:
        _add_long_run(extras, marks | others)
    floats = [each for each in inputs if is_float(each.port.dtype) and each.domain.kind in ("any", "range")]
    if not converted:
        extras.offer("past a far clamp", _past_clamps(extras, floats), guessed=True)
    extras.offer("below zero", _below_zero(extras, graph, floats), guessed=True)
    extras.offer("beside a threshold", _crossings(extras, graph, floats))
    growth.add_sizes(extras, ports, pinned, marks & others, marks ^ others)


def _numeric_inputs(extras: Extras, graph: Graph, ports: Sequence[Port]) -> list[_Input]:
    domains, edges = extras.book.work.domains, landmarks.edges(graph)
    return [
        _Input(extras, port, domains[port.name], edges[port.name], graph)
        for port in ports
        if domains[port.name].kind not in ("fixed", "mask", "length") and 0 not in extras.sizes[port.name]
        if is_float(port.dtype) or is_integer(port.dtype)
    ]


def _add_values(
    extras: Extras, graph: Graph, inputs: Sequence[_Input], file: Counterpart | None, converted: bool
) -> None:
    def of_each(aim: Callable[[_Input], Iterator[Feeds]]) -> Iterator[Feeds]:
        return itertools.chain.from_iterable(map(aim, inputs))

    extras.offer("NaN or infinity", of_each(_Input.missing))
    extras.offer("at its edges", of_each(_Input.on_edges), guessed=converted)
    if file:
        edges = landmarks.edges(file.graph)
        theirs = {ours: edges.get(name, set()) for ours, name in file.inputs.items()}
        between = of_each(lambda each: each.between(theirs.get(each.port.name, set())))
        # Where the file provides for ids that a one-hot has no column for, it must give the source's zeros.
        one_hots = [node.name for node in graph.nodes if node.op == "OneHot"]
        extras.offer("at the file's edges", between, guessed=True, excused=one_hots)
    extras.offer("empty rows", _blank(extras))
    extras.offer("the whole range", of_each(_Input.whole_range), guessed=True)


@dataclass(frozen=True)
class _Input:
    """The special values of one numeric input. `edges` are the source's."""

    extras: Extras
    port: Port
    domain: Domain
    edges: set[Edge]
    graph: Graph

    @functools.cached_property
    def sets_a_size(self) -> bool:
        return landmarks.sets_a_size(self.graph, self.port.name)

    def missing(self) -> Iterator[Feeds]:
        """The NaN or infinity that the source tests for: everywhere, then by column, as it may guard only some."""
        name = self.port.name
        tested = np.unique([edge.value for edge in self.edges if not math.isfinite(edge.value)])
        width = math.prod(size or 1 for size in self.extras.sizes[name])
        step = self.extras.affordable(min(width, _MOST_COLUMNS)) if width > 1 else 0
        for columns in (slice(None), *(slice(first, None, step) for first in range(step))):
            for value in tested if is_float(self.port.dtype) and self.domain.origin != "--range" else ():
                yield from self.extras.varied(name, 1, functools.partial(values.in_columns, value, columns))

    def on_edges(self) -> Iterator[Feeds]:
        edges = self.edges - {Edge(0, sentinel=True)}  # padding, which other cases have
        if self.domain.kind == "index":
            edges.add(Edge(self.domain.high + 1, sentinel=True))
        if self.domain.kind == "words" and self.domain.values is not None:
            edges.update(Edge(key) for key in np.sort(self.domain.values)[-8:].tolist())
        return self._holding(values.around(edges, self.port.dtype), bounded=self.domain.origin == "--range")

    def between(self, theirs: set[Edge]) -> Iterator[Feeds]:
        both, own = (values.around(edges, self.port.dtype) for edges in (self.edges | theirs, self.edges))
        return self._holding(np.setdiff1d(both, own), bounded=self.domain.is_given)

    def _holding(self, pool: Array, bounded: bool) -> Iterator[Feeds]:
        """Values below, in and above the domain go apart, as the source may reject some."""
        pool = pool[np.abs(pool) <= _HARMLESS] if self.sets_a_size else pool
        parts = [(pool >= self.domain.low) & (pool <= self.domain.high)]
        parts += [] if bounded else [pool < self.domain.low, pool > self.domain.high]
        for part in (pool[chosen] for chosen in parts if chosen.any()):
            change = functools.partial(values.spread, part, rng=self.extras.book.generator.rng)
            yield from self.extras.varied(self.port.name, 2 * part.size, change)

    def whole_range(self) -> Iterator[Feeds]:
        extras, port = self.extras, self.port
        if not is_integer(port.dtype) or self.domain.kind == "range" or self.domain.is_given or self.sets_a_size:
            return
        # What is divided is a quantity and no id. A source that narrows its integers has no use for wider ones.
        divided = any(node.op == "FloorDiv" for node in self.graph.descendants([port.name]))
        for bits in (_QUANTITY_BITS if divided else 64, 31, 15):
            change = functools.partial(values.whole_range, bits=bits, rng=extras.book.generator.rng)
            drawn = list(extras.varied(port.name, 16, change))
            if not drawn or extras.answered(drawn[0]) is None:
                return
            if extras.is_defined(drawn[0]):
                signed = self.domain.kind == "any" and not port.dtype.startswith("u")
                yield from drawn
                yield from (feeds | {port.name: np.asarray(-feeds[port.name])} for feeds in drawn if signed)
                return


def _blank(extras: Extras) -> Iterator[Feeds]:
    """A row in which everything is empty, then one for each input alone."""
    if rows := extras.affordable(1 + len(extras.sizes)):
        feeds = extras.ordinary(1)
        blanks = values.blanks(feeds, extras.book.work.domains)
        alone = [{name: blank} for name, blank in blanks.items() if len(blanks) > 1]
        yield from (feeds | blank for blank in [blanks, *alone][:rows] if blank)


def _add_long_run(extras: Extras, marks: set[int]) -> None:
    """Enough calls to fill each window and come round each period twice."""
    each = (extras.fixed_work + extras.row_work) / extras.book.calls
    most = min(_MOST_CALLS, extras.left * 0.75 // each)
    wanted = {_LEAST_CALLS, 4 * _LEAST_CALLS, *(count for mark in marks for count in (mark, mark + 3, 2 * mark + 3))}
    for count in sorted((count for count in wanted if count <= most), reverse=True):  # the source may run out of room
        if extras.add(f"{count} calls", [extras.ordinary(1) for _ in range(count)]):
            extras.left -= count * each
            return


def _past_clamps(extras: Extras, inputs: Sequence[_Input]) -> Iterator[Feeds]:
    """Values of every magnitude up to the furthest clamp that nothing has reached, if they do reach one."""
    coverage = extras.book.work.coverage
    far = coverage.far_clamps()
    free = [each.port.name for each in inputs if far and not each.domain.known and not each.sets_a_size]
    if not free or not (rows := extras.affordable(64)):
        return
    feeds, top = extras.ordinary(rows), math.log(100 * max(far))
    for name in free:
        scales = np.exp(extras.book.generator.rng.uniform(0, top, feeds[name].shape))
        with np.errstate(over="ignore"):
            feeds[name] = np.asarray(feeds[name] * scales).astype(feeds[name].dtype)
    if (kept := extras.answered(feeds)) and extras.is_defined(kept) and len(coverage.far_clamps()) < len(far):
        yield kept


def _below_zero(extras: Extras, graph: Graph, inputs: Sequence[_Input]) -> Iterator[Feeds]:
    """What a maximum is padded with shows only in a window that holds nothing positive."""
    pooled = (graph.source_of(node.inputs[0], _PADDING) for node in graph.nodes if node.op.startswith("MaxPool"))
    free = [each.port.name for each in inputs if not each.domain.known and not each.domain.positive]
    if free and any(not (node and node.op.startswith("Relu")) for node in pooled) and extras.affordable(1):
        feeds = extras.ordinary(1)
        yield feeds | {name: -np.abs(feeds[name]) for name in free}


def _crossings(extras: Extras, graph: Graph, inputs: Sequence[_Input]) -> Iterator[Feeds]:
    free = [each.port.name for each in inputs if each.port.name in extras.batched]
    cost = (crossings.ROUNDS + 1) * (extras.fixed_work + crossings.POINTS * extras.row_work)
    for tensor, threshold in itertools.islice(crossings.thresholds(graph), _MOST_THRESHOLDS if free else 0):
        if 3 * cost > extras.left or extras.book.calls > 1:
            return
        extras.left -= cost
        starts = [case.feeds for case in extras.book.work.cases if not case.extreme and _fits(case.feeds, extras.sizes)]

        def run(feeds: Tensors, tensor: str = tensor) -> Array:
            return extras.book.tensors(feeds, [tensor])[tensor]

        with contextlib.suppress(Stopped):
            start = extras.joined([extras.ordinary(crossings.POINTS), *starts[:6]])
            yield from crossings.approach(run, threshold, start, extras.batched, free)


def _fits(feeds: Tensors, sizes: Sizes) -> bool:
    return all(feeds[name].shape[1:] == shape[1:] for name, shape in sizes.items())
