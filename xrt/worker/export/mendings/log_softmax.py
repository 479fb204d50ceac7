"""LogSoftmax of logits that lie far apart."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from xrt.worker.export.mending import Mending
from xrt.worker.export.splice import Site, replacing


def _write(_: Site, x: Any) -> Any:
    shifted = x - tf.reduce_max(x, -1, keepdims=True)
    return shifted - tf.math.log(tf.reduce_sum(tf.exp(shifted), -1, keepdims=True))


MENDING = Mending(
    "log-softmax",
    "tract takes the log of a softmax, which is -inf far below the largest logit, so it is written as a difference.",
    replacing(["LogSoftmax"], _write),
)
