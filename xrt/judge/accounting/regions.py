"""What lies between paired tensors on each side, and its test on free operands."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from xrt.core.tensors import Array, Tensors, dtype_name, float_format
from xrt.graphs.graph import Node, names
from xrt.judge.accounting.agreement import STEPS, errors, excess
from xrt.judge.accounting.clues import Clues, read_clues
from xrt.judge.accounting.engine import Run
from xrt.judge.accounting.links import Link
from xrt.judge.accounting.operands import Space, Trial, crowded, free_operands, other_sizes
from xrt.judge.accounting.probes import Probes
from xrt.workers.jitter import SUMS

# A region gets as many trials as touch this many elements, within these bounds.
ELEMENTS, MIN_TRIALS, MAX_TRIALS = 2**22, 8, 240
# A loop takes some milliseconds, however small its operands.
LOOP_TRIALS = 60
# With so many updates of one index, onnxruntime's threads met in most runs, even on two busy cores.
CROWD, CROWD_RUNS = 2**21, 4
# So many of the trials that show a difference are kept for the search of a witness.
MAX_SHOWN = 24
# Operands are moved by up to this many steps to see what rounding can do, and this many times that is allowed.
JITTER_STEPS, JITTER_MARGIN = 8, 4
# onnxruntime's kernels for these are exact to about 3e-7, however small the result.
_APPROXIMATED = names("Sigmoid Tanh Erf Softplus Elu Selu Celu Exp Log Sin Cos LSTM GRU RNN")
APPROXIMATION = 2e-6
# What these do depends on the sizes alone.
_MOVES = names("Reshape Squeeze Unsqueeze Flatten Transpose")
_NAN_TESTS = names("IsNaN IsNan IsInf IsFinite")


@dataclass(frozen=True, eq=False)
class Region:
    """The nodes that make the two tensors of `end` from paired ones, its operands."""

    probes: Probes
    end: Link
    ours: tuple[Node, ...]
    theirs: tuple[Node, ...]
    # The operand that each tensor of the source stands for, as a graph may compute one value twice.
    source_feeds: Mapping[str, str]
    file_feeds: tuple[Link, ...]
    # The nodes of either side that are paired already, and are inside only to keep operands tied.
    context: frozenset[Node] = frozenset()

    @functools.cached_property
    def core(self) -> tuple[list[Node], list[Node]]:
        return [n for n in self.ours if n not in self.context], [n for n in self.theirs if n not in self.context]

    @functools.cached_property
    def operands(self) -> list[str]:
        return list(dict.fromkeys([*self.source_feeds.values(), *(link.source for link in self.file_feeds)]))

    @property
    def has_same_operands(self) -> bool:
        return set(self.source_feeds.values()) == {link.source for link in self.file_feeds}

    @functools.cached_property
    def space(self) -> Space:
        return self.probes.space(self.operands, [name for node in self.ours for name in node.outputs])

    @functools.cached_property
    def clues(self) -> Clues:
        source = self.probes.source
        readers = [node for name in self.operands for node in source.graph.consumers.get(name, ())]
        nan = self.probes.interface.tests_nan and any(
            node.op in _NAN_TESTS or (node.op == "Equal" and len(set(node.inputs)) == 1)
            for node in source.flat([*self.ours, *readers])
        )
        return read_clues(source, self.ours, self.probes.file, self.theirs, nan)

    def for_source(self, feeds: Tensors) -> Tensors:
        return {name: feeds[operand] for name, operand in self.source_feeds.items()}

    def for_file(self, feeds: Tensors) -> Tensors:
        return {link.file: link.laid_out(feeds[link.source]) for link in self.file_feeds}

    @functools.cached_property
    def _source(self) -> Run:
        return self.probes.source.part(self.probes.engine, [self.end.source], self.for_source(self.space.example))

    @functools.cached_property
    def _file(self) -> Run:
        return self.probes.file.part(self.probes.engine, [self.end.file], self.for_file(self.space.example))

    def _run(self, run: Run, trials: Sequence[Tensors], end: str) -> list[Array | None]:
        return [(found or {}).get(end) for found in run(trials)] if trials else []

    def wanted(self, trials: Sequence[Tensors]) -> list[Array | None]:
        """The source's results, in the file's layout."""
        results = self._run(self._source, list(map(self.for_source, trials)), self.end.source)
        return [None if result is None else self.end.laid_out(result) for result in results]

    def actual(self, trials: Sequence[Tensors]) -> list[Array | None]:
        return self._run(self._file, list(map(self.for_file, trials)), self.end.file)

    def _noise(self, feeds: Tensors, wanted: Array) -> float:
        """How far rounding moves the source's result. A step that an operand sits on jumps one way only."""
        rng = self.probes.rng
        shifts = {
            name: np.abs(np.nan_to_num(array, posinf=0, neginf=0))
            * rng.random(array.shape, np.float32)
            * (JITTER_STEPS * float_format(dtype_name(array))[0])
            for name, array in feeds.items()
            if name in self.space.free("f")
        }
        both = [
            {
                **feeds,
                **{name: np.asarray(feeds[name] + sign * shift, feeds[name].dtype) for name, shift in shifts.items()},
            }
            for sign in (1, -1)
        ]
        moved = [
            errors(r, wanted) for r in self.wanted(both if shifts else []) if r is not None and r.shape == wanted.shape
        ]
        return float(np.nan_to_num(np.min(moved, axis=0), posinf=0).max(initial=0)) if moved else 0.0

    def differing(self, trials: Sequence[Trial]) -> Iterator[Showing]:
        """The trials that the source takes, and on which the file gives something else or nothing."""
        feeds = [trial.feeds for trial in trials]
        nodes = [*self.probes.source.flat(self.ours), *self.probes.file.flat(self.theirs)]
        floor = APPROXIMATION * any(node.op in _APPROXIMATED for node in nodes)
        # Rounding errors add up as a random walk does.
        walk, sums = math.sqrt(max(len(self.ours) / 4, 1)), any(node.op in SUMS for node in nodes)
        for trial, wanted, actual in zip(trials, self.wanted(feeds), self.actual(feeds)):
            strict, limit = trial.is_special, max(walk, _drift(trial, wanted) * sums)
            if wanted is not None and excess(actual, wanted, floor, strict) > limit:
                if excess(actual, wanted, floor + JITTER_MARGIN * self._noise(trial.feeds, wanted), strict) > limit:
                    yield Showing(trial, wanted, actual)

    @functools.cached_property
    def plainly(self) -> list[Showing]:
        """The probes on which the two sides differ."""
        return list(self.differing([Trial({name: taps[name] for name in self.operands}) for taps in self.probes.taps]))

    def _trials(self) -> Iterator[Trial]:
        inner = sum(map(math.prod, self.space.inner.values()))
        each = inner + sum(array.size for array in self.space.example.values())
        count = min(max(ELEMENTS // max(each, 1), MIN_TRIALS), LOOP_TRIALS if self.space.loops else MAX_TRIALS)
        if all(node.op in _MOVES for node in (*self.ours, *self.theirs)):
            return itertools.islice(other_sizes(self.space, self.clues, self.probes.rng), MIN_TRIALS)
        return itertools.islice(free_operands(self.space, self.clues, self.probes.rng), count)

    def test(self) -> tuple[Showing, ...]:
        """What shows a difference; nothing if the two sides agree."""
        example = self.space.example
        if self.wanted([example])[0] is None:  # it cannot be run alone, so nothing is known
            return (Showing(Trial(example), self.probes.taps[0].get(self.end.source, np.zeros(0)), None),)
        found = list(self.plainly)
        for batch in batches(self._trials()):
            found += itertools.islice(self.differing(batch), max(MAX_SHOWN - len(found), 0))
            if len(found) >= MAX_SHOWN:
                break
        if not found and any("reduction" in node.attrs for node in self.theirs):
            for trial in crowded(self.space, CROWD):
                found += self.differing([trial] * CROWD_RUNS)
        return tuple(found)


def _drift(trial: Trial, result: Array | None) -> float:
    """In allowances. Equal terms all round the same way, by up to a quarter of a step each."""
    terms = max((array.size for array in trial.feeds.values()), default=0) / max(
        0 if result is None else result.size, 1
    )
    return terms / 4 / STEPS


@dataclass(frozen=True, eq=False)
class Showing:
    trial: Trial
    wanted: Array
    # None if the file refuses the operands.
    actual: Array | None


@dataclass(frozen=True, eq=False)
class Difference:
    region: Region
    shown: tuple[Showing, ...]


def batches(trials: Iterator[Trial], most: int = MAX_TRIALS) -> Iterator[list[Trial]]:
    """As many trials as fit in one request."""
    batch: list[Trial] = []
    elements = 0
    for trial in trials:
        batch.append(trial)
        elements += sum(array.size for array in trial.feeds.values())
        if elements > ELEMENTS or len(batch) == most:
            yield batch
            batch, elements = [], 0
    if batch:
        yield batch
