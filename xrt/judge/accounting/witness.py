"""Work back from the operands on which a region differs to a model input on which the outputs do."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from xrt.core.tensors import Array, Tensors
from xrt.judge.accounting import steering
from xrt.judge.accounting.agreement import allowance, errors, excess
from xrt.judge.accounting.clues import read_clues
from xrt.judge.accounting.engine import Run
from xrt.judge.accounting.operands import Space, Trial, free_operands, in_turn, planted, sized
from xrt.judge.accounting.regions import APPROXIMATION, Difference, Showing, batches
from xrt.judge.accounting.sizes import Size

# A search gets as many runs of the model as touch this many elements, within these bounds.
ELEMENTS, MIN_RUNS, MAX_RUNS = 2**28, 16, 600
# An output this far beyond plain rounding ends the search. A fainter one is kept in case nothing better comes.
CLEAR = 30
# After so many that the source refuses, it is not asked again.
MAX_REFUSED = 12
MAX_TARGETS = 6
# A state is run for as many calls as the region's constants suggest, within these bounds.
MIN_CALLS, MAX_CALLS = 64, 2100

# Whether the source itself takes these consecutive calls.
Accepts = Callable[[Sequence[Tensors]], bool]


@dataclass(frozen=True, eq=False)
class Witness:
    trial: Trial
    calls: tuple[Tensors, ...]
    excess: float
    # What it brings the region, and what the two sides make of that.
    showing: Showing


def _shown_at(showing: Showing, operand: Array) -> Array:
    """The operand's elements that lie where the result differs, or all of them if that cannot be told."""
    wanted, actual = showing.wanted, showing.actual
    if actual is not None and actual.shape == wanted.shape:
        wrong = errors(actual, wanted) > allowance(wanted)
        if wrong.shape == operand.shape:
            return np.flatnonzero(wrong)
        if wrong.shape[:-1] in (operand.shape, operand.shape[:-1]) and wrong.size >= operand.size == wrong[..., 0].size:
            return np.flatnonzero(wrong.any(axis=-1))
    return np.zeros(0, int)


