"""tf.image.extract_patches, as in a vision transformer, with a dynamic batch."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from xrt.formats.onnx.export.mending import Mending
from xrt.formats.onnx.export.splice import Site, replacing


def _applies(site: Site) -> bool:
    shape = site.shape()
    return shape.rank == 4 and shape[0] is None and shape[1:].is_fully_defined()


def _write(site: Site, images: Any) -> Any:
    result = site.draft.spec(site.step.outputs[0]).shape
    pads, taps = [[0, 0] for _ in range(4)], {}
    for axis in (1, 2):
        length, stride, rate = (site.attr(name)[axis] for name in ("ksizes", "strides", "rates"))
        taps[axis] = np.arange(result[axis])[:, None] * stride + np.arange(length) * rate
        missing = max(int(taps[axis].max()) + 1 - images.shape[axis], 0)
        pads[axis] = [missing // 2, missing - missing // 2]
    images = tf.pad(images, pads) if np.any(pads) else images
    patches = tf.gather(tf.gather(images, taps[2], axis=2), taps[1], axis=1)
    return tf.reshape(tf.transpose(patches, [0, 1, 3, 2, 4, 5]), [-1, *result[1:]])


MENDING = Mending(
    "patches",
    "tf2onnx's rule for ExtractImagePatches fails on a dynamic batch, so the patches are gathered. "
    "The image must have a fixed size.",
    replacing(["ExtractImagePatches"], _write, _applies),
)
