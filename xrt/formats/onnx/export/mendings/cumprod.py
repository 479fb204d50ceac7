"""Cumulative products along an axis of known length."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from xrt.formats.onnx.export.mending import Mending
from xrt.formats.onnx.export.splice import Site, replacing


def _axis(site: Site) -> int | None:
    axis, shape = site.value(1), site.shape()
    return None if axis is None or shape.rank is None or not shape[int(axis)] else int(axis) % shape.rank


def _write(site: Site, x: Any, _: Any) -> Any:
    axis, backward = _axis(site) or 0, site.attr("reverse")
    length = x.shape[axis]

    def shifted(values: Any, by: int) -> Any:
        sources = np.arange(length) + (by if backward else -by)
        inside = ((sources >= 0) & (sources < length)).reshape([-1] + [1] * (x.shape.rank - 1 - axis))
        return tf.where(inside, tf.gather(values, sources.clip(0, length - 1), axis=axis), tf.ones([], x.dtype))

    x = shifted(x, 1) if site.attr("exclusive") else x
    for level in range((length - 1).bit_length()):
        x = x * shifted(x, 2**level)
    return x


MENDING = Mending(
    "cumprod",
    "tf2onnx writes Cumprod as a Loop, which tract lacks, so it is written as products of shifted copies. "
    "The axis must have a fixed length.",
    replacing(["Cumprod"], _write, lambda site: _axis(site) is not None),
)
