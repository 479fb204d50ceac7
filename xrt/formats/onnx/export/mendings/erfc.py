"""Erfc, which ONNX does not have. Keras 3 writes exact GELU with it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.polynomial import Chebyshev, chebyshev

from xrt.formats.onnx.export.mending import Mending
from xrt.formats.onnx.export.splice import Site, replacing

# From here 1 - erf(x) loses over a bit to cancellation. By the end of the tail, erfc is about the least float64.
_TAIL, _END = 0.5, 26.0


def _tail(x: Any) -> Any:
    """erfc(x) is exp(-x²) t f(t), where t = 1 / (2 + x) and f is smooth enough for a short polynomial."""

    def smooth(t: float) -> float:
        return math.erfc(1 / t - 2) * math.exp((1 / t - 2) ** 2) / t

    degree = 20 if x.dtype == tf.float64 else 9
    fit = Chebyshev.interpolate(np.vectorize(smooth), degree, [1 / (2 + _END), 1 / (2 + _TAIL)])
    t, (offset, scale) = 1 / (2 + x), map(float, fit.mapparms())
    terms = [tf.constant(term, x.dtype) for term in chebyshev.cheb2poly(fit.coef)[::-1]]
    return tf.exp(-x * x) * t * tf.math.polyval(terms, t * scale + offset)


def _is_gelu(site: Site) -> bool:
    """erfc(-x / sqrt(2)) times something that varies. Its tail is lost in the sum that follows, so speed wins."""
    scaled = site.source(0, "Mul", "RealDiv")
    if not (scaled and scaled.source(0, "Neg")):
        return False
    result, constants = site.step.outputs[0], site.draft.frozen.constants
    return any(result in step.inputs and constants.keys().isdisjoint(step.inputs) for _, step in site.draft.find("Mul"))


def _write(site: Site, x: Any) -> Any:
    plain = 1 - tf.math.erf(x)
    return plain if _is_gelu(site) else tf.where(x > _TAIL, _tail(x), plain)


MENDING = Mending(
    "erfc",
    "ONNX has no Erfc, so it is written as 1 - Erf, and outside a GELU with a formula for its tail.",
    replacing(["Erfc"], _write),
)
