"""Move a model's inputs until a tensor deep inside it takes a given value."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from xrt.core.tensors import Array, Tensors
from xrt.judge.accounting.operands import Space, Trial

# The tensor's value for each of these inputs, or None where they are refused.
Reader = Callable[[Sequence[Tensors]], list[Array | None]]

FACTORS = (
    2.0,
    0.5,
    -1.0,
    5.0,
    -5.0,
    0.1,
    30.0,
    -30.0,
    1e-2,
    0.0,
    1e3,
    -1e3,
    1e-4,
    1e5,
    -1e5,
    1e-6,
    1e7,
    -1e7,
    1e10,
    1e14,
)
# Eight points a round gain three bits, so these rounds pin down a float32 between any two of the factors.
POINTS, ROUNDS = 8, 14
MAX_BRACKETS = 3
CLIMBS, BROOD = 24, 12


def stretched(space: Space) -> Iterator[Trial]:
    """The example at ever further scales."""
    names = space.free("fiu")
    for factor in FACTORS:
        for chosen in [space.free("f"), *([name] for name in names if [name] != space.free("f"))]:
            feeds = {name: space.held(name, space.example[name] * np.float64(factor)) for name in chosen}
            if feeds:
                yield Trial({**space.example, **feeds}, operands=tuple(chosen), scale=abs(factor))


def _between(space: Space, low: Tensors, high: Tensors, share: float) -> Tensors:
    moved = {
        name: space.held(name, low[name] + share * (high[name].astype(np.float64) - low[name]))
        for name in space.free("fiu")
    }
    return {**low, **moved}


def _bisect(space: Space, read: Reader, ends: tuple[Tensors, Tensors], place: int, target: float) -> list[Tensors]:
    """Inputs on which one element is just below the target, and on it or just above."""
    low, high = 0.0, 1.0
    for _ in range(ROUNDS):
        shares = np.linspace(low, high, POINTS + 1)
        results = read([_between(space, *ends, share) for share in shares[1:]])
        values = [r.flat[place] if r is not None and place < r.size else np.nan for r in results]
        index = next((index for index, value in enumerate(values) if value >= target), POINTS - 1)
        low, high = shares[index], shares[index + 1]
        if values[index] == target:
            break
    return [_between(space, *ends, share) for share in (high, low)]


def _gap(value: Array | None, places: Array, target: float) -> float:
    if value is None or value.size <= places.max():
        return np.inf
    return float(np.nan_to_num(np.abs(value.flat[places].astype(np.float64) - target), nan=np.inf).min())


def _mutant(space: Space, feeds: Tensors, pool: Sequence[Tensors], rng: np.random.Generator) -> Tensors:
    name = rng.choice(space.free("fiubO"))
    array, donor = feeds[name], pool[int(rng.integers(len(pool)))][name]
    options = [rng.permuted(donor), np.full_like(array, rng.choice(array.ravel()))]
    if array.dtype.kind == "f":
        options += [array * rng.choice([-1.0, 0.5, 2.0]), array + rng.standard_normal(array.shape) * array.std()]
    chosen = rng.random(array.shape) < rng.choice([0.1, 0.3, 0.6])
    return {**feeds, name: space.held(name, np.where(chosen, options[rng.integers(len(options))], array))}


def steer(
    space: Space, read: Reader, pool: Sequence[Tensors], places: Array, target: float, rng: np.random.Generator
) -> Iterator[Tensors]:
    """Inputs that bring one of the tensor's elements at `places` to `target`, or as near as a short search gets.

    `pool` holds inputs of the example's shapes to start from, the most ordinary first.
    """
    known = [(feeds, value) for feeds, value in zip(pool, read(pool)) if _gap(value, places, target) < np.inf]
    for _ in range(CLIMBS if known and space.free("fiubO") else 0):
        table = np.array([value.flat[places] for _, value in known if value is not None], np.float64)
        below, above = table < target, table >= target
        if (columns := np.flatnonzero(below.any(axis=0) & above.any(axis=0))).size:
            firsts = below.argmax(axis=0), above.argmax(axis=0)
            for column in sorted(columns, key=lambda column: firsts[0][column] + firsts[1][column])[:MAX_BRACKETS]:
                ends = known[firsts[0][column]][0], known[firsts[1][column]][0]
                yield from _bisect(space, read, ends, places[column], target)
            break
        best = min(known, key=lambda item: _gap(item[1], places, target))
        if not _gap(best[1], places, target):
            break
        brood = [_mutant(space, best[0], pool, rng) for _ in range(BROOD)]
        known = [best, *((f, value) for f, value in zip(brood, read(brood)) if _gap(value, places, target) < np.inf)]
    if known:
        yield min(known, key=lambda item: _gap(item[1], places, target))[0]
