"""Turn probe runs into each element's rounding noise. docs/verdict.md gives the rule and its reasons."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from xrt.core import spill
from xrt.core.tensors import Array, dtype_name, float_format, is_inexact, or_zero, real

# Elements this many binary exponents apart share a floor. One median for a whole tensor would hide
# a zeroed column of 1e-3 beside columns of 1e6.
NEIGHBOUR_EXPONENTS = 3
# Exact zeros have no exponent, and take their floor from this many of the smallest elements that moved.
SMALLEST = 8
# Where fewer than this share of neighbours moved, those that did jumped at a threshold and set no floor.
SMOOTH_SHARE = 0.5
# A median of this many elements is as good as one of them all.
_SAMPLE = 1 << 15
# In a huge tensor, each stretch of this many elements has floors of its own.
_FLOORED = 1 << 19


@dataclass(frozen=True)
class Rule:
    """The limits on error / noise at each stage, and the size of the second stage's moves."""

    steps: float
    first: float
    second: float
    units: float


FIRST_PROBES, SECOND_PROBES = 3, 8
# Calibrated by scripts/scorecard.py. A half-precision step is so large that a 5% error scores under 50.
FULL_PRECISION = Rule(steps=16, first=16, second=64, units=16)
HALF_PRECISION = Rule(steps=2, first=2, second=8, units=2)


@dataclass(frozen=True, eq=False)
class Allowance:
    """How far each element may be from the reference. `unjudged` marks those that rounding alone changes outright."""

    amount: Array
    unjudged: Array
    # A probe changed the output's shape, so nothing in it can be judged.
    unstable: bool = False


def float_steps(reference: Array, dtype: str | None = None) -> Array:
    """One step of each value, and at least the smallest normal float32: TensorFlow flushes subnormals."""
    epsilon, tiny = float_format(dtype or dtype_name(reference))
    values = or_zero(real(reference))
    binades = np.where(values == 0, 0.0, np.ldexp(0.5, np.frexp(values)[1]))
    return np.maximum(binades * epsilon, max(tiny * epsilon, min(tiny, float_format("float32")[1])))


def _judging_all(amount: Callable[[Array], Array], reference: Array) -> Allowance:
    (amounts,) = spill.blockwise(lambda part: [np.asarray(amount(part))], reference)
    return Allowance(amounts, np.zeros(amounts.shape, bool))


def fixed(reference: Array, atol: float, rtol: float) -> Allowance:
    if not is_inexact(dtype_name(reference)):
        return by_steps(reference, 0)
    return _judging_all(lambda part: atol + rtol * np.abs(or_zero(real(part))), reference)


def by_steps(reference: Array, limit: float, more: float = 0.0) -> Allowance:
    if not is_inexact(dtype_name(reference)):
        return Allowance(np.zeros(reference.shape), np.zeros(reference.shape, bool))
    return _judging_all(lambda part: float_steps(part) * limit + more, reference)


def wider(one: Allowance, other: Allowance) -> Allowance:
    (amount,) = spill.blockwise(lambda a, b: [np.asarray(np.maximum(a, b))], one.amount, other.amount)
    return Allowance(amount, np.asarray(one.unjudged | other.unjudged), one.unstable or other.unstable)


def measured(
    reference: Array, probes: Sequence[Array | None], units: float, limit: float, dtype: str | None = None
) -> Allowance:
    """`limit` times the noise that probes of `units` showed. A probe that the source rejected is None."""
    usable = [probe for probe in probes if probe is not None and probe.shape == reference.shape]
    unstable = any(probe is not None and probe.shape != reference.shape for probe in probes)
    if not is_inexact(dtype_name(reference)):
        flipped = np.zeros(reference.shape, bool)
        for probe in usable:
            flipped |= probe != reference
        return Allowance(np.zeros(reference.shape), flipped, unstable)
    amount, unjudged = spill.blockwise(
        functools.partial(_noise, units, limit, dtype), reference, *usable, size=_FLOORED
    )
    return Allowance(amount, unjudged, unstable)


def _noise(units: float, limit: float, dtype: str | None, reference: Array, *usable: Array) -> tuple[Array, Array]:
    values = real(reference)
    squares, unjudged = np.zeros(values.shape), np.zeros(values.shape, bool)
    with np.errstate(all="ignore"):
        for moved in map(real, usable):
            unjudged |= np.isfinite(moved) != np.isfinite(values)
            squares += or_zero(moved - values) ** 2
        noise = np.sqrt(squares / max(len(usable), 1)) / units
        noise = np.maximum(np.maximum(noise, _floors(values, noise)), float_steps(reference, dtype))
    return np.asarray(noise * limit), unjudged


def _floors(values: Array, noise: Array) -> Array:
    """A few probes can leave one element unmoved by luck, so each takes the median noise of its like."""
    sizes, noise = or_zero(np.abs(values)).ravel(), np.ravel(noise)
    exponents = np.frexp(sizes)[1]
    sample = np.flatnonzero(sizes)
    if sample.size > _SAMPLE:
        sample = np.random.default_rng(0).choice(sample, _SAMPLE, replace=False)
    floors = np.zeros(sizes.shape)
    if sample.size:
        lowest = int((present := exponents[sizes > 0]).min())
        table = np.zeros(int(present.max()) - lowest + 1)
        sampled_exponents, sampled_noise = exponents[sample], noise[sample]
        for offset in np.flatnonzero(np.bincount(present - lowest)):
            near = sampled_noise[np.abs(sampled_exponents - (lowest + offset)) <= NEIGHBOUR_EXPONENTS]
            if near.size and np.count_nonzero(near) >= SMOOTH_SHARE * near.size:
                table[offset] = np.median(near[near > 0])
        floors = np.where(sizes > 0, table[np.clip(exponents - lowest, 0, table.size - 1)], 0.0)
    smooth = np.flatnonzero((floors > 0) & (noise > 0))
    zeros = sizes == 0
    if smooth.size and zeros.any():
        smallest = smooth[np.argpartition(sizes[smooth], min(SMALLEST, smooth.size) - 1)[:SMALLEST]]
        floors[zeros] = np.median(noise[smallest])
    return floors.reshape(values.shape)
