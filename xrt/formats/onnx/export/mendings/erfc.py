"""Keras 3 writes exact GELU with Erfc, which ONNX does not have."""

from __future__ import annotations

import tensorflow as tf

from xrt.formats.onnx.export.mending import Mending
from xrt.formats.onnx.export.splice import replacing

MENDING = Mending(
    "erfc", "ONNX has no Erfc, so it is written as 1 - Erf.", replacing(["Erfc"], lambda _, x: 1 - tf.math.erf(x))
)
