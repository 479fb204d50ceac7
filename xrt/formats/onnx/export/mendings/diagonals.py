"""One diagonal of a matrix of fixed size."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from xrt.formats.onnx.export.mending import Mending
from xrt.formats.onnx.export.splice import Site, replacing


def _mask(site: Site) -> Any:
    """Where the diagonal lies in the matrix, if that is known."""
    offset, shape = site.value(1), site.shape()
    if offset is None or np.size(offset) != 1 or shape.rank is None:
        return None
    k = int(np.ravel(offset)[0])
    if "Part" in site.step.op:
        return np.eye(shape[-2], shape[-1], k, dtype=bool) if shape[-2:].is_fully_defined() else None
    is_square = shape[-1] and site.value(2) == site.value(3) == -1
    return np.eye(shape[-1] + abs(k), k=k, dtype=bool) if is_square else None


def _write(site: Site, x: Any, *others: Any) -> Any:
    mask = _mask(site)
    if "Part" in site.step.op:
        rows = tf.gather(x, np.flatnonzero(mask.any(1)), axis=x.shape.rank - 2)
        return tf.reduce_sum(tf.where(mask[mask.any(1)], rows, tf.zeros([], x.dtype)), -1)
    places = np.maximum(mask.any(1).cumsum() - 1, 0)[:, None]
    return tf.where(mask, tf.gather(x, places, axis=x.shape.rank - 1), others[-1])


MENDING = Mending(
    "diagonals",
    "tf2onnx finds a diagonal with a Range of computed sizes, which tract refuses, so it is picked with a mask.",
    replacing(
        ["MatrixDiagV2", "MatrixDiagV3", "MatrixDiagPartV2", "MatrixDiagPartV3"],
        _write,
        lambda site: _mask(site) is not None,
    ),
)
