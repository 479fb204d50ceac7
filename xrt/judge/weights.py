"""Compare the source's weights with an ONNX file's, allowing for transposes, reordering and folded scales."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from xrt.core.tensors import Array, Tensors, is_float, numpy_dtype
from xrt.graphs.graph import REARRANGEMENTS, Graph, Node, names

# Fewer elements than this match by chance, and any fault in them shows in the outputs.
MIN_SIZE = 4
_SAMPLE, _RUN = 512, 9
# Folding a scale into a weight rounds two or three times.
_FOLD_ERROR = 2.0**-20
_RELATED = 0.9
_ELEMENTWISE = names("Add AddV2 Sub Mul Div RealDiv Min Max Minimum Maximum Where Select SelectV2")
_GATED = ("LSTM", "GRU", "RNN")
_KERNEL_LAYOUTS = {"Conv2D": (3, 2, 0, 1), "Conv3D": (4, 3, 0, 1, 2)}


@dataclass(frozen=True, eq=False)
class Difference:
    """`kind` is rounded, altered, transposed, scaled or different. `mended` is what the file should hold."""

    source: str
    file: str
    kind: str
    detail: str
    mended: Array | None = None

    @property
    def certain(self) -> bool:
        """No rewriting that keeps the function could have done this."""
        return self.kind in ("rounded", "altered", "transposed")


@dataclass
class WeightReport:
    matched: list[str] = field(default_factory=list)
    differences: list[Difference] = field(default_factory=list)
    # No counterpart was found: folded into something else, or split.
    unmatched: list[str] = field(default_factory=list)
    stale: bool = False


def comparable(graph: Graph) -> list[str]:
    """The weights that an export should carry unchanged. One that meets only other constants may be folded away."""
    found = []
    for name, constant in graph.constants.items():
        if is_float(constant.dtype) and constant.size >= MIN_SIZE:
            readers = _readers(graph, name)
            if readers and all(not graph.varying.isdisjoint(node.inputs) for node in readers):
                found.append(name)
    return found


def _readers(graph: Graph, tensor: str) -> list[Node]:
    found = []
    for node in graph.consumers.get(tensor, ()):
        moves = node.op in REARRANGEMENTS and graph.varying.isdisjoint(node.inputs)
        found += [r for name in node.outputs for r in _readers(graph, name)] if moves else [node]
    return found


def is_grid(graph: Graph, name: str) -> bool:
    """Anchors and edges have two axes, as trained matrices do. But converters fold them into their neighbours."""
    readers = _readers(graph, name)
    return bool(readers) and all(node.op in _ELEMENTWISE for node in readers)


def _fingerprint(weight: Array) -> tuple[int, int]:
    """Equal for any reordering of the same float32 values."""
    bits = np.ascontiguousarray(weight, np.float32).view(np.uint32)
    return weight.size, int(bits.sum(dtype=np.uint64))


def layouts(weight: Array) -> Iterator[Array]:
    solid = weight.squeeze()
    for perm in itertools.permutations(range(solid.ndim)) if solid.ndim <= 5 else [range(solid.ndim)]:
        yield solid.transpose(tuple(perm))


def _likeness(ours: Array, theirs: Array) -> float:
    with np.errstate(all="ignore"):
        ours, theirs = np.nan_to_num(ours.astype(np.float64)), np.nan_to_num(theirs.astype(np.float64))
        equal = np.mean((ours == theirs) & (ours != np.rint(ours)))
        a, b = ours - ours.mean(), theirs - theirs.mean()
        correlation = np.nan_to_num(a @ b / (np.linalg.norm(a) * np.linalg.norm(b)))
        # Folded scales differ by channel, and leave only the signs alike.
        signs = (
            abs(np.mean(np.sign(ours) * np.sign(theirs))) if ours.size >= 32 and 0.2 < np.mean(ours > 0) < 0.8 else 0
        )
    return float(max(2 * equal, correlation, signs))


def _channel_likeness(ours: Array, theirs: Array) -> float:
    """Each row is a run from one channel, where a folded scale of any size or sign keeps the two in proportion."""
    with np.errstate(all="ignore"):
        a, b = np.nan_to_num(ours.astype(np.float64)), np.nan_to_num(theirs.astype(np.float64))
        cosines = np.abs((a * b).sum(1)) / (np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1))
    return float(np.mean(np.nan_to_num(cosines) > 0.999))


def _nearest(weight: Array, candidates: Tensors) -> Iterator[tuple[float, str, Array]]:
    rng = np.random.default_rng(0)
    picks = rng.integers(weight.size, size=_SAMPLE) if weight.size > _SAMPLE else slice(None)
    samples = [(layout.flat[picks], layout) for layout in layouts(weight)]
    for name, theirs in candidates.items():
        if theirs.size != weight.size:
            continue
        sample, channel = theirs.flat[picks], theirs.size // len(theirs)
        scores = [_likeness(ours, sample) for ours, _ in samples]
        if channel >= _RUN and max(scores) <= _RELATED:
            runs = rng.integers(len(theirs), size=(_SAMPLE // _RUN, 1)) * channel + np.arange(_RUN)
            scores = [max(s, _channel_likeness(w.flat[runs], theirs.flat[runs])) for s, (_, w) in zip(scores, samples)]
        yield max(scores), name, samples[int(np.argmax(scores))][1]


def _rounding(ours: Array, theirs: Array) -> str | None:
    def fits(weight: Array, dtype: str) -> bool:
        with np.errstate(all="ignore"):
            parts = (weight.flat[:_SAMPLE], weight)  # the first few nearly always settle it
            return all(np.array_equal(part.astype(numpy_dtype(dtype)).astype(np.float32), part) for part in parts)

    return next((dtype for dtype in ("bfloat16", "float16") if fits(theirs, dtype) and not fits(ours, dtype)), None)


def _unscaled(ours: Array, theirs: Array, depthwise: bool) -> Array:
    """`ours` under the per-channel scale nearest `theirs`. A depthwise kernel's channels span two axes."""
    best, fewest = ours, ours.size + 1
    axes = [(axis,) for axis in range(ours.ndim)] + ([(0, 1), (ours.ndim - 2, ours.ndim - 1)] if depthwise else [])
    for kept in axes if ours.ndim > 1 else [()]:
        rows = [np.moveaxis(w, kept, range(len(kept))).reshape(*(w.shape[a] for a in kept), -1) for w in (ours, theirs)]
        below, above = (each[..., :: max(1, each.shape[-1] // 64)] for each in rows)
        with np.errstate(all="ignore"):
            ratios = np.sort(np.where(below != 0, above / below, np.nan), -1)
        middle = np.maximum((~np.isnan(ratios)).sum(-1, keepdims=True) - 1, 0) // 2
        scale = np.nan_to_num(np.take_along_axis(ratios, middle, -1), nan=1.0)
        scaled = ours * scale.reshape([size if axis in kept else 1 for axis, size in enumerate(ours.shape)])
        if (misses := int(np.count_nonzero(~_close(scaled, theirs)))) < fewest:
            best, fewest = scaled, misses
        if not fewest:
            break
    return best


def _close(ours: Array, theirs: Array) -> Array:
    with np.errstate(all="ignore"):
        close = np.abs(theirs - ours) <= np.abs(ours) * _FOLD_ERROR + 2.0**-126  # a third of the time of `isclose`
        return close if np.isfinite(ours).all() else np.isclose(theirs, ours, _FOLD_ERROR, 2.0**-126, equal_nan=True)


def _in_any_order(ours: Array, theirs: Array, gated: bool) -> tuple[str, str] | None:
    """For values that are stored in an order which no transpose gives. That is right only for `gated` layers."""
    if (dtype := _rounding(ours, theirs)) and np.array_equal(
        np.sort(ours.astype(numpy_dtype(dtype)).astype(np.float32), None), np.sort(theirs, None)
    ):
        return "rounded", f"rounded to {dtype}"
    telling = np.unique(ours[ours != np.rint(ours)])
    # Weights on a coarse grid share values by chance, and then few of them are distinct.
    if telling.size <= 0.9 * ours.size or not 0.7 < np.isin(telling, theirs).mean() < 1:
        return None
    values, counts = np.unique(ours, return_counts=True)
    held = np.sort(theirs, None)
    lost = int(np.maximum(counts - (held.searchsorted(values, "right") - held.searchsorted(values)), 0).sum())
    if gated:
        return "altered", f"altered in {lost:,} of {ours.size:,} elements"
    fitting = [layout for layout in layouts(ours) if layout.shape == theirs.squeeze().shape] or [ours]
    moved = min(np.count_nonzero(layout.ravel() != theirs.ravel()) for layout in fitting)
    return "altered", f"altered in {moved:,} of {ours.size:,} elements (all but {lost:,} of its values are still there)"


def _classify(source: str, file: str, layout: Array, stored: Array, likeness: float, gated: bool) -> Difference | None:
    ours, theirs = layout.astype(np.float32, order="C"), stored.reshape(layout.shape).astype(np.float32)
    plain = ours.reshape(stored.shape)
    if likeness < _RELATED and (reordered := _in_any_order(ours, theirs.reshape(stored.shape), gated)):
        return Difference(source, file, *reordered)
    for scaled in (False, True):
        expected = _unscaled(ours, theirs, ours.ndim > 3 and stored.shape[1:2] == (1,)) if scaled else ours
        wrong = ~_close(expected, theirs)
        if not wrong.any():
            return Difference(source, file, "scaled", "scaled", plain) if scaled else None
        mended = expected.reshape(stored.shape)
        with np.errstate(all="ignore"):
            dtype = _rounding(ours, theirs)
            near = dtype and np.median(np.abs(expected - theirs)) <= 2.0**-8 * np.median(np.abs(expected))
        if near:
            return Difference(source, file, "rounded", f"rounded to {dtype}", mended)
        # A fitted scale explains one element of each channel for nothing, so it needs a clear majority.
        if np.count_nonzero((kept := ours[~wrong]) != np.rint(kept)) >= max((0.75 if scaled else 0.25) * ours.size, 3):
            how = "zeroed" if not theirs[wrong].any() else "altered"
            return Difference(
                source, file, "altered", f"{how} in {int(wrong.sum()):,} of {wrong.size:,} elements", mended
            )
    return Difference(source, file, "different", "changed slightly" if likeness > _RELATED else "different", plain)


def _expected_layout(source: Graph, name: str, weight: Array, file: Graph, stored: str) -> Array | None:
    """How the file must hold a weight, where both sides feed it straight to a product or a convolution."""
    ours, theirs = source.consumers.get(name, []), file.consumers.get(stored, [])
    if len(ours) != 1 or len(theirs) != 1 or ours[0].inputs[1:2] != (name,) or theirs[0].inputs[1:2] != (stored,):
        return None
    if "MatMul" in ours[0].op + "." and theirs[0].op in ("MatMul", "Gemm") and weight.ndim == 2:
        flips = [
            bool(node.attrs.get(key)) for node in (ours[0], theirs[0]) for key in ("transpose_b", "adj_y", "transB")
        ]
        return weight.T if sum(flips) % 2 else weight
    if ours[0].op in _KERNEL_LAYOUTS and theirs[0].op == "Conv" and weight.ndim == len(_KERNEL_LAYOUTS[ours[0].op]):
        return weight.transpose(_KERNEL_LAYOUTS[ours[0].op])
    return weight if ours[0].op == theirs[0].op == "Conv" else None


def _turned_back(expected: Array, stored: Array) -> Array | None:
    """`stored` with its axes in the order that makes it `expected` under a per-channel scale, if it has another."""
    for index, layout in enumerate(layouts(stored)):
        if layout.shape == expected.squeeze().shape:
            turned = layout.reshape(expected.shape).astype(np.float32)
            if _close(_unscaled(expected.astype(np.float32), turned, expected.shape[1:2] == (1,)), turned).all():
                return turned if index else None
    return None


@dataclass(frozen=True)
class _Sides:
    source: Graph
    ours: Tensors
    file: Graph
    theirs: Tensors

    def expected(self, name: str, stored: str) -> Array | None:
        found = _expected_layout(self.source, name, self.ours[name], self.file, stored)
        return found if found is not None and found.shape == self.theirs[stored].shape else None

    def transposed(self, name: str, stored: str) -> Difference | None:
        """For two weights that hold the same values."""
        expected, held = self.expected(name, stored), self.theirs[stored]
        if expected is None or np.array_equal(expected, held, True):
            return None
        turned = any(np.array_equal(layout.reshape(held.shape), held) for layout in layouts(self.ours[name]))
        return Difference(name, stored, "transposed", "transposed", expected) if turned else None

    def difference(self, name: str, stored: str, layout: Array, likeness: float) -> Difference | None:
        expected, held = self.expected(name, stored), self.theirs[stored]
        layout = expected if likeness < 0.5 and expected is not None else layout
        gated = any(node.op in _GATED for node in _readers(self.file, stored))
        if not (found := _classify(name, stored, layout, held, likeness, gated)):
            return None
        if found.kind == "scaled" and expected is not None and not np.array_equal(expected.ravel(), layout.ravel()):
            if (turned := _turned_back(expected, held)) is not None:
                return Difference(name, stored, "transposed", "transposed", turned)
        return found


def _pair_equals(sides: _Sides, report: WeightReport) -> dict[str, Array]:
    """Sort the source's weights by whether the file has their values. Returns the file's others."""
    by_print, free = defaultdict(list), dict(sides.theirs)
    for name, weight in sides.theirs.items():
        by_print[_fingerprint(weight)].append(name)
    for name, weight in sides.ours.items():
        same = by_print[_fingerprint(weight)]
        for stored in same:
            free.pop(stored, None)
        if len(same) == 1 and (difference := sides.transposed(name, same[0])):
            report.differences.append(difference)
        else:
            (report.matched if same else report.unmatched).append(name)
    return free


def _pair_nearest(sides: _Sides, free: dict[str, Array], report: WeightReport) -> None:
    matches = [(*match, name) for name in report.unmatched for match in _nearest(sides.ours[name], free)]
    for likeness, stored, layout, name in sorted(matches, key=lambda match: -match[0]):
        if stored not in free or name not in report.unmatched:
            continue
        difference = sides.difference(name, stored, layout, likeness)
        # A bias absorbs whatever is folded into it, so an unlike vector is no evidence.
        if difference and difference.kind == "different" and likeness <= _RELATED and sides.ours[name].ndim < 2:
            continue
        report.unmatched.remove(name)
        del free[stored]
        report.matched += [name] if difference is None or difference.kind == "scaled" else []
        report.differences += [difference] if difference else []


def compare(source: Graph, ours: Tensors, file: Graph, theirs: Tensors) -> WeightReport:
    sides, report = _Sides(source, ours, file, theirs), WeightReport()
    _pair_nearest(sides, _pair_equals(sides, report), report)
    matrices = [name for name, weight in ours.items() if weight.ndim >= 2 and not is_grid(source, name)]
    report.stale = 2 * sum(d.kind == "different" and d.source in matrices for d in report.differences) > len(matrices)
    return report
