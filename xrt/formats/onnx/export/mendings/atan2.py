"""Atan2 on the axes."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from xrt.formats.onnx.export.mending import Mending
from xrt.formats.onnx.export.splice import Site, is_negative, replacing


def _write(_: Site, y: Any, x: Any) -> Any:
    up, across = tf.abs(y), tf.abs(x)
    # The angle is taken within the first octant, where it is well conditioned, and then mirrored.
    ratio = tf.where(up > across, across / up, up / across)
    angle = tf.atan(tf.where(tf.equal(up, across), tf.sign(up), ratio))
    angle = tf.where(up > across, np.pi / 2 - angle, angle)
    angle = tf.where(is_negative(x), np.pi - angle, angle)
    return tf.where(is_negative(y), -angle, angle)


MENDING = Mending(
    "atan2",
    "tf2onnx's Atan2 ignores the sign of zero, which is an error of up to 2 pi, so it is written by octants.",
    replacing(["Atan2"], _write),
    since=11,
)
