"""Segment sums, means, products, maxima and minima."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from xrt.formats.onnx.export.mending import Mending
from xrt.formats.onnx.export.mendings.scatter_sum import TYPES, scattered
from xrt.formats.onnx.export.splice import Site, replacing, size

_REDUCTIONS = {"Sum": "add", "Mean": "add", "Prod": "mul", "Max": "max", "Min": "min"}


def _reduced(x: Any, ids: Any, count: Any, kind: str, start: Any) -> Any:
    rest = [size(x, axis) for axis in range(ids.shape.rank, x.shape.rank)]
    # A negative id drops its row, so it goes to one more segment, which is cut off.
    empty = tf.fill([count + 1, *rest], tf.constant(start, x.dtype))
    return scattered(empty, tf.where(ids < 0, count, ids), x, _REDUCTIONS[kind])[:-1]


def _write(site: Site, x: Any, ids: Any, count: Any = None) -> Any:
    kind, ids = site.step.op.partition("Segment")[2], tf.cast(ids, tf.int32)
    # The sorted ops start from infinity, and the unsorted ones from the last finite value.
    low, high = (-np.inf, np.inf) if x.dtype.is_floating and count is None else (x.dtype.min, x.dtype.max)
    start = {"Prod": 1, "Max": low, "Min": high}.get(kind, 0)
    if count is not None:
        return _reduced(x, ids, tf.cast(count, tf.int32), kind, start)
    count = tf.maximum(tf.reduce_max(ids), -1) + 1
    y = _reduced(x, ids, count, kind, start)
    if kind in ("Sum", "Prod"):
        return y
    members = tf.reshape(_reduced(tf.ones_like(ids, x.dtype), ids, count, "Sum", 0), [-1] + [1] * (x.shape.rank - 1))
    if kind == "Mean":
        return tf.raw_ops.Div(x=y, y=tf.maximum(members, 1))
    return tf.where(members > 0, y, tf.zeros([], x.dtype))


MENDING = Mending(
    "segments",
    "tf2onnx's segment reductions are wrong for empty segments and negative ids, and use Unique, which tract lacks. "
    "They are written as a ScatterElements.",
    replacing(
        [f"{order}Segment{kind}" for order in ("", "Unsorted") for kind in _REDUCTIONS],
        _write,
        lambda site: site.attr("T").name in TYPES and None not in (site.shape(0).rank, site.shape(1).rank),
    ),
    since=18,
)