def _targets(difference: Difference) -> list[tuple[str, float, Array]]:
    """Values that an operand should take, each with the elements where it should."""
    found: dict[tuple[str, float], Array] = {}
    example = difference.region.space.example
    for showing in difference.shown:
        trial = showing.trial
        for name in trial.operands:
            array = trial.feeds[name]
            if array.dtype.kind in "fiu" and array.shape == example[name].shape:
                places = _shown_at(showing, array)
                values = array.flat[places] if places.size else array.ravel()
                value = (
                    trial.value if trial.value is not None else np.sort(values)[values.size // 2 if places.size else -1]
                )
                if isinstance(value, bytes) or not math.isfinite(value):
                    continue
                # A constant with a value for each column differs in some columns only.
                width = array.shape[-1] if array.ndim > 1 else 1
                every = np.arange(array.size)
                columns = every[np.isin(every % width, places % width)] if places.size else every
                found.setdefault((name, float(value)), columns)
    return [(name, value, places) for (name, value), places in found.items()][:MAX_TARGETS]


def _distance(choice: tuple[Size, int]) -> float:
    """From the usual size. A fault that shows near it is plainer than one at a size of one."""
    return abs(math.log(choice[1] / max(choice[0].usual, 1)))


class Search:
    def __init__(self, difference: Difference, accepts: Accepts) -> None:
        self._difference, self._region, self._accepts = difference, difference.region, accepts
        self._probes = probes = difference.region.probes
        self._interface, self._rng = probes.interface, probes.rng
        self.space: Space = probes.space([link.source for link in self._interface.inputs], list(probes.taps[0]))
        self._fetches = list(dict.fromkeys([*(k.source for k in self._interface.ends), *self._region.operands]))
        self._source = probes.source.part(probes.engine, self._fetches)
        self._runs = min(max(ELEMENTS // max(sum(map(math.prod, self.space.inner.values())), 1), MIN_RUNS), MAX_RUNS)
        # Whether the outputs differed on some input that the source does not accept.
        self.refused = False
        self._has_one = False
        # A large model, and a difference that takes no special operands: the first sure witness will do.
        self._costly = self._runs == MIN_RUNS and bool(self._region.plainly)
        self._sure = False

    def _both(self, trials: Sequence[Tensors], consecutive: bool) -> list[tuple[Tensors | None, Tensors | None]]:
        interface, engine = self._interface, self._probes.engine
        feeds = list(map(interface.with_state, trials))
        carry = {state.output.file: state.input.file for state in interface.states}
        ours = self._source(feeds, interface.carry if consecutive else {})
        fetches = [link.file for link in interface.ends]
        theirs = engine(
            self._probes.file.model, list(map(interface.for_file, feeds)), fetches, carry if consecutive else {}
        )
        return list(zip(ours, theirs))

    def _excess(self, ours: Tensors | None, theirs: Tensors | None) -> float:
        if ours is None or any(
            a.dtype.kind == "f" and (np.isnan(a) | np.isposinf(a)).any() for a in self._outputs(ours)
        ):
            return 0.0
        return max(
            excess((theirs or {}).get(link.file), link.laid_out(ours[link.source]), APPROXIMATION / 10)
            for link in self._interface.outputs
        )

    def _outputs(self, results: Tensors) -> list[Array]:
        return [results[link.source] for link in self._interface.outputs]

    def _showing(self, results: Sequence[Tensors]) -> Showing | None:
        """Whether this region differs on these operands, as another may be what spoils the outputs."""
        trials = [Trial({name: each[name] for name in self._region.operands}) for each in results]
        return next(self._region.differing(trials), None)

    def _witnesses(self, trials: Sequence[Trial]) -> Iterator[Witness]:
        if self._interface.states:
            yield from itertools.chain.from_iterable(map(self._over_calls, trials))
            return
        for trial, (ours, theirs) in zip(trials, self._both([trial.feeds for trial in trials], False)):
            if ours and (found := self._excess(ours, theirs)) > 1 and (showing := self._showing([ours])):
                yield Witness(trial, (trial.feeds,), found, showing)

    def _long_run(self, example: Tensors) -> list[Tensors]:
        """New values on each call, for twice as many calls as the region's constants could be counting."""
        suggested = (2 * int(abs(number)) + 2 for number in self._region.clues.numbers)
        count = max([MIN_CALLS, *(min(calls, MAX_CALLS) for calls in suggested if calls < 2 * MAX_CALLS)])
        donors = itertools.islice(itertools.cycle(self._interface.examples[:3]), count)
        return [{n: self._rng.choice(donor[n].ravel(), a.shape) for n, a in example.items()} for donor in donors]

    def _over_calls(self, trial: Trial) -> Iterator[Witness]:
        calls = [trial.feeds] * MIN_CALLS if trial.size or trial.operands else self._long_run(trial.feeds)
        results = self._both(calls, True)
        scores = [self._excess(*pair) for pair in results]
        last = next((index for index, score in enumerate(scores) if score > CLEAR), int(np.argmax(scores)))
        earlier = [ours for ours, _ in results[: last + 1] if ours]
        if scores[last] > 1 and (showing := self._showing(earlier)):
            yield Witness(trial, tuple(calls[: last + 1]), scores[last], showing)

    def sized(self, size: Size, values: Sequence[int]) -> Iterator[Trial]:
        return sized(self.space, size, dict.fromkeys(values), self._rng)

    def _suggested(self) -> Iterator[Trial]:
        """What showed the difference in the region, done to the model's inputs."""
        shown = [showing.trial for showing in self._difference.shown]
        for size, value in sorted({trial.size: None for trial in shown if trial.size}, key=_distance):
            yield from self.sized(size, (value, value + 1, 2 * value + 1))
        yield from planted(self.space, dict.fromkeys(t.value for t in shown if t.value is not None), self._rng)
        for trial in shown:
            direct = {name: trial.feeds[name] for name in trial.operands if name in self.space.example}
            if direct and trial.value is None:
                yield dataclasses.replace(trial, feeds={**self.space.example, **direct}, operands=tuple(direct))

    def _general(self) -> Iterator[Trial]:
        """The constants before and behind the region count too: they say what reaches it, and what gets out."""
        source, region = self._probes.source, self._region
        near = [*reversed(source.working(region.operands)), *source.graph.descendants([region.end.source])]
        around = read_clues(source, near, source, near, self._interface.tests_nan)
        sets = (free_operands(self.space, clues, self._rng) for clues in (region.clues, around))
        return in_turn(steering.stretched(self.space), planted(self.space, around.numbers, self._rng), *sets)

    def _steered(self) -> Iterator[Trial]:
        general = (trial for trial in self._general() if not trial.size)
        others = itertools.islice(general, self._runs // 4)
        pool = [self.space.example, *(t.feeds for t in others if not t.is_special)]
        for name, value, places in _targets(self._difference)[: max(self._runs // 40, 1)]:
            read = functools.partial(self._read, self._probes.source.part(self._probes.engine, [name]), name)
            for feeds in steering.steer(self.space, read, pool, places, value, self._rng):
                yield Trial(feeds, operands=(name,), value=value)

    def _read(self, run: Run, name: str, trials: Sequence[Tensors]) -> list[Array | None]:
        results = run(list(map(self._interface.with_state, trials)))
        return [(found or {}).get(name) for found in results]

    def _rows(self) -> list[Trial]:
        """The check's first cases, a row at a time. The probe may be one that saturates the outputs."""
        batched = {name for size in self.space.sizes if size.is_batch for name, _ in size.axes}
        rows = (
            {name: array[row : row + 1] if name in batched else array for name, array in feeds.items()}
            for feeds in (self._interface.examples[:3] if batched and not self._interface.states else ())
            for row in range(len(feeds[min(batched)]))
        )
        return [*map(Trial, itertools.islice(rows, MIN_RUNS // 2 - 1))]

    def _candidates(self) -> Iterator[Iterator[Trial]]:
        """Stage by stage, the most ordinary inputs first."""
        usual = [Trial({name: taps[name] for name in self.space.example}) for taps in self._probes.taps]
        yield iter(usual[:1] + rows if self._costly and (rows := self._rows()) else usual)
        share = self._runs // (8 if self._interface.states else 1)
        yield itertools.islice(self._suggested(), share)
        # Where ordinary operands show it already, there is no value to steer to.
        yield iter(()) if self._region.plainly and self._has_one else self._steered()
        yield itertools.islice(self._general(), share)

    def find(self) -> Witness | None:
        best, refusals = None, itertools.count(1)
        for stage in self._candidates():
            for witness in itertools.chain.from_iterable(map(self._witnesses, batches(stage, 8))):
                if best and witness.excess <= best.excess:
                    continue
                if not self._accepts(witness.calls):
                    # An input that was steered onto an edge can fall either way in the source, which settles nothing.
                    self.refused |= self.space.example.keys() >= set(witness.trial.operands)
                    if next(refusals) >= MAX_REFUSED:
                        break
                elif (best := witness).excess > CLEAR:
                    self._sure = self._costly
                    return best
            # Searching for a clearer one would cost more than measuring the noise of this one.
            if best and not self._has_one and self._costly and self._interface.convicts(best.calls):
                self._sure = True
                break
            self._has_one = best is not None
        return best

    def among_examples(self) -> tuple[Witness, ...]:
        examples = [] if self._interface.states or self._sure else self._interface.examples
        return tuple(witness for feeds in examples for witness in self._witnesses([Trial(feeds)]))

    def differs(self, trial: Trial) -> bool | None:
        """Whether the region differs on what this input brings it. None if the source refuses the input."""
        (ours,) = self._source([self._interface.with_state(trial.feeds)])
        return None if ours is None else self._showing([ours]) is not None
