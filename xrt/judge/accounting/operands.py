"""Free operands: other sizes, scales and special values, and the constants of both sides."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from xrt.core.tensors import Array, Tensors, as_strings, integer_limits
from xrt.judge.accounting.clues import Clues, Number
from xrt.judge.accounting.sizes import Shape, Size, resized, shape_at

# A trial that would make a larger tensor than this is left out.
MAX_ELEMENTS = 2**24
MAX_PASSES = 4200
# Above this many elements, a long axis comes with a batch of one.
ROOMY = 2**16
# A size that no constant points to is tried only up to this many elements.
UNAIMED = 2**19
# Epsilons show at small scales, and clamps and overflow at large ones.
SCALES = (30.0, 1e-3, 3.0, 0.1, 1e3, 1e-6)
# Rounding rules show on halves, and narrow integer types just past their ends.
FLOATS = (0.0, 2.5, 1.0, -1.0, 0.5, -2.5, 1.5, -0.5)
INTEGERS = (0, 1, 2, -1, -7, 200, 300, 2049, 40_000, 70_001, 2**24 + 1, 2**31 + 5, 5_000_000_123, 2**53 + 2**40 + 1)
TEXTS = (b"", b"unheard-of", b"Two Words", b" padded ", b"it's, a.b-c!", "Éß".encode(), b"42")
# Today's date in seconds, and the numbers above which neighbours are one in float32 and in float64.
OFFSETS = (1_800_000_000, 2**24, 2**53)
LENGTHS = (1, 2, 3, 33, 300)

Value = Number | bytes


@dataclass(frozen=True)
class Limits:
    """What the source can put in a tensor."""

    low: float = -math.inf
    high: float = math.inf
    whole: bool = False
    # It is a size or a count, so another value could exhaust the memory; or the user fixed it.
    fixed: bool = False

    def __call__(self, values: Array, dtype: np.dtype) -> Array:
        if dtype.kind == "O":
            return values
        low, high = self.low, self.high
        if dtype.kind in "iu":
            ends = integer_limits(dtype.name)
            low, high = math.ceil(max(low, ends.min)), math.floor(min(high, ends.max))
            if values.dtype.kind == "f":  # the ends of int64 are not floats
                values = np.rint(np.clip(np.nan_to_num(values), -(2.0**62), 2.0**62)).astype(np.int64)
        with np.errstate(all="ignore"):
            values = np.rint(values) if self.whole and values.dtype.kind == "f" else values
            return np.asarray(np.clip(values, low, high)).astype(dtype)


@dataclass(frozen=True)
class Space:
    """The operands that may be varied, with an example of each."""

    example: Tensors
    limits: Mapping[str, Limits] = field(default_factory=dict)
    sizes: Sequence[Size] = ()
    # The shapes of what is computed from the example, to foresee the memory that other sizes take.
    inner: Mapping[str, tuple[int, ...]] = field(default_factory=dict)

    # Each pass of a loop costs as much as many elements, and leaves no tensor to count them by.
    loops: bool = False
    room: int = MAX_ELEMENTS

    @property
    def shapes(self) -> dict[str, Shape]:
        return {**self.inner, **{name: array.shape for name, array in self.example.items()}}

    def free(self, kinds: str) -> list[str]:
        return [
            name
            for name, array in self.example.items()
            if array.dtype.kind in kinds and array.size and not self.limits.get(name, Limits()).fixed
        ]

    def held(self, name: str, values: Array) -> Array:
        return self.limits.get(name, Limits())(np.asarray(values), self.example[name].dtype)

    def sized(self, size: Size, value: int, rng: np.random.Generator) -> Tensors | None:
        """The example with one size changed, if that is affordable."""
        if self.loops and value > MAX_PASSES and not size.is_batch:
            return None
        alone = [(size, value)]
        single = [*alone, *((other, 1) for other in self.sizes if other.is_batch and other is not size)]
        for chosen, room in ((alone, ROOMY), (single, self.room)):
            found = {name: shape_at(name, shape, chosen) for name, shape in self.shapes.items()}
            if max(map(math.prod, found.values()), default=0) <= room:
                return {name: resized(array, found[name], rng) for name, array in self.example.items()}
        return None

    def grown(self, elements: int) -> Iterator[tuple[Size, int]]:
        """Each size that can bring the largest tensor to about so many elements, with the value that does."""

        def most(size: Size, value: int) -> int:
            return max(math.prod(shape_at(name, shape, [(size, value)])) for name, shape in self.shapes.items())

        for size in self.sizes if self.example else ():
            value = elements * elements // max(most(size, elements), 1)
            if value > size.usual and elements // 2 < most(size, value) <= 2 * elements:
                yield size, value


@dataclass(frozen=True, eq=False)
class Trial:
    feeds: Tensors
    # How it departs from the example: one size, or a value in some operands, or their scale.
    size: tuple[Size, int] | None = None
    operands: tuple[str, ...] = ()
    value: Value | None = None
    # Whether the value fills them.
    filled: bool = False
    scale: float | None = None
    # Whether it is large, and one index throughout.
    crowded: bool = False

    @property
    def is_special(self) -> bool:
        return isinstance(self.value, float) and not math.isfinite(self.value)


def in_turn(*streams: Iterable[Trial]) -> Iterator[Trial]:
    """One from each in turn, so that a budget cuts them all alike."""
    return (trial for group in itertools.zip_longest(*streams) for trial in group if trial)


def _choices(names: Sequence[str]) -> list[tuple[str, ...]]:
    return [(name,) for name in names] + [tuple(names)] * (len(names) > 1)


def _cheap(size: Size, shapes: Mapping[str, Shape]) -> list[int]:
    most = max(map(math.prod, shapes.values()), default=0)
    return [length for length in LENGTHS if most * length <= UNAIMED * size.usual or length <= size.usual]


def _values_of(size: Size, shapes: Mapping[str, Shape], lengths: Sequence[int]) -> list[int]:
    """Values that take an axis just past each length, far past it and to it, in turn with other remainders."""
    slopes = {
        (before, slope) for name, shape in shapes.items() for before, slope in zip(shape, size.slopes(name, shape))
    }
    growing = sorted((before, slope) for before, slope in slopes if slope > 0)
    wanted = [each for length in lengths for each in (length + 1, 2 * length + 1, length)]
    past = [math.ceil(size.usual + (length - before) / slope) for length in wanted for before, slope in growing]
    strides = sorted({max(round(1 / slope), 1) for _, slope in growing})[:3]
    near = [size.usual + step * stride for step, stride in itertools.product((1, 2, 3), strides)]
    mixed = itertools.chain.from_iterable(itertools.zip_longest(past, [*near, *_cheap(size, shapes)], fillvalue=0))
    return [value for value in dict.fromkeys(mixed) if value > 0 and growing]


def sized(space: Space, size: Size, values: Iterable[int], rng: np.random.Generator) -> Iterator[Trial]:
    for value in values:
        if value > 0 and (feeds := space.sized(size, value, rng)):
            yield Trial(feeds, size=(size, value))


def crowded(space: Space, elements: int) -> Iterator[Trial]:
    """So many updates of one index. They are ones, whose sum no order changes."""
    for size in space.grown(elements):
        feeds = {}
        for name, array in space.example.items():
            fill = 1 if array.dtype.kind == "f" or not array.size else array.flat[0]
            feeds[name] = np.full(shape_at(name, array.shape, [size]), fill, array.dtype)
        yield Trial(feeds, size=size, crowded=True)


def scaled(space: Space, scales: Iterable[float], rng: np.random.Generator) -> Iterator[Trial]:
    for scale, names in itertools.product(scales, reversed(_choices(space.free("f")))):
        drawn = {name: rng.standard_normal(space.example[name].shape, np.float32) * np.float64(scale) for name in names}
        # A root or a logarithm would make all of it NaN.
        signed = {
            name: np.abs(v) if space.example[name].min() >= 0 and rng.random() < 0.5 else v for name, v in drawn.items()
        }
        feeds = {name: space.held(name, values) for name, values in signed.items()}
        yield Trial({**space.example, **feeds}, operands=names, scale=scale)


def shifted(space: Space) -> Iterator[Trial]:
    """Wide operands far from zero and near each other, as timestamps are. A narrower type cannot tell them apart."""
    for offset in OFFSETS:
        wide = [name for name in space.free("fiu") if _holds(space.example[name].dtype, offset)]
        if feeds := {name: space.held(name, space.example[name] + offset) for name in wide}:
            yield Trial({**space.example, **feeds}, operands=tuple(wide), scale=offset)


def _holds(dtype: np.dtype, offset: int) -> bool:
    return offset < (2**40 if dtype == np.float64 else 0 if dtype.kind == "f" else integer_limits(dtype.name).max / 1.1)


def padded(space: Space, rng: np.random.Generator) -> Iterator[Trial]:
    """Zeros in the second half of each row, as padding and silence are. A long row has whole frames of them."""
    longer = [trial for size in space.sizes if not size.is_batch for trial in sized(space, size, [8 * size.usual], rng)]
    for start, name in itertools.product([Trial(space.example), *longer], space.free("fiu")):
        if (values := start.feeds[name].copy()).ndim > 1:
            values[:, (values.shape[1] + 1) // 2 :] = 0
            yield Trial({**start.feeds, name: space.held(name, values)}, start.size, (name,), 0)


def _fitting(space: Space, name: str, value: Value) -> Array | None:
    """The value in the operand's type, unless the operand cannot hold it."""
    kind = space.example[name].dtype.kind
    if isinstance(value, bytes) or kind == "O":
        return as_strings(value) if isinstance(value, bytes) and kind == "O" else None
    if kind != "f" and not math.isfinite(value):
        return None
    held = space.held(name, np.asarray(value if isinstance(value, int) and abs(value) < 2**63 else float(value)))
    return held if not math.isfinite(value) or abs(held.item() - value) <= max(1e-3 * abs(value), kind != "f") else None


