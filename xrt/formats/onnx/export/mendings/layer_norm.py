"""Keras 2 computes LayerNormalization as a batch normalisation in training mode."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from xrt.formats.onnx.export.mending import Mending
from xrt.formats.onnx.export.splice import Site, replacing


def _is_filled(site: Site, index: int, number: float) -> bool:
    fill = site.source(index, "Fill")
    value = fill.value(1) if fill else site.value(index)
    return value is not None and bool(np.all(value == number))


def _applies(site: Site) -> bool:
    # With a factor below 1 the op also updates running statistics, and that is no layer normalisation.
    return site.attr("is_training") and site.attr("exponential_avg_factor") == 1 and site.shape().rank is not None


def _write(site: Site, x: Any, scale: Any, offset: Any, *_: Any) -> list[Any]:
    rank = x.shape.rank
    channel = 1 if site.attr("data_format").startswith("NC") else rank - 1
    axes = [axis for axis in range(rank) if axis != channel]
    shape = [-1 if axis == channel else 1 for axis in range(rank)]
    wide = tf.cast(x, scale.dtype)
    mean = tf.reduce_mean(wide, axes, keepdims=True)
    centred = wide - mean
    variance = tf.reduce_mean(tf.square(centred), axes, keepdims=True)
    y = centred * tf.math.rsqrt(variance + site.attr("epsilon"))
    y = y if _is_filled(site, 1, 1) else y * tf.reshape(scale, shape)
    y = y if _is_filled(site, 2, 0) else y + tf.reshape(offset, shape)
    count = tf.cast(tf.size(x) // tf.size(mean), scale.dtype)
    unbiased = variance * count / tf.maximum(count - 1, 1)
    return [tf.cast(y, x.dtype), tf.reshape(mean, [-1]), tf.reshape(unbiased, [-1])]


MENDING = Mending(
    "layer-norm",
    "Keras 2's LayerNormalization becomes a BatchNormalization with computed statistics, which tract refuses, "
    "so it is written out with means.",
    replacing(["FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"], _write, _applies),
)
