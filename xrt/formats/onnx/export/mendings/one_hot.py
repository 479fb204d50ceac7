"""OneHot of a negative index."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from xrt.formats.onnx.export.mending import Mending
from xrt.formats.onnx.export.splice import Site, replacing


def _applies(site: Site) -> bool:
    ranked = site.source(0, "ArgMax", "ArgMin")
    return not ranked and not site.attr("TI").is_unsigned and site.attr("T").name not in ("string", "bool")


def _write(site: Site, indices: Any, depth: Any, on: Any, off: Any) -> Any:
    axis, rank = site.attr("axis"), indices.shape.rank
    indices = tf.cast(indices, tf.int32) if indices.dtype.size < 4 else indices  # the depth may not fit its type
    classes = tf.cast(tf.range(depth), indices.dtype)
    if axis != -1:
        classes = tf.reshape(classes, [-1] + [1] * (rank - axis))
    hits = tf.equal(tf.expand_dims(indices, axis), classes)
    return tf.cast(hits, on.dtype) if site.value(2) == 1 and site.value(3) == 0 else tf.where(hits, on, off)


MENDING = Mending(
    "one-hot",
    "ONNX's OneHot counts a negative index from the end, where TensorFlow sets nothing, "
    "so it is written as a comparison.",
    replacing(
        ["OneHot"], _write, lambda site: _applies(site) and (site.attr("axis") == -1 or site.shape().rank is not None)
    ),
    since=11,
)