def _places(shape: tuple[int, ...], filled: bool, rng: np.random.Generator) -> Array:
    places = np.asarray(rng.random(shape) < (1 if filled else 0.5))
    places.flat[0] = True
    return places


def planted(space: Space, values: Iterable[Value], rng: np.random.Generator, kinds: str = "fiubO") -> Iterator[Trial]:
    """Each value in half of an operand's elements, and then in all of them."""
    for value in values:
        fitting = {name: held for name in space.free(kinds) if (held := _fitting(space, name, value)) is not None}
        for names, filled in itertools.product(_choices(list(fitting)), (False, True)):
            feeds = {
                name: np.where(_places(space.example[name].shape, filled, rng), fitting[name], space.example[name])
                for name in names
            }
            yield Trial({**space.example, **feeds}, operands=names, value=fitting[names[0]].item(), filled=filled)


def _around(numbers: Sequence[Number]) -> list[Number]:
    beside = [
        other
        for number in numbers
        for other in ((number + 1, number - 1, 2 * number) if isinstance(number, int) else (1.5 * number, number / 2))
    ]
    rest = [-1.5 * number for number in numbers] + [math.sqrt(abs(number)) / 2 for number in numbers]
    return list(dict.fromkeys([*numbers[:3], *beside[:6], *numbers[3:], *beside[6:], *rest]))


