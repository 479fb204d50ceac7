"""Padding that mirrors the edge too."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from xrt.formats.onnx.export.mending import Mending
from xrt.formats.onnx.export.splice import Site, replacing, size


def _write(site: Site, x: Any, _: Any) -> Any:
    for axis, (before, after) in enumerate(np.asarray(site.value(1)).tolist()):
        if before or after:
            head = [tf.gather(x, np.arange(before, dtype=np.int32)[::-1], axis=axis)] if before else []
            tail = [tf.gather(x, size(x, axis) - 1 - tf.range(after), axis=axis)] if after else []
            x = tf.concat([*head, x, *tail], axis)
    return x


MENDING = Mending(
    "symmetric-pad",
    "tf2onnx pads symmetrically with Compress, whose shape tract cannot infer, so the edges are gathered.",
    replacing(["MirrorPad"], _write, lambda site: site.attr("mode") == "SYMMETRIC" and site.value(1) is not None),
)
