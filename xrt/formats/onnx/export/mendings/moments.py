"""A central moment other than the variance."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from xrt.formats.onnx.export.mending import Mending
from xrt.formats.onnx.export.splice import Site, replacing, size


def _applies(site: Site) -> bool:
    power = site.source(0, "Pow")
    difference = power and power.source(0, "Sub")
    if not (power and difference and difference.source(1, "Mean")) or np.all(power.value(1) == 2):
        return False
    return site.attr("T").is_floating and site.value(1) is not None


def _write(site: Site, x: Any, _: Any) -> Any:
    axes = np.ravel(np.asarray(site.value(1))).tolist()
    count = tf.cast(tf.reduce_prod([size(x, axis) for axis in axes]), x.dtype)
    return tf.reduce_sum(x, axes, site.attr("keep_dims")) / count


MENDING = Mending(
    "moments",
    "onnxruntime fuses the mean of any power of centred values into a layer normalisation, as if it were a square, "
    "so that mean is written as a sum.",
    replacing(["Mean"], _write, _applies),
)
