"""Run both sides on a few ordinary inputs, keeping every tensor."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from xrt.core.tensors import Array, Tensors
from xrt.judge.accounting.engine import Engine
from xrt.judge.accounting.limits import limits_of
from xrt.judge.accounting.links import Link
from xrt.judge.accounting.operands import Limits, Space
from xrt.judge.accounting.sides import Counterpart, Side
from xrt.judge.accounting.sizes import Axis, Size, resized, tied_axes

# A probe has up to this many rows, and one if its inputs would have more elements than this.
ROWS, ELEMENTS = 5, 20_000
# A state starts as zeros, which tell nothing, so the probes are made after this many calls.
WARM_UP = 3


@dataclass(frozen=True)
class State:
    input: Link
    output: Link
    initial: Array


@dataclass(frozen=True)
class Interface:
    """How the two sides are fed and read. Everything is by the counterpart's names, and in its layout."""

    inputs: Sequence[Link]
    outputs: Sequence[Link]
    # Ordinary inputs that both sides accept.
    examples: Sequence[Tensors]
    states: Sequence[State] = ()
    limits: Mapping[str, Limits] = field(default_factory=dict)
    # Whether the source itself tests for NaN or infinity. Its export may do so for reasons of its own.
    tests_nan: bool = False
    # The inputs whose shapes the user fixed.
    shaped: Sequence[str] = ()
    # Whether measured noise is far from explaining the outputs on these calls, which were accepted as a witness.
    convicts: Callable[[Sequence[Tensors]], bool] = field(default=lambda _: False, kw_only=True)

    @property
    def starts(self) -> list[Link]:
        return [*self.inputs, *(state.input for state in self.states)]

    @property
    def ends(self) -> list[Link]:
        return [*self.outputs, *(state.output for state in self.states)]

    def with_state(self, feeds: Tensors) -> Tensors:
        return {**{state.input.source: state.initial for state in self.states}, **feeds}

    def for_file(self, feeds: Tensors) -> Tensors:
        return {link.file: link.laid_out(feeds[link.source]) for link in self.starts}

    @property
    def carry(self) -> dict[str, str]:
        return {state.output.source: state.input.source for state in self.states}


class Probes:
    """The first probe has the usual sizes, and each further one changes one size. `taps` is empty if none ran."""

    elements = ELEMENTS

    def __init__(self, source: Counterpart, file: Side, interface: Interface, engine: Engine, seed: int) -> None:
        self.source, self.file, self.interface, self.engine = source, file, interface, engine
        self.rng = np.random.default_rng(seed)
        self.taps: list[Tensors] = []
        self.sizes: list[Size] = []
        groups = tied_axes(interface.examples, self._open_axes())
        example = max(interface.examples[:3], key=lambda feeds: sum(array.size for array in feeds.values()))
        for feeds in (self._few_rows(example, groups), example):
            if not self.taps and (taps := self._tap_source(feeds)):
                self.taps.append(taps)
                for axes in groups:
                    self._grow(feeds, axes)

    def _open_axes(self) -> list[Axis]:
        ours, theirs = ({port.name: port.shape for port in side.inputs} for side in (self.source, self.file))
        found = []
        for link in self.interface.inputs:
            own, other = ours[link.source], theirs[link.file]
            ranks = {feeds[link.source].ndim for feeds in self.interface.examples}
            for axis in range(min(ranks)) if len(ranks) == 1 and link.source not in self.interface.shaped else ():
                there = link.axes.index(axis) if link.axes else axis
                if not (own and own[axis]) and not (other and other[there]):
                    found.append((link.source, axis))
        return found

    def _with_size(self, feeds: Tensors, axes: Sequence[Axis], value: int) -> Tensors:
        return {
            name: resized(array, tuple(value if (name, a) in axes else n for a, n in enumerate(array.shape)), self.rng)
            for name, array in feeds.items()
        }

    def _few_rows(self, feeds: Tensors, groups: Sequence[Sequence[Axis]]) -> Tensors:
        for axes in groups:
            if not axes[0][1] and (rows := len(feeds[axes[0][0]])):
                wanted = min(max(self.elements * rows // max(sum(a.size for a in feeds.values()), 1), 1), ROWS)
                if wanted < rows and all(axis == 0 for _, axis in axes):
                    feeds = {name: array[:wanted] if (name, 0) in axes else array for name, array in feeds.items()}
        return feeds

    def _grow(self, feeds: Tensors, axes: tuple[Axis, ...]) -> None:
        usual = feeds[axes[0][0]].shape[axes[0][1]]
        # A model with strides may take only some sizes, and one with a table of positions only short ones.
        for value in (2 * usual, usual + 1, usual - 1) if axes[0][1] else (usual + 1,):
            if value > 0 and value != usual and (taps := self._tap_source(self._with_size(feeds, axes, value))):
                self.taps.append(taps)
                self.sizes.append(Size(axes, usual, value, {name: array.shape for name, array in taps.items()}))
                return

    def watched(self, side: Counterpart) -> list[str]:
        """The tensors to keep."""
        return [name for node in side.graph.ancestors(side.graph.outputs) for name in node.outputs if name]

    def _tap(self, side: Counterpart, trials: Sequence[Tensors], given: Sequence[str] = ()) -> list[Tensors | None]:
        """`given` are inner tensors that the trials feed."""
        fetches = [name for name in self.watched(side) if name not in given and not side.is_constant(name)]
        results = side.part(self.engine, fetches, {name: trials[0][name] for name in given})(trials)
        return [None if found is None else {**found, **feeds} for found, feeds in zip(results, trials)]

    def _tap_source(self, feeds: Tensors) -> Tensors | None:
        feeds, carry = self.interface.with_state(feeds), self.interface.carry
        if carry and (last := self.source.part(self.engine, list(carry))([feeds] * WARM_UP, carry)[-1]):
            feeds = {**feeds, **{carry[name]: value for name, value in last.items()}}
        return self._tap(self.source, [feeds])[0]

    def tap_file(self, bridges: Sequence[Link] = ()) -> list[Tensors | None]:
        """The file's tensors. Those in `bridges` are given the source's values, so that a fault does not spread."""
        trials = [
            {**self.interface.for_file(taps), **{link.file: link.laid_out(taps[link.source]) for link in bridges}}
            for taps in self.taps
        ]
        return self._tap(self.file, trials, [link.file for link in bridges])

    @functools.cached_property
    def limits(self) -> dict[str, Limits]:
        return limits_of(self.source, self.interface.limits, self.taps[0])

    def space(self, operands: Sequence[str], inner: Sequence[str]) -> Space:
        taps = self.taps[0]
        shapes = {name: taps[name].shape for name in inner if name in taps}
        makers = self.source.graph.producer
        loops = any(makers[name].op in ("Loop", "Scan") for name in inner if name in makers)
        return Space({name: taps[name] for name in operands}, self.limits, self.sizes, shapes, loops)
