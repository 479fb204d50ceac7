"""tf.image.adjust_saturation."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from xrt.formats.onnx.export.mending import Mending
from xrt.formats.onnx.export.splice import Site, replacing


def _write(_: Site, image: Any, factor: Any) -> Any:
    value = tf.reduce_max(image, -1, keepdims=True)
    spread = value - tf.reduce_min(image, -1, keepdims=True)
    gain = tf.minimum(tf.maximum(factor, 0.0), value / spread)
    return value - (value - image) * tf.where((spread > 0) & (value > 0), gain, 0.0)


MENDING = Mending(
    "saturation",
    "tf2onnx's AdjustSaturation is wrong where the saturation reaches 1, so it is written with that limit.",
    replacing(["AdjustSaturation"], _write, lambda site: site.attr("T") == tf.float32),
)
