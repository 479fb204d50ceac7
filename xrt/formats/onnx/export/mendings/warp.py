"""Affine and perspective transforms of images."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from xrt.formats.onnx.export.mending import Mending
from xrt.formats.onnx.export.splice import Site, replacing


def _applies(site: Site) -> bool:
    sized = site.shape().rank == 4 and site.shape()[1:].is_fully_defined() and site.value(2) is not None
    return sized and site.attr("dtype") == tf.float32 and site.attr("fill_mode") in ("CONSTANT", "NEAREST")


def _write(site: Site, images: Any, transforms: Any, _: Any, fill: Any) -> Any:
    (height, width, channels), size = images.shape[1:], np.asarray(site.value(2)).tolist()
    rows, columns = np.indices(size, np.float32).reshape(2, -1, 1)
    t = [transforms[:, at, None, None] for at in range(8)]
    depth = t[6] * columns + t[7] * rows + 1
    x, y = (t[0] * columns + t[1] * rows + t[2]) / depth, (t[3] * columns + t[4] * rows + t[5]) / depth
    if site.attr("fill_mode") == "NEAREST":
        x, y = tf.clip_by_value(x, 0, width - 1), tf.clip_by_value(y, 0, height - 1)
    pixels, firsts = tf.reshape(images, [-1, channels]), tf.range(tf.shape(images)[0])[:, None] * (height * width)

    def at(row: Any, column: Any) -> Any:
        inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        row, column = (tf.cast(tf.where(inside, each, 0)[..., 0], tf.int32) for each in (row, column))
        return tf.where(inside, tf.gather(pixels, firsts + row * width + column), fill)

    if site.attr("interpolation") == "NEAREST":  # halves round away from zero
        warped = at(*(tf.sign(each) * tf.floor(tf.abs(each) + 0.5) for each in (y, x)))
    else:
        left, top = tf.floor(x), tf.floor(y)
        upper, lower = ((left + 1 - x) * at(row, left) + (x - left) * at(row, left + 1) for row in (top, top + 1))
        warped = (top + 1 - y) * upper + (y - top) * lower
    return tf.reshape(tf.where(tf.equal(depth, 0), fill, warped), [-1, *size, channels])


MENDING = Mending(
    "warp",
    "tf2onnx has no rule for ImageProjectiveTransform, so each pixel is gathered from where the transform puts it.",
    replacing(["ImageProjectiveTransformV3"], _write, _applies),
    since=11,
)
