"""What 8-bit products lose on x86 without VNNI, where `vpmaddubsw` adds each two neighbours in 16 bits."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from xrt.core.tensors import Array

_LIMITS = np.iinfo(np.int16)
_BLOCK = 2**22


def _lost(rows: Array, matrix: Array) -> Array:
    """What saturation adds to `rows @ matrix`. Few pairs of weights are large enough to matter."""
    depth = len(matrix) // 2 * 2
    first, second = (matrix[start:depth:2].astype(np.int32) for start in (0, 1))
    columns, pairs = np.nonzero((np.abs(first + second) * 255 > _LIMITS.max).T)
    lost = np.zeros((len(rows), matrix.shape[1]), np.float32)
    for at in range(0, len(rows), step := max(1, _BLOCK // max(len(pairs), 1))) if len(pairs) else ():
        part = rows[at : at + step]
        sums = part[:, 2 * pairs] * first[pairs, columns] + part[:, 2 * pairs + 1] * second[pairs, columns]
        found, starts = np.unique(columns, return_index=True)
        lost[at : at + step, found] = np.add.reduceat(np.clip(sums, _LIMITS.min, _LIMITS.max) - sums, starts, 1)
    return lost


def _windows(
    image: Array, zero: int, kernel: tuple[int, ...], result: tuple[int, ...], attrs: Mapping[str, Any]
) -> Array:
    """One row for each place of the kernel, with the channels innermost."""
    rank = len(kernel)
    strides, dilations = (attrs.get(key) or [1] * rank for key in ("strides", "dilations"))
    reach = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations)]
    totals = [max(0, (n - 1) * s + r - size) for n, s, r, size in zip(result, strides, reach, image.shape[2:])]
    same = {b"SAME_UPPER": [t // 2 for t in totals], b"SAME_LOWER": [t - t // 2 for t in totals]}
    before = same.get(attrs.get("auto_pad", b""), attrs.get("pads") or [0] * rank)
    pads = [(0, 0), *((start, max(0, total - start)) for start, total in zip(before, totals)), (0, 0)]
    padded = np.pad(np.moveaxis(image, 1, -1), pads, constant_values=zero)
    view = np.lib.stride_tricks.sliding_window_view(padded, reach, tuple(range(1, rank + 1)))
    places = (slice(0, n * s, s) for n, s in zip(result, strides))
    view = view[(slice(None), *places, slice(None), *(slice(None, None, d) for d in dilations))]
    return np.moveaxis(view, rank + 1, -1).reshape(len(image) * int(np.prod(result)), -1)


def change(op: str, attrs: Mapping[str, Any], levels: Array, zero: int, weight: Array, shape: tuple[int, ...]) -> Array:
    """The change in a result of this `shape`, in units of the two scales. `levels` are unsigned, `weight` signed."""
    if op == "Conv" and attrs.get("group", 1) == 1:  # a depthwise kernel multiplies in 16 bits and adds in 32
        rows = _windows(levels, zero, weight.shape[2:], shape[2:], attrs)
        lost = _lost(rows, np.moveaxis(weight, 1, -1).reshape(len(weight), -1).T)
        return np.moveaxis(lost.reshape(shape[0], *shape[2:], shape[1]), -1, 1)
    if op != "Conv" and weight.ndim == 2 and not attrs.get("transA"):
        return _lost(levels.reshape(-1, levels.shape[-1]), weight.T if attrs.get("transB") else weight).reshape(shape)
    return np.zeros(shape, np.float32)
