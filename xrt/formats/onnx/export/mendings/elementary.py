"""Ops that tf2onnx has no rule for, and that are a short formula of ops it has."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from xrt.formats.onnx.export.mending import Mending
from xrt.formats.onnx.export.splice import replacing

# Beyond this, exp(x) - 1 and log(1 + x) lose under two bits to cancellation.
_NEAR_ZERO = 0.5


def _expm1(x: Any) -> Any:
    # Taylor's series, with enough terms for the dtype.
    series = 1.0
    for term in range(16 if x.dtype == tf.float64 else 9, 1, -1):
        series = 1 + x * (1 / term) * series
    return tf.where(tf.abs(x) < _NEAR_ZERO, x * series, tf.exp(x) - 1)


def _log1p(x: Any) -> Any:
    # log(1 + x) is 2 atanh(x / (2 + x)), whose series converges fast.
    ratio = x / (2 + x)
    square, series = ratio * ratio, 0.0
    for term in range(33 if x.dtype == tf.float64 else 15, 0, -2):
        series = 2 / term + square * series
    return tf.where(tf.abs(x) < _NEAR_ZERO, ratio * series, tf.math.log(1 + x))


def _unless_zero(guard: Any, value: Any) -> Any:
    return tf.where(tf.equal(guard, 0), tf.zeros([], value.dtype), value)


def _cross(a: Any, b: Any) -> Any:
    def turned(x: Any, by: int) -> Any:
        return tf.gather(x, np.roll([0, 1, 2], -by), axis=-1)

    return turned(a, 1) * turned(b, 2) - turned(a, 2) * turned(b, 1)


_FORMULAS: dict[str, Callable[..., Any]] = {
    "Expm1": lambda _, x: _expm1(x),
    "Log1p": lambda _, x: _log1p(x),
    "Inv": lambda _, x: 1 / x,
    "Xlogy": lambda _, x, y: _unless_zero(x, x * tf.math.log(y)),
    "Xlog1py": lambda _, x, y: _unless_zero(x, x * _log1p(y)),
    "Xdivy": lambda _, x, y: _unless_zero(x, x / y),
    "MulNoNan": lambda _, x, y: _unless_zero(y, x * y),
    "L2Loss": lambda _, x: tf.reduce_sum(x * x) / 2,
    "EuclideanNorm": lambda site, x, axes: tf.sqrt(tf.reduce_sum(x * x, axes, site.attr("keep_dims"))),
    "ApproximateEqual": lambda site, x, y: tf.abs(x - y) < site.attr("tolerance"),
    "Cross": lambda _, a, b: _cross(a, b),
}

MENDING = Mending(
    "elementary",
    "tf2onnx has no rule for Expm1, Log1p, Xlogy and a few more, so they are written as formulas.",
    replacing(
        list(_FORMULAS),
        lambda site, *operands: _FORMULAS[site.step.op](site, *operands),
        lambda site: site.attr("T").is_floating,
    ),
)