def _spread(space: Space, arrays: Sequence[Array], rng: np.random.Generator) -> Iterator[Trial]:
    """Many values at once: a constant's own in their columns or at random, and sweeps over each decade."""
    for name in space.free("fiubO"):
        example = space.example[name]
        pools = [array for array in arrays if (array.dtype == object) == (example.dtype == object)]
        drawn = [rng.choice(pool.ravel(), example.shape) for pool in pools]
        drawn += [np.broadcast_to(p.ravel(), example.shape) for p in pools if example.shape[-1:] == (p.size,)]
        if example.dtype != object:
            drawn += [rng.uniform(low * top, top, example.shape) for top in (1, 10, 100, 1e4) for low in (0, -1)]
        for values in drawn:
            yield Trial({**space.example, name: space.held(name, np.asarray(values))}, operands=(name,))


def _texts(known: Sequence[bytes]) -> list[bytes]:
    altered = [other for text in known[:3] for other in (text.upper(), text + b"!", text + b" " + text)]
    return list(dict.fromkeys([*known[:16], *altered, *TEXTS, b" ".join(list(known[:8] or TEXTS) * 80)]))


def other_sizes(space: Space, clues: Clues, rng: np.random.Generator) -> Iterator[Trial]:
    return in_turn(*(sized(space, size, _values_of(size, space.shapes, clues.sizes), rng) for size in space.sizes))


def free_operands(space: Space, clues: Clues, rng: np.random.Generator) -> Iterator[Trial]:
    special = (math.nan, math.inf, -math.inf) if clues.nan else ()
    return in_turn(
        scaled(space, SCALES, rng),
        planted(space, [*special, *_around(clues.numbers)], rng, "fiu"),
        other_sizes(space, clues, rng),
        planted(space, FLOATS, rng, "f"),
        planted(space, INTEGERS, rng, "iub"),
        planted(space, _texts(clues.texts), rng, "O"),
        _spread(space, clues.arrays, rng),
        itertools.chain(shifted(space), padded(space, rng)),
    )
