"""Inverses, solves, Cholesky factors and log-determinants of small matrices, as unrolled eliminations."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from xrt.formats.onnx.export.mending import Mending
from xrt.formats.onnx.export.splice import Site, replacing

# Each row takes about twenty nodes.
LARGEST = 32


def _eliminated(a: Any, b: Any) -> tuple[Any, list[Any]]:
    """Gauss-Jordan with partial pivoting: the solution of `a @ x = b`, and factors whose product is a's determinant."""
    rows, factors = np.arange(a.shape[-1]), []
    both = tf.concat([a + tf.zeros_like(b[..., :1]), b + tf.zeros_like(a[..., :1])], -1)
    for k in range(len(rows)):
        sizes = tf.where(rows[:, None] >= k, tf.abs(both[..., k : k + 1]), -1)
        best = tf.expand_dims(tf.argmax(sizes, sizes.shape.rank - 2), -1)
        is_best = tf.equal(best, rows[:, None])
        row = tf.reduce_sum(tf.where(is_best, both, 0), -2, keepdims=True)
        both, pivot = tf.where(is_best, both[..., k : k + 1, :], both), row[..., k : k + 1]
        row = row / tf.where(tf.equal(pivot, 0), tf.ones([], a.dtype), pivot)
        both = tf.where(rows[:, None] == k, row, both - both[..., k : k + 1] * row)
        factors.append(tf.where(tf.equal(best, k), pivot, -pivot)[..., 0, 0])
    return both[..., len(rows) :], factors


def _identity(a: Any) -> Any:
    return tf.constant(np.eye(a.shape[-1]), a.dtype)


def _solve(site: Site, a: Any, b: Any) -> Any:
    return _eliminated(tf.linalg.matrix_transpose(a) if site.attr("adjoint") else a, b)[0]


def _triangular(site: Site, a: Any, b: Any) -> Any:
    lower = np.tri(a.shape[-1], dtype=bool)
    return _solve(site, tf.where(lower if site.attr("lower") else lower.T, a, 0), b)


def _log_determinant(_: Site, a: Any) -> list[Any]:
    factors = _eliminated(a, a[..., :1])[1]
    return [functools.reduce(operator.mul, map(tf.sign, factors)), sum(tf.math.log(tf.abs(each)) for each in factors)]


def _cholesky(_: Site, a: Any) -> Any:
    rows, columns = np.arange(a.shape[-1])[:, None], []
    for k in range(len(rows)):
        columns.append(column := tf.where(rows >= k, a[..., k : k + 1] / tf.sqrt(a[..., k : k + 1, k : k + 1]), 0))
        a = a - column * tf.linalg.matrix_transpose(column)
    return tf.concat(columns, -1)


_RULES: dict[str, Callable[..., Any]] = {
    "MatrixInverse": lambda site, a: _solve(site, a, _identity(a)),
    "MatrixSolve": _solve,
    "MatrixTriangularSolve": _triangular,
    "LogMatrixDeterminant": _log_determinant,
    "Cholesky": _cholesky,
}


def _applies(site: Site) -> bool:
    ranked = all(site.shape(index).rank for index in range(len(site.step.inputs)))
    return ranked and site.attr("T").is_floating and 0 < (site.shape()[-1] or 0) <= LARGEST


MENDING = Mending(
    "linear-systems",
    "ONNX has no inverse, solve or Cholesky factor, so for small matrices the elimination is written out.",
    replacing(list(_RULES), lambda site, *operands: _RULES[site.step.op](site, *operands), _applies),
)
