"""Area, bicubic, antialiased and Lanczos resizing, as one matrix of weights for each axis."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from xrt.formats.onnx.export.mending import Mending
from xrt.formats.onnx.export.splice import Site, replacing, size

# ResizeBicubic looks its weights up in a table of this many steps a pixel.
_BICUBIC_STEPS = 1024


def _lanczos(x: Any, radius: int) -> Any:
    angle = np.pi * tf.maximum(x, 1e-3)
    wave = radius * tf.sin(angle) * tf.sin(angle / radius) / (angle * angle)
    return tf.where(x > radius, 0.0, tf.where(x <= 1e-3, 1.0, wave))


def _cubic(x: Any, near: list[float], far: list[float]) -> Any:
    return tf.where(x >= 2, 0.0, tf.where(x >= 1, tf.math.polyval(far, x), tf.math.polyval(near, x)))


def _keys(x: Any, a: float = -0.5) -> Any:
    return _cubic(x, [a + 2, -(a + 3), 0.0, 1.0], [a, -5 * a, 8 * a, -4 * a])


# ScaleAndTranslate's kernels, as functions of the distance in pixels.
_KERNELS: dict[str, Callable[[Any], Any]] = {
    "lanczos1": lambda x: _lanczos(x, 1),
    "lanczos3": lambda x: _lanczos(x, 3),
    "lanczos5": lambda x: _lanczos(x, 5),
    "gaussian": lambda x: tf.where(x >= 1.5, 0.0, tf.exp(-2 * x * x)),
    "box": lambda x: tf.where(x < 0.5, 1.0, tf.where(x > 0.5, 0.0, 0.5)),
    "triangle": lambda x: tf.maximum(1 - x, 0.0),
    "keyscubic": _keys,
    "mitchellcubic": lambda x: _cubic(x, [7 / 6, -2.0, 0.0, 8 / 9], [-7 / 18, 2.0, -10 / 3, 16 / 9]),
}


def positions(count: Any) -> Any:
    return tf.cast(tf.range(count), tf.float32)


def step_of(site: Site, old: Any, new: Any) -> Any:
    """How many source pixels one result pixel advances by, rounded as TensorFlow rounds it."""
    old, new = tf.cast(old, tf.float32), tf.cast(new, tf.float32)
    return tf.where(new > 1, (old - 1) / (new - 1), old / new) if site.attr("align_corners") else old / new


def target(site: Site, sizes: Any, axis: int) -> Any:
    known = site.draft.spec(site.step.outputs[0]).shape[1 + axis]
    return sizes[axis] if known is None else known


def _normalised(weights: Any) -> Any:
    total = tf.reduce_sum(weights, 1, keepdims=True)
    return tf.where(tf.abs(total) > 0, weights / total, 0.0)


def _scaled(site: Site, old: Any, new: Any, scale: Any, shift: Any) -> Any:
    step = 1 / scale
    centres = ((positions(new) + 0.5) * step - step * shift)[:, None]
    width = tf.maximum(step, 1.0) if site.attr("antialias") else 1.0
    weights = _KERNELS[site.attr("kernel_type").lower()](tf.abs((positions(old) + 0.5 - centres) * (1 / width)))
    return _normalised(tf.where((centres < 0) | (centres > tf.cast(old, tf.float32)), 0.0, weights))


def _area(site: Site, old: Any, new: Any) -> Any:
    step, pixels = step_of(site, old, new), positions(old)
    starts, ends = (positions(new) * step)[:, None], ((positions(new) + 1) * step)[:, None]
    # The last pixel stands for all that lies beyond the edge.
    rights = tf.where(pixels + 1 < tf.cast(old, tf.float32), pixels + 1, np.inf)
    return tf.maximum(tf.minimum(ends, rights) - tf.maximum(starts, pixels), 0.0) / step


def _bicubic(site: Site, old: Any, new: Any) -> Any:
    step, half = step_of(site, old, new), site.attr("half_pixel_centers")
    centres = ((positions(new) + 0.5) * step - 0.5 if half else positions(new) * step)[:, None]
    base = tf.floor(centres)
    offset = tf.round((centres - base) * _BICUBIC_STEPS) / _BICUBIC_STEPS
    # TensorFlow reads all four pixels, so NaN in one gets through a weight of 0.
    read = tf.where(tf.abs(positions(old) - base - 0.5) < 2, 1e-20, 0.0)
    if half:
        return _normalised(_keys(tf.abs(positions(old) - base - offset))) + read
    last = tf.cast(old, tf.float32) - 1
    taps = [(tf.clip_by_value(base + tap, 0.0, last), _keys(tf.abs(tap - offset), -0.75)) for tap in (-1, 0, 1, 2)]
    return read + tf.add_n([tf.where(tf.equal(positions(old), pixel), weight, 0.0) for pixel, weight in taps])


def _weighted(planes: Any, rows: Any, columns: Any) -> Any:
    planes = tf.raw_ops.BatchMatMulV2(x=planes, y=tf.transpose(columns))
    return tf.transpose(tf.raw_ops.BatchMatMulV2(x=rows, y=planes), [0, 2, 3, 1])


def _write(site: Site, image: Any, sizes: Any, *placement: Any) -> Any:
    known = [site.value(index) for index in range(2, 2 + len(placement))]
    placement = tuple(pair if value is None else tf.constant(value) for pair, value in zip(placement, known))
    matrices = []
    for axis in (0, 1):
        old, new = size(image, 1 + axis), target(site, sizes, axis)
        if placement:
            matrices.append(_scaled(site, old, new, *(pair[axis] for pair in placement)))
        else:
            matrices.append((_area if site.step.op == "ResizeArea" else _bicubic)(site, old, new))
    planes = tf.transpose(tf.cast(image, tf.float32), [0, 3, 1, 2])
    if not image.dtype.is_floating:
        return _weighted(planes, *matrices)
    # A weight of 0 would carry NaN or infinity to every pixel, so they go round the products.
    lost = tf.math.is_nan(planes - planes)
    reached = _weighted(tf.cast(lost, tf.float32), *(tf.sign(tf.abs(matrix)) for matrix in matrices))
    return tf.where(reached > 0, np.nan, _weighted(tf.where(lost, 0.0, planes), *matrices))


MENDING = Mending(
    "resize-filters",
    "tf2onnx has no antialiased or Lanczos resize, writes area as nearest, and bicubic with other weights. "
    "They are written as two matrix products with TensorFlow's weights; sizes stay dynamic.",
    replacing(["ScaleAndTranslate", "ResizeArea", "ResizeBicubic"], _write),
    since=11,
)
