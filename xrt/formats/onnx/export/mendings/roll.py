"""tf.roll, as in shifted-window attention."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from xrt.formats.onnx.export.mending import Mending
from xrt.formats.onnx.export.splice import Site, replacing


def _applies(site: Site) -> bool:
    axes, shape = site.value(2), site.shape()
    if axes is None or site.value(1) is None or shape.rank is None:
        return False
    return all(shape[int(axis)] for axis in np.ravel(axes))


def _write(site: Site, x: Any, *_: Any) -> Any:
    for shift, axis in zip(*(np.ravel(np.asarray(site.value(index))).tolist() for index in (1, 2))):
        if moved := shift % x.shape[axis]:
            x = tf.concat(tf.split(x, [x.shape[axis] - moved, moved], axis)[::-1], axis)
    return x


MENDING = Mending(
    "roll",
    "tract gets tf2onnx's Roll wrong for some shifts, so it is written as a split and a join. "
    "The axis must have a fixed length.",
    replacing(["Roll"], _write, _applies),
)
