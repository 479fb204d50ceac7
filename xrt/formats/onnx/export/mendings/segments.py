"""Segment sums, means, products, maxima and minima."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from xrt.formats.onnx.export.direct import onnx_node
from xrt.formats.onnx.export.mending import Mending
from xrt.formats.onnx.export.splice import Site, replacing, size

_REDUCTIONS = {"Sum": "add", "Mean": "add", "Prod": "mul", "Max": "max", "Min": "min"}


def _reduced(x: Any, ids: Any, count: Any, kind: str) -> Any:
    start = {"Prod": 1, "Max": x.dtype.min, "Min": x.dtype.max}.get(kind, 0)
    rest = [size(x, axis) for axis in range(ids.shape.rank, x.shape.rank)]
    # A negative id drops its row, so it goes to one more segment, which is cut off.
    rows = tf.expand_dims(tf.cast(tf.where(ids < 0, count, ids), tf.int64), -1)
    empty = tf.fill([count + 1, *rest], tf.constant(start, x.dtype))
    spec = tf.TensorSpec(empty.shape, x.dtype)
    return onnx_node("ScatterND", [empty, rows, x], [spec], reduction=_REDUCTIONS[kind])[0][:-1]


def _write(site: Site, x: Any, ids: Any, count: Any = None) -> Any:
    kind, ids = site.step.op.partition("Segment")[2], tf.cast(ids, tf.int32)
    if count is not None:
        return _reduced(x, ids, tf.cast(count, tf.int32), kind)
    count = tf.maximum(tf.reduce_max(ids), -1) + 1
    y = _reduced(x, ids, count, kind)
    if kind in ("Sum", "Prod"):
        return y
    members = tf.reshape(_reduced(tf.ones_like(ids, x.dtype), ids, count, "Sum"), [-1] + [1] * (x.shape.rank - 1))
    return tf.where(members > 0, y / members if kind == "Mean" else y, 0.0)


MENDING = Mending(
    "segments",
    "tf2onnx's segment reductions are wrong for empty segments and negative ids, and use Unique, which tract lacks. "
    "They are written as a ScatterND.",
    replacing(
        [f"{order}Segment{kind}" for order in ("", "Unsorted") for kind in _REDUCTIONS],
        _write,
        lambda site: site.attr("T") == tf.float32 and None not in (site.shape(0).rank, site.shape(1).rank),
    ),
    since=18,
)
