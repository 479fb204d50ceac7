"""The values that a quantised tensor can take, and the places in a file that round to them."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import numpy as np

from xrt.core.tensors import Array, float_format, integer_limits, is_float, numpy_dtype

# Converters to float16 keep magnitudes within these, or within wider limits.
_HALF_LIMITS = 1e-7, 1e4


@dataclass(frozen=True, eq=False)
class Grid:
    """`scale` and `zero` broadcast against the tensor. A float `dtype` has neither."""

    dtype: str
    scale: Array = dataclasses.field(default_factory=lambda: np.ones((), np.float32))
    zero: Array = dataclasses.field(default_factory=lambda: np.zeros((), np.float32))
    per: str = "tensor"  # or channel, or block

    @classmethod
    def of(
        cls, dtype: str, scale: Array, zero: Array | None, shape: tuple[int, ...], axis: int, block: int = 0
    ) -> Grid:
        def spread(values: Array) -> Array:
            values = values.astype(np.float32)
            if values.size == 1:
                return values.reshape(())
            if block:
                return np.take(np.repeat(values, block, axis), range(shape[axis]), axis)
            return values.reshape([-1 if i == axis % len(shape) else 1 for i in range(len(shape))])

        per = "tensor" if scale.size == 1 else "block" if block else "channel"
        return cls(dtype, spread(scale), spread(np.zeros(1) if zero is None else zero), per)

    @classmethod
    def spanning(cls, dtype: str, low: float, high: float) -> Grid:
        """As a calibration, or DynamicQuantizeLinear, chooses one."""
        limits, low32, high32 = integer_limits(dtype), np.float32(min(low, 0)), np.float32(max(high, 0))
        scale = np.float32((high32 - low32) / np.float32(limits.max - limits.min)) or np.float32(1)
        return cls(dtype, np.asarray(scale), np.asarray(np.rint(limits.min - low32 / scale), np.float32))

    @property
    def limits(self) -> tuple[int, int]:
        limits = integer_limits(self.dtype)
        return int(limits.min), int(limits.max)

    @property
    def span(self) -> tuple[float, float]:
        ends = [self.real(np.asarray(end)) for end in self.limits]
        return float(np.minimum(*ends).min()), float(np.maximum(*ends).max())

    def is_like(self, other: Grid) -> bool:
        return np.allclose(self.scale, other.scale, 1e-5, 0) and np.array_equal(self.zero, other.zero)

    def real(self, levels: Array) -> Array:
        return np.asarray((levels.astype(np.float32) - self.zero) * self.scale)

    def levels(self, values: Array) -> Array:
        """Before rounding."""
        with np.errstate(all="ignore"):
            return np.asarray(np.clip(values / self.scale + self.zero, *self.limits))

    def rounded(self, values: Array, dither: Array | float = 0.0) -> Array:
        """`dither`, in steps, decides near ties."""
        with np.errstate(all="ignore"):
            if is_float(self.dtype):
                return values.astype(numpy_dtype(self.dtype)).astype(values.dtype)
            low, high = (np.float32(end) - self.zero for end in self.limits)
            return np.asarray(np.clip(np.rint(values / self.scale + dither), low, high) * self.scale, values.dtype)

    def misfit(self, held: Array, wanted: Array) -> Array:
        """How many steps `held` is from `wanted`. A value beyond the grid's ends belongs at the nearer end."""
        with np.errstate(all="ignore"):
            if not is_float(self.dtype):
                ends = [self.real(np.asarray(end)) for end in self.limits]
                wanted = np.clip(wanted, np.minimum(*ends), np.maximum(*ends))
                # A 32-bit bias has more levels than float32 can tell apart.
                return np.nan_to_num((held - wanted) / (np.abs(self.scale) + 2.0**-18 * np.abs(wanted)))
            held, wanted = (np.clip(side, -_HALF_LIMITS[1], _HALF_LIMITS[1]) for side in (held, wanted))
            return np.nan_to_num((held - wanted) / (np.abs(wanted) * float_format(self.dtype)[0] + 2 * _HALF_LIMITS[0]))


@dataclass(frozen=True, eq=False)
class Point:
    """The result of the float graph's `node` is rounded, by the file's `rounder`.

    With no `grid`, one is chosen on each call. `taps` are the file's tensors that hold it: the levels, and then
    the scale and zero point of such a grid. A `loose` one stands for a node that rounds inside, as xrt cannot.
    """

    node: str
    rounder: str
    grid: Grid | None
    taps: tuple[str, ...] = ()
    loose: bool = False


@dataclass(frozen=True, eq=False)
class Weight:
    """The float graph's constant `name`, which the file's `reader` takes from `levels`."""

    name: str
    reader: str
    grid: Grid
    levels: Array

    @property
    def values(self) -> Array:
        return self.grid.real(self.levels)


@dataclass(frozen=True, eq=False)
class Misread:
    """The file's `reader`, which is the float graph's `node`, takes levels for those of another grid than their own."""

    node: str
    reader: str
    written: Grid
    read: Grid
