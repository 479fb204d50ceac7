"""Nearest and bilinear resizing by a ratio that float32 cannot hold."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from xrt.formats.onnx.export.mending import Mending
from xrt.formats.onnx.export.mendings.resize_filters import positions, step_of, target
from xrt.formats.onnx.export.splice import Site, replacing, size


def _applies(site: Site) -> bool:
    """Enlarging by a whole factor, or shrinking by a power of two, is exact as Resize, and fastest so."""
    old, new = site.shape(), site.draft.spec(site.step.outputs[0]).shape
    if old.rank != 4 or None in (*old[1:3], *new[1:3]):
        return site.step.op == "ResizeNearestNeighbor" and old.rank == 4 and not _is_multiple(site)
    if site.step.op == "ResizeBilinear":
        return any(
            int(np.float32(a) * np.float32(b / a)) != b or a * float(np.float32(b / a)) < b
            for a, b in zip(old[1:3], new[1:3])
        )
    return site.attr("align_corners") or any(b % a for a, b in zip(old[1:3], new[1:3]))


def _is_multiple(site: Site) -> bool:
    """UpSampling2D on images of any size."""
    product = site.source(1, "Mul")
    return bool(product and product.source(0, "StridedSlice") and not site.attr("align_corners"))


def _write(site: Site, image: Any, sizes: Any) -> Any:
    half, nearest = site.attr("half_pixel_centers"), site.step.op == "ResizeNearestNeighbor"
    image = image if nearest else tf.cast(image, tf.float32)
    for axis in (1, 2):
        old, new = size(image, axis), target(site, sizes, axis - 1)
        centres = (positions(new) + (0.5 if half else 0.0)) * step_of(site, old, new)
        last = tf.cast(old, tf.float32) - 1

        def pixels(at: Any, image: Any = image, axis: int = axis, last: Any = last) -> Any:
            return tf.gather(image, tf.cast(tf.clip_by_value(at, 0.0, last), tf.int32), axis=axis)

        if nearest:
            image = pixels(tf.floor(centres + 0.5 if site.attr("align_corners") else centres))
            continue
        centres = centres - 0.5 if half else centres
        low, share = pixels(tf.floor(centres)), centres - tf.floor(centres)
        image = low + (pixels(tf.math.ceil(centres)) - low) * tf.reshape(share, [-1] + [1] * (3 - axis))
    return image


MENDING = Mending(
    "resize-sizes",
    "tf2onnx stores a resize as a float32 ratio, which can lose a row or pick the neighbouring pixel. "
    "The pixels are gathered where TensorFlow takes them; sizes stay dynamic.",
    replacing(["ResizeNearestNeighbor", "ResizeBilinear"], _write, _applies),
    since=11,
)
