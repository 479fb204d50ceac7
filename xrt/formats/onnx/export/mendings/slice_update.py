"""Keras's slice_update, with which attention writes to a cache of fixed size."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from xrt.formats.onnx.export.mending import Mending
from xrt.formats.onnx.export.splice import Site, replacing, size


def _write(_: Site, x: Any, update: Any, starts: Any) -> Any:
    inside = tf.constant(True)
    for axis in range(x.shape.rank):
        if x.shape[axis] is None or x.shape[axis] != update.shape[axis]:
            length, part = size(x, axis), size(update, axis)
            # XLA moves a slice that would stick out back inside.
            places = tf.range(length) - tf.clip_by_value(tf.cast(starts[axis], tf.int32), 0, length - part)
            nearest = tf.clip_by_value(places, 0, part - 1)
            inside &= tf.reshape(tf.equal(places, nearest), [-1] + [1] * (x.shape.rank - 1 - axis))
            update = tf.gather(update, nearest, axis=axis)
    return tf.where(inside, update, x)


MENDING = Mending(
    "slice-update",
    "tf2onnx has no rule for XlaDynamicUpdateSlice, so it is written as a choice between the old values and the new.",
    replacing(["XlaDynamicUpdateSlice"], _write, lambda site: bool(site.shape().rank and site.shape(1).rank)),
)
