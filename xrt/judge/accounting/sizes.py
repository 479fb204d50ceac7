"""How the shapes of tensors follow the sizes that a model's inputs leave open."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from xrt.core.tensors import Array, Tensors

Axis = tuple[str, int]
Shape = tuple[int, ...]


def resized(array: Array, shape: Shape, rng: np.random.Generator) -> Array:
    """Elements drawn from `array`, each keeping its place on the axes that stay, as a column keeps its meaning."""
    if array.shape == shape:
        return array
    if not array.size:
        return np.zeros(shape, array.dtype)
    places = np.indices(shape, sparse=True)
    index = [
        place if old == new else rng.integers(old, size=shape) for place, old, new in zip(places, array.shape, shape)
    ]
    return np.asarray(array[tuple(index)])


def tied_axes(examples: Sequence[Tensors], open_axes: Sequence[Axis]) -> list[tuple[Axis, ...]]:
    """Axes that are equal in every example are taken to be one size."""
    groups: dict[tuple[object, ...], list[Axis]] = {}
    for name, axis in open_axes:
        sizes = [feeds[name].shape[axis] for feeds in examples]
        # Two axes of one input, such as height and width, are free of each other however alike the examples.
        twins = sum(other == name for other, _ in groups.get((0, *sizes), ()))
        groups.setdefault((axis if twins else 0, *sizes), []).append((name, axis))
    return [tuple(group) for group in groups.values()]


@dataclass(frozen=True, eq=False)
class Size:
    """One open size: the input axes that have it, and what it was in the first probe and in its own."""

    axes: tuple[Axis, ...]
    usual: int
    grown: int
    # The shape of each tensor in its own probe.
    shapes: Mapping[str, Shape]

    @property
    def is_batch(self) -> bool:
        return self.axes[0][1] == 0

    def slopes(self, name: str, shape: Shape) -> list[float]:
        """How much each axis of a tensor grows with it. `shape` is the tensor's in the first probe."""
        grown = self.shapes.get(name, shape)
        if len(grown) != len(shape):
            return [0.0] * len(shape)
        return [(after - before) / (self.grown - self.usual) for before, after in zip(shape, grown)]

    def stretch(self, name: str, shape: Shape, value: int) -> list[float]:
        """By what factor each axis changes when this size is `value`."""
        return [
            max(before + slope * (value - self.usual), 1) / before if slope and before else 1.0
            for before, slope in zip(shape, self.slopes(name, shape))
        ]


def shape_at(name: str, shape: Shape, chosen: Sequence[tuple[Size, int]]) -> Shape:
    """Exact for the inputs, and for other tensors as long as they grow in proportion."""
    factors = [size.stretch(name, shape, value) for size, value in chosen]
    return tuple(round(before * math.prod(factor[axis] for factor in factors)) for axis, before in enumerate(shape))
