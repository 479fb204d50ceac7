"""Discretization and searchsorted."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from xrt.formats.onnx.export.mending import Mending
from xrt.formats.onnx.export.splice import Site, replacing


def _write(site: Site, *operands: Any) -> Any:
    if site.step.op == "Bucketize":
        (x,), edges = operands, np.array(site.attr("boundaries"), np.float32)
        # TensorFlow compares integers as floats. Counting the edges above puts NaN in the last bucket, as it does.
        x = x if x.dtype.is_floating else tf.cast(x, tf.float32)
        above = tf.expand_dims(x, -1) < tf.constant(edges.astype(x.dtype.as_numpy_dtype))
        return len(edges) - tf.reduce_sum(tf.cast(above, tf.int32), -1)
    edges, x = tf.expand_dims(operands[0], 1), tf.expand_dims(operands[1], 2)
    passed = edges < x if site.step.op == "LowerBound" else ~(x < edges)
    return tf.cast(tf.reduce_sum(tf.cast(passed, tf.int32), 2), site.attr("out_type"))


MENDING = Mending(
    "buckets",
    "ONNX has no Bucketize or searchsorted, so the boundaries that each value passes are counted.",
    replacing(["Bucketize", "LowerBound", "UpperBound"], _write),
)
