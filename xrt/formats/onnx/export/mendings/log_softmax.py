"""LogSoftmax of logits that lie far apart."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from xrt.formats.onnx.export.mending import Mending
from xrt.formats.onnx.export.splice import Site, replacing, size


def _log_softmax(x: Any) -> Any:
    shifted = x - tf.reduce_max(x, -1, keepdims=True)
    return shifted - tf.math.log(tf.reduce_sum(tf.exp(shifted), -1, keepdims=True))


def _write(site: Site, logits: Any, labels: Any = None) -> Any:
    logs = _log_softmax(logits)
    if labels is None:
        return logs
    if site.step.op.startswith("Sparse"):
        classes = tf.cast(tf.range(size(logits, 1)), labels.dtype)
        chosen = tf.equal(tf.expand_dims(labels, 1), classes)
        return -tf.reduce_sum(tf.where(chosen, logs, 0), 1), tf.exp(logs) - tf.cast(chosen, logs.dtype)
    return -tf.reduce_sum(labels * logs, 1), tf.exp(logs) - labels


MENDING = Mending(
    "log-softmax",
    "tract, and tf2onnx in a cross-entropy, take the log of a softmax, which is -inf far below the largest logit. "
    "It is written as a difference.",
    replacing(["LogSoftmax", "SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits"], _write),
)
