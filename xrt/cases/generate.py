"""Draw seeded inputs from each input's domain."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from xrt.cases.domains import Domain
from xrt.core.cases import Port, Shape, shape_text
from xrt.core.errors import UsageError
from xrt.core.tensors import STRING, Array, as_strings, float_format, integer_limits, is_integer, numpy_dtype

# A batch of 64 full-HD colour frames is three quarters of this.
MAX_ELEMENTS = 2**29
# Sizes to try for dynamic axes, in order. The first pair is uneven, so that swapped axes show.
SIZE_LADDER = ((24, 17), (32, 48), (32, 32), (64, 64), (8, 8), (128, 128), (224, 224), (256, 256), (3, 3), (1, 1))
LONG_SIGNALS = ((4096, 2), (16000, 1))
_PLAIN_WORDS = """
    the a of model value test data one two red green café import def return x1 42 naïve Hello World
""".split()


@dataclass(frozen=True)
class Style:
    """How floats of unknown domain are drawn: normal, or uniform from 0, times `scale`."""

    name: str
    scale: float = 1.0
    uniform: bool = False
    whole: bool = False
    padded: bool = False
    # framed follows the model's own normalisation, and beyond ignores known float ranges.
    # The others mix in ties, constant rows, signed zeros, or NaN and infinity.
    special: str | None = None
    # Ids have no scale. Instead, each row may be held to this many different ones.
    distinct: int | None = None
    # The first row has no padding, so that its last position counts.
    filled: bool = False

    @property
    def stretched(self) -> bool:
        return self.scale > 1


NORMAL = Style("random values of size 1", padded=True)
UNIT = Style("random values from 0 to 1", uniform=True)
PIXELS = Style("random values from 0 to 255", 255, uniform=True, whole=True, padded=True, distinct=3)
WIDE = Style("random values of size 8", 8, distinct=1)
SMALL = Style("random values of size 0.01", 0.01)

Sizes = Mapping[str, Shape]


def candidate_sizes(ports: Sequence[Port], pinned: Sizes, hints: Mapping[str, Sequence[Shape]]) -> list[Sizes]:
    """Ways to fill every dynamic size but the batch, likeliest first. An axis gets the same size in each input."""
    hinted = {p.name: shape for p in ports if (shape := _hinted(p, hints[p.name]))}
    found: list[Sizes] = []
    for pair, known in [
        (SIZE_LADDER[0], {**hinted, **pinned}),
        *((pair, pinned) for pair in SIZE_LADDER + LONG_SIGNALS),
    ]:
        symbols: dict[str, int] = {}
        if (sizes := {p.name: known.get(p.name) or _fill(p, pair, symbols) for p in ports}) not in found:
            found.append(sizes)
    return found


def _hinted(port: Port, hints: Sequence[Shape]) -> Shape | None:
    for hint in hints:
        solid = [size for size in hint[1:] if size and size > 1]
        if port.shape is None and solid:
            return (None, math.prod(solid))
        if port.shape and port.accepts((None, *solid)):
            return (port.shape[0], *solid)
    return None


def _fill(port: Port, pair: tuple[int, int], symbols: dict[str, int]) -> Shape:
    shape = list(port.shape if port.shape is not None else (None, None))
    for axis in range(1, len(shape)):
        if shape[axis] is None:
            size = 3 if len(shape) >= 4 and axis == len(shape) - 1 and None in shape[2:-1] else pair[(axis - 1) % 2]
            symbol = port.symbols[axis] if port.symbols else None
            shape[axis] = symbols.setdefault(symbol, size) if symbol else size
    return tuple(shape)


def with_batch(sizes: Sizes, batch: int) -> dict[str, tuple[int, ...]]:
    return {name: tuple(batch if size is None else size for size in shape) for name, shape in sizes.items()}


def require_sane(name: str, shape: Sequence[int]) -> None:
    if math.prod(shape) > MAX_ELEMENTS:
        raise UsageError(
            f"An input {name} of shape {shape_text(shape)} is over the limit of {MAX_ELEMENTS:,} generated elements.",
            "Give a smaller --shape, or your own --inputs with --only-inputs.",
        )


class Generator:
    """Successive draws of ids walk through the whole table before any id repeats."""

    def __init__(self, ports: Sequence[Port], domains: Mapping[str, Domain], seed: int) -> None:
        self._ports, self._domains = ports, domains
        self.rng = np.random.default_rng(seed)
        self._unused: dict[str, Array] = {}
        # The centre and spread of inputs that the model normalises, for the `framed` styles.
        self.frames: dict[str, tuple[Array, Array]] = {}

    def draw(self, shapes: Mapping[str, tuple[int, ...]], style: Style) -> dict[str, Array]:
        # Inputs of the same leading shape share their padding, as ids and their mask do.
        keeps: dict[tuple[int, ...], Array] = {}
        steps = next((shape[1] for shape in shapes.values() if len(shape) > 1), 8)
        feeds = {}
        for port in self._ports:
            domain, shape = self._domains[port.name], shapes[port.name]
            require_sane(port.name, shape)
            if domain.kind == "mask":
                values = keeps.setdefault(shape, self._padding(shape, style))
            elif domain.padded and style.padded and len(shape) > 1:
                keep = keeps.setdefault(shape[:2], self._padding(shape[:2], style))
                values = (self._values(port, domain, shape, style, steps).T * keep.T).T
            else:
                values = self._values(port, domain, shape, style, steps)
            with np.errstate(all="ignore"):
                feeds[port.name] = np.asarray(values).astype(numpy_dtype(port.dtype))
        return feeds

    def _padding(self, shape: tuple[int, ...], style: Style) -> Array:
        """Rows padded on the right, on the left, with holes, and not at all. Each keeps at least one position."""
        if len(shape) < 2 or shape[-1] == 1:
            keep = self.rng.random(shape) < 0.6
            return keep if keep.size < 2 or keep.any() else ~keep
        rows, length = math.prod(shape[:-1]), shape[-1]
        kept = self.rng.integers(max(1, length // 4), length, (rows, 1))
        right = np.arange(length) < kept
        holes = self.rng.permuted(right, axis=1)
        patterns = np.stack([right, right[:, ::-1], holes, np.ones_like(right)])
        choice = np.arange(rows) % 4 if style.padded else np.zeros(rows, int)
        if style.filled:
            choice = (np.arange(rows) + 3) % 4
        return patterns[choice if rows > 1 or not style.whole else choice + 1, np.arange(rows)].reshape(shape)

    def _values(self, port: Port, domain: Domain, shape: tuple[int, ...], style: Style, steps: int) -> Array:
        if domain.kind == "fixed":
            assert domain.values is not None
            return np.resize(domain.values, shape)
        if domain.kind == "words":
            return self._words(port, domain, shape)
        if domain.kind == "length":
            lengths = np.asarray(self.rng.integers(1, steps + 1, shape))
            lengths.flat[: int(style.filled)] = steps
            return lengths
        if domain.kind == "index":
            return self._ids(port.name, domain, shape, style.distinct)
        if port.dtype.startswith("complex"):
            return self._floats(shape, style) + 1j * self._floats(shape, style)
        if is_integer(port.dtype):
            return self._in_range(domain, shape, style) if domain.known else self._integers(port, domain, shape, style)
        if domain.known and style.special != "beyond":
            return self._spiced(self._in_range(domain, shape, style), style, port.dtype)
        values = self._floats(shape, style)
        if style.special == "framed" and port.name in self.frames:
            centre, spread = self.frames[port.name]
            values = centre + spread * values
        return self._spiced(values, style, port.dtype)

    def _integers(self, port: Port, domain: Domain, shape: tuple[int, ...], style: Style) -> Array:
        top = min(max(10, int(10 * style.scale)), integer_limits(port.dtype).max)
        signed = domain.low < 0 and not style.uniform and not domain.positive
        return self.rng.integers(-top if signed else int(domain.positive), top + 1, shape)

    def _floats(self, shape: tuple[int, ...], style: Style) -> Array:
        values = (self.rng.random if style.uniform else self.rng.standard_normal)(shape, np.float32)
        if (smooth := self._smooth(shape)) is not None:
            # In place, as an image may be huge.
            values *= 0.35 if style.uniform else 0.7
            smooth -= 0 if style.uniform else 0.5
            smooth *= 0.65 if style.uniform else 2.4
            values += smooth
            del smooth
        values = values * style.scale
        return np.rint(values) if style.whole else values

    def _smooth(self, shape: tuple[int, ...]) -> Array | None:
        """Patches in 0..1 for an image. White noise averages out, so every noise image looks alike to a deep model."""
        if len(shape) < 4 or sum(size >= 16 for size in shape[1:]) < 2:
            return None
        sides = [axis > 0 and size >= 16 for axis, size in enumerate(shape)]
        coarse = self.rng.random([self.rng.integers(2, 8) if side else size for side, size in zip(sides, shape)])
        # Each image and channel gets its own brightness, which is what survives a global average.
        coarse **= np.exp(self.rng.uniform(-1, 1, np.where(sides, 1, shape)))
        picks = [np.arange(size) * have // size for size, have in zip(shape, coarse.shape)]
        return coarse.astype(np.float32)[np.ix_(*picks)]

    def _in_range(self, domain: Domain, shape: tuple[int, ...], style: Style) -> Array:
        low, high = domain.low, domain.high
        if not (math.isfinite(low) and math.isfinite(high)):
            spread = np.abs(self._floats(shape, style))
            values = low + spread if math.isfinite(low) else high - spread if math.isfinite(high) else spread
            return np.rint(values) if domain.whole else values
        share = self._floats(shape, UNIT).astype(np.float64)
        if style.stretched:  # crowd the ends, where clamps and thresholds are
            share = np.clip(1.5 * share - 0.25, 0, 1)
        if domain.whole:
            low, high = math.ceil(low), math.floor(high)
            return np.minimum(np.floor(low + share * (high - low + 1)), high)
        return np.clip(low * (1 - share) + high * share, low, high)

    def _spiced(self, values: Array, style: Style, dtype: str) -> Array:
        if style.special == "ties":
            return np.rint(values * 2) / 2
        if style.special == "constant":
            return np.broadcast_to(
                values[tuple(slice(1 if axis else None) for axis in range(values.ndim))], values.shape
            )
        tiny = float_format(dtype)[1]
        choices = {"zeros": [0.0, -0.0, tiny, -tiny], "non-finite": [np.nan, np.inf, -np.inf]}.get(style.special or "")
        if choices is None or not np.size(values):
            return values
        chosen = self.rng.random(np.shape(values)) < (0.5 if style.special == "zeros" else 0.1)
        values = np.where(chosen, self.rng.choice(choices, np.shape(values)), values)
        values.flat[0] = choices[0]
        return values

    def _ids(self, name: str, domain: Domain, shape: tuple[int, ...], distinct: int | None = None) -> Array:
        if len(shape) > 1 and distinct and shape[-1] > distinct:
            # Each row from a few ids of its own. Evenly spread ones all average alike, and a max hides the low ones.
            own = self._ids(name, domain, (*shape[:-1], distinct))
            return np.take_along_axis(own, self.rng.integers(distinct, size=shape), -1)
        low, high, count = int(max(domain.low, -(2**31))), int(min(domain.high, 2**31 - 1)), math.prod(shape)
        if high - low > 2**24:
            return self.rng.integers(low, high + 1, shape)
        unused = self._unused.get(name)
        if unused is None:  # the ends first: that is where a table is cut short
            unused = np.concatenate([[high, low], self.rng.permutation(np.arange(low + 1, high))])
        if unused.size < count:
            unused = np.concatenate([unused, self.rng.integers(low, high + 1, count - unused.size)])
        self._unused[name] = unused[count:]
        return unused[:count].reshape(shape)

    def aim_ids(self, name: str, ids: Array) -> None:
        """Make the next draws of `name` start with these ids."""
        self._unused[name] = self.rng.permutation(ids)

    def _words(self, port: Port, domain: Domain, shape: tuple[int, ...]) -> Array:
        known = domain.values if domain.values is not None else as_strings(_PLAIN_WORDS)
        extra = np.arange(max(1, known.size // 10) if domain.origin != "your data" else 0)
        strange = as_strings([f"unseen{i}" for i in extra]) if port.dtype == STRING else known.max() + 1 + extra
        pool = np.concatenate([known, strange])
        if not domain.sentences:
            return pool[self.rng.integers(pool.size, size=shape)] if shape else pool[:1].reshape(())
        texts = [
            b" ".join(pool[self.rng.integers(pool.size, size=self.rng.integers(2, 12))])
            for _ in range(math.prod(shape))
        ]
        return as_strings(texts).reshape(shape)
