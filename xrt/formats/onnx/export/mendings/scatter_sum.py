"""tf.scatter_nd with an index that occurs twice."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from xrt.formats.onnx.export.mending import Mending
from xrt.formats.onnx.export.splice import Site, replacing


def _write(_: Site, indices: Any, updates: Any, shape: Any) -> Any:
    return tf.tensor_scatter_nd_add(tf.zeros(shape, updates.dtype), indices, updates)


MENDING = Mending(
    "scatter-sum",
    "tf2onnx's ScatterNd keeps the last update of an index where TensorFlow adds them all, so it is written to add.",
    replacing(["ScatterNd"], _write, lambda site: site.attr("T").name in ("float32", "int32", "int64")),
    since=16,
)
