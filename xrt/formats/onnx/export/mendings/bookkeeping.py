"""Ops on sizes and ranks that tf2onnx has no rule for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from xrt.formats.onnx.export.mending import Mending
from xrt.formats.onnx.export.splice import Site, replacing


def _broadcast(_: Site, *shapes: Any) -> Any:
    rank = max(shape.shape[0] for shape in shapes)
    a, b = (s if s.shape[0] == rank else tf.concat([tf.ones([rank - s.shape[0]], s.dtype), s], 0) for s in shapes)
    return tf.where(tf.equal(a, 1), b, a)


def _in_top_k(_: Site, scores: Any, targets: Any, k: Any) -> Any:
    """Ties count for the target, and a row that is not finite has no top."""
    is_target = tf.equal(targets[:, None], np.arange(scores.shape[1], dtype=targets.dtype.as_numpy_dtype))
    own = tf.reduce_sum(tf.where(is_target, scores, 0), 1, keepdims=True)

    def count(marks: Any) -> Any:
        return tf.reduce_sum(tf.cast(marks, tf.float32), 1)

    is_sound = (count(is_target) > 0) & (count(tf.abs(scores) < np.inf) >= scores.shape[1])
    return is_sound & (count(scores > own) < tf.cast(k, tf.float32))


_RULES: dict[str, Callable[..., Any]] = {
    "BroadcastArgs": _broadcast,
    "InTopKV2": _in_top_k,
    "Empty": lambda site, shape: tf.fill(shape, tf.zeros([], site.attr("dtype"))),
}


def _applies(site: Site) -> bool:
    shapes = [site.shape(0), site.shape(1)] if site.step.op == "BroadcastArgs" else [site.shape()]
    return all(shape.rank and shape[-1] is not None for shape in shapes)


MENDING = Mending(
    "bookkeeping",
    "tf2onnx has no rule for BroadcastArgs, InTopK and Empty, so they are written as comparisons and a fill.",
    replacing(list(_RULES), lambda site, *operands: _RULES[site.step.op](site, *operands), _applies),
)
