"""Pair the tensors of two runs by value, across layouts. Names are no guide: exporters reuse them for other values."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from xrt.core.tensors import STRING, Array, Tensors, dtype_name, float_format, is_float
from xrt.graphs.graph import Graph

# A tensor's noise is that of its noisiest element, so a lower limit than for outputs is as safe.
NOISE_LIMIT = 16
STEP_LIMIT = 32
_SAMPLE = 256
_MAX_RANK = 5


@dataclass(frozen=True)
class Layout:
    """Reshape to `view`, transpose by `perm`, and reshape to `shape`."""

    view: tuple[int, ...]
    perm: tuple[int, ...]
    shape: tuple[int, ...]

    def moved(self, array: Array) -> Array:
        return array.reshape(self.view).transpose(self.perm)

    def __call__(self, array: Array) -> Array:
        return self.moved(array).reshape(self.shape)

    @property
    def keeps_axes(self) -> bool:
        return [self.view[axis] for axis in self.perm] == [size for size in self.shape if size != 1]


def layouts(ours: tuple[int, ...], theirs: tuple[int, ...]) -> Iterator[Layout]:
    """The ways to lay a tensor out in another shape of the same size, the usual ones first."""
    solid, target = (tuple(size for size in shape if size != 1) for shape in (ours, theirs))
    yield Layout(solid, tuple(range(len(solid))), theirs)
    if len(target) > len(solid):
        for perm in list(itertools.permutations(range(len(target))))[1:] if len(target) <= _MAX_RANK else ():
            yield Layout(tuple(target[axis] for axis in np.argsort(perm)), perm, theirs)
    elif len(solid) <= _MAX_RANK:
        perms = list(itertools.permutations(range(len(solid))))[1:]
        last = len(solid) - 1
        usual = [(0, last, *range(1, last)), (last, *range(last))]  # channels first, with a batch and without
        for perm in sorted(perms, key=lambda perm: perm not in usual):
            layout = Layout(solid, perm, theirs)
            if len(solid) > len(target) or layout.keeps_axes:
                yield layout


@dataclass
class Taps:
    """One stepped run: its graph, each tensor's value, and one noise figure for each."""

    graph: Graph
    values: dict[str, Array]
    noise: Mapping[str, float] = field(default_factory=dict)
    # The float type whose step applies, if coarser than a tensor's own, and the limits' share for half precision.
    coarsest: str = "float32"
    # The ops as the worker ran them.
    steps: Sequence[Mapping[str, Any]] = ()
    _energies: dict[str, float] = field(default_factory=dict)

    def allowed(self, name: str, value: Array) -> Array:
        """How far from `value`, which is this tensor or a part of it, a healthy result can be."""
        if not is_float(dtype_name(value)):
            return np.zeros(value.shape)
        share = 1 if self.coarsest == "float32" else 1 / 8
        epsilon = max(float_format(dtype_name(value))[0], float_format(self.coarsest)[0] if share < 1 else 0)
        sizes = np.abs(value if value.dtype.itemsize >= 4 else value.astype(np.float32))
        return np.asarray(
            sizes * (STEP_LIMIT * share * epsilon) + (NOISE_LIMIT * share * self.noise.get(name, 0) + 2e-38)
        )

    def score(self, name: str, actual: Array | None, expected: Array | None = None) -> float:
        """The worst error in units of what is allowed. `expected` is this tensor in `actual`'s layout."""
        expected = self.values[name] if expected is None else expected
        if not isinstance(actual, np.ndarray) or actual.shape != expected.shape:
            return math.inf
        if not is_float(dtype_name(expected)) or dtype_name(actual) == STRING:
            if expected.dtype.kind == "c":
                return float(
                    np.abs(actual - expected).max(initial=0) / (1e-4 * np.abs(expected).max(initial=0) + 1e-30)
                )
            return 0.0 if np.array_equal(actual, expected) else math.inf
        wide = np.float64 if expected.dtype == np.float64 else np.float32
        with np.errstate(all="ignore"):
            actual, want = actual.astype(wide, copy=False), expected.astype(wide, copy=False)
            scores = np.abs(actual - want) / self.allowed(name, expected)
            if not np.isnan(worst := scores.max(initial=0)):
                return float(worst)
            same = (actual == want) | (np.isnan(actual) & np.isnan(want))
            return float(np.where(same, 0, np.nan_to_num(scores, nan=np.inf, posinf=np.inf)).max())

    def energy(self, name: str) -> float:
        if name not in self._energies:
            self._energies[name] = _energy(self.values[name])
        return self._energies[name]


@dataclass(frozen=True)
class Match:
    source: str
    layout: Layout
    score: float


def _energy(array: Array) -> float:
    """The root mean square, which no layout changes."""
    if array.dtype.kind in "Oc" or not array.size:
        return 0.0
    flat = array.ravel("K").astype(np.float32, copy=False)
    with np.errstate(all="ignore"):
        total = float(flat @ flat)
        if not math.isfinite(total):
            finite = flat[np.isfinite(flat)].astype(np.float64)
            total = float(finite @ finite)
    return math.sqrt(total / array.size)


def is_telling(array: Array) -> bool:
    """A tensor of one repeated value would match anything like it."""
    if array.size < 2:
        return array.size == 1 and is_float(dtype_name(array)) and not float(array.item()).is_integer()
    head = array.flat[:_SAMPLE]
    return bool((head != head[0]).any() or (array != head[0]).any())


@functools.cache
def sample_of(size: int) -> Array | slice:
    return np.random.default_rng(0).integers(size, size=_SAMPLE) if size > _SAMPLE else slice(None)


def correlation(ours: Array, theirs: Array) -> float:
    if ours.dtype.kind in "Oc" or theirs.dtype.kind in "Oc":
        return 0.0
    with np.errstate(all="ignore"):
        a, b = (np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0) for x in (ours, theirs))
        a, b = a - a.mean(), b - b.mean()
        return float(np.nan_to_num(abs(a @ b) / (np.linalg.norm(a) * np.linalg.norm(b))))


class Aligner:
    def __init__(self, source: Taps) -> None:
        self.source = source
        self._by_size: dict[int, list[str]] = defaultdict(list)
        for name, value in source.values.items():
            # A tensor that is all rounding noise, like the mean of centred values, would match any other such.
            if name in source.graph.varying and not 0 < source.energy(name) < source.noise.get(name, 0) * NOISE_LIMIT:
                self._by_size[value.size].append(name)

    def match(self, value: Array) -> list[Match]:
        """Every source tensor that holds these values, in running order."""
        if not is_telling(value):
            return []
        source, energy, picks = self.source, _energy(value), sample_of(value.size)
        slack = 1e-3 if source.coarsest == "float32" else 5e-2
        found: list[Match] = []
        head = value.flat[picks]
        for name in self._by_size[value.size]:
            if abs(source.energy(name) - energy) > slack * energy + NOISE_LIMIT * source.noise.get(name, 0):
                continue
            ours = source.values[name]
            for layout in layouts(ours.shape, value.shape):
                moved = layout.moved(ours)
                if source.score(name, head, moved.flat[picks]) <= 1:
                    if (score := source.score(name, value.reshape(moved.shape), moved)) <= 1:
                        found.append(Match(name, layout, score))
                        break
        return found

    def match_all(self, values: Tensors, names: Iterable[str]) -> dict[str, list[Match]]:
        found = {name: self.match(values[name]) for name in names if isinstance(values.get(name), np.ndarray)}
        return {name: matches for name, matches in found.items() if matches}
