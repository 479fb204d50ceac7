"""Bilinear resizing of images that are not float32."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from xrt.formats.onnx.export.mending import Mending
from xrt.formats.onnx.export.splice import Site, replacing


def _write(site: Site, image: Any, sizes: Any) -> Any:
    options = {name: site.attr(name) for name in ("align_corners", "half_pixel_centers")}
    return tf.raw_ops.ResizeBilinear(images=tf.cast(image, tf.float32), size=sizes, **options)


MENDING = Mending(
    "resize-integers",
    "TensorFlow resizes any image to float32 and ONNX keeps its type, which makes the file invalid. It is cast first.",
    replacing(["ResizeBilinear"], _write, lambda site: site.attr("T") != tf.float32),
)
