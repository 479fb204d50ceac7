"""Hue, saturation and value."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from xrt.formats.onnx.export.mending import Mending
from xrt.formats.onnx.export.splice import replacing


def _to_hsv(image: Any) -> Any:
    red, green, blue = (image[..., at : at + 1] for at in range(3))
    value = tf.reduce_max(image, -1, keepdims=True)
    spread = value - tf.reduce_min(image, -1, keepdims=True)
    sixth = 1 / spread * (1 / 6)
    others = tf.where(tf.equal(green, value), sixth * (blue - red) + 2 / 6, sixth * (red - green) + 4 / 6)
    hue = tf.where(spread > 0, tf.where(tf.equal(red, value), sixth * (green - blue), others), 0)
    return tf.concat([tf.where(hue < 0, hue + 1, hue), tf.where(value > 0, spread / value, 0), value], -1)


def _to_rgb(image: Any) -> Any:
    hue, saturation, value = (image[..., at : at + 1] for at in range(3))
    centres, signs, heights = np.array([[3, 2, 4], [1, -1, -1], [-1, 2, 2]], image.dtype.as_numpy_dtype)
    pure = tf.minimum(tf.maximum(tf.abs(hue * 6 - centres) * signs + heights, 0), 1)
    return (1 - saturation + saturation * pure) * value


_RULES: dict[str, Callable[[Any], Any]] = {"RGBToHSV": _to_hsv, "HSVToRGB": _to_rgb}

MENDING = Mending(
    "colours",
    "tf2onnx has no rule for RGBToHSV and HSVToRGB, so they are written as formulas.",
    replacing(list(_RULES), lambda site, image: _RULES[site.step.op](image)),
)
