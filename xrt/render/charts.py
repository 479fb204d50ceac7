"""The geometry of the HTML page's charts. Every position is a percentage of its chart."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from xrt.core.report import Box, Comparison, DepthPoint, InvariantSummary, LayerLoss

# Beyond this many layers their names would overlap, so only the ends and the faulty ones are named.
MAX_NAMED_LAYERS = 36
# The axis of error / allowed spans at least these powers of ten, and at most the last.
_LOWEST_POWER, _LEAST_POWER, _HIGHEST_POWER = -2, 2, 12


@dataclass(frozen=True)
class Column:
    point: DepthPoint
    height: float
    named: bool


@dataclass(frozen=True)
class DepthChart:
    columns: list[Column]
    ticks: list[tuple[float, str]]
    allowed: float


def depth_chart(points: Sequence[DepthPoint]) -> DepthChart:
    largest = max((point.score for point in points if math.isfinite(point.score)), default=1)
    top = min(max(math.ceil(math.log10(max(largest, 1))), _LEAST_POWER), _HIGHEST_POWER)

    def height(score: float) -> float:
        power = math.log10(max(score, 10.0**_LOWEST_POWER)) if math.isfinite(score) else top
        return round(100 * (min(power, top) - _LOWEST_POWER) / (top - _LOWEST_POWER), 2)

    few = len(points) <= MAX_NAMED_LAYERS
    marked = [index for index, point in enumerate(points) if point.faulty]
    gap = len(points) / MAX_NAMED_LAYERS
    ends = [end for end in (0, len(points) - 1) if all(abs(end - index) > gap for index in marked)]
    return DepthChart(
        [Column(point, height(point.score), few or point.faulty or i in ends) for i, point in enumerate(points)],
        [
            (height(10.0**p), f"{10.0**p:g}" if p < 4 else f"1e{p}")
            for p in range(_LOWEST_POWER, top + 1, 1 + (top > 4))
        ],
        height(1),
    )


def largest_losses(layers: Sequence[LayerLoss]) -> list[LayerLoss]:
    largest = sorted(layers, key=lambda layer: -layer.share)[:MAX_NAMED_LAYERS]
    return [layer for layer in layers if layer in largest]


@dataclass(frozen=True)
class Span:
    left: float
    width: float


@dataclass(frozen=True)
class RangeChart:
    invariant: InvariantSummary | None
    allowed: Span | None
    spans: dict[str, Span]


def _spaced(bounds: tuple[float, float] | None, low: float, high: float, value: float) -> float:
    """Linear inside the allowed range and logarithmic outside, so that one wild value does not squash the rest."""
    if bounds is None or not 0 < bounds[1] - bounds[0] < math.inf or not math.isfinite(value):
        return value / 2  # so that the ends of float64 do not overflow
    inside, width = min(max(value, bounds[0]), bounds[1]), bounds[1] - bounds[0]

    def beyond(distance: float) -> float:
        return math.log(abs(distance) + width) - math.log(width)

    farthest = max(beyond(min(low - bounds[0], 0)), beyond(max(high - bounds[1], 0)), 1)
    return (inside - bounds[0]) / width + math.copysign(beyond(value - inside) / farthest, value - inside)


def range_chart(found: Mapping[str, Comparison], invariant: InvariantSummary | None) -> RangeChart | None:
    """Each target's smallest to largest value, on one axis with the range that the output must stay in."""
    seen = {target: (c.low, c.high) for target, c in found.items() if c.low is not None and c.high is not None}
    bounds = None
    if invariant and invariant.low is not None and invariant.high is not None:
        bounds = invariant.low, invariant.high
    finite = [end for ends in (*seen.values(), bounds or ()) for end in ends if math.isfinite(end)]
    if not seen or not finite:
        return None
    low, high = min(finite), max(finite)
    spaced = functools.partial(_spaced, bounds, low, high)

    def position(value: float) -> float:
        share = (spaced(value) - spaced(low)) / (spaced(high) - spaced(low) or 1)  # an infinite end is in the margin
        return min(max(4 + 92 * share, 0), 100) if not math.isnan(share) else 0

    def span(ends: tuple[float, float]) -> Span:
        return Span(round(position(ends[0]), 2), round(position(ends[1]) - position(ends[0]), 2))

    return RangeChart(invariant, span(bounds) if bounds else None, {name: span(ends) for name, ends in seen.items()})


# A drawing's width, its boxes' left edge and height, and the distance between their tops.
WIDTH, LEFT, BOX, PITCH = 340, 44, 40, 58


def edges(boxes: Sequence[Box]) -> Iterator[str]:
    """SVG paths: straight down to the next box, and round the left side to a later one."""
    for index, box in enumerate(boxes):
        for source in box.reads:
            top, bottom, bulge = source * PITCH, index * PITCH, max(LEFT - 14 * (index - source), -8)
            if index == source + 1:
                yield f"M{(WIDTH + LEFT) // 2} {top + BOX}V{bottom}"
            else:
                yield f"M{LEFT} {top + BOX - 12}C{bulge} {top + BOX} {bulge} {bottom + 12} {LEFT} {bottom + 12}"


def ending(text: str, most: int = 42) -> str:
    """Names differ at their ends."""
    return text if len(text) <= most else "\u2026" + text[1 - most :]
