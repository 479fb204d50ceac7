"""Softplus, and with it mish and log_sigmoid."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from xrt.formats.onnx.export.mending import Mending
from xrt.formats.onnx.export.splice import Site, replacing

# exp overflows just above 88 in float32 and 11 in float16, and by these points softplus(x) rounds to x.
_LINEAR_FROM = {"float16": 10.0, "float32": 40.0, "float64": 40.0}


def _write(_: Site, x: Any) -> Any:
    return tf.where(x > _LINEAR_FROM[x.dtype.name], x, tf.nn.softplus(x))  # a minimum would lose NaN in tract


MENDING = Mending(
    "softplus",
    "tract's Softplus overflows from 89 up, so large operands go round it.",
    replacing(["Softplus"], _write, lambda site: site.attr("T").name in _LINEAR_FROM),
)
