"""Einsum of two operands, as in attention and EinsumDense."""

from __future__ import annotations

import math
from typing import Any

import tensorflow as tf

from xrt.formats.onnx.export.mending import Mending
from xrt.formats.onnx.export.splice import Site, replacing, size


def _letters(site: Site) -> tuple[str, str, str] | None:
    """The subscripts of both operands and of the result, if the equation is a batched matrix product."""
    operands, _, result = site.attr("equation").partition("->")
    if operands.count(",") != 1 or "." in operands:
        return None
    left, right = operands.split(",")
    if any(len(set(each)) != len(each) for each in (left, right, result)) or not set(left) ^ set(right) <= set(result):
        return None
    shapes = site.shape(0), site.shape(1)
    if shapes[0].rank is None or shapes[1].rank is None or not site.attr("T").is_floating:
        return None
    summed = set(left) & set(right) - set(result)
    # Einsum broadcasts a summed axis of length 1, and MatMul does not.
    lengths = [{shapes[0][left.index(letter)], shapes[1][right.index(letter)]} for letter in summed]
    return (left, right, result) if summed and not any(1 in pair and len(pair) > 1 for pair in lengths) else None


def _arranged(x: Any, letters: str, groups: list[str]) -> Any:
    """`x` with one axis for each group of its letters."""
    order = [letters.index(letter) for letter in "".join(groups)]
    sizes = [[size(x, letters.index(letter)) for letter in group] for group in groups]
    x = x if order == sorted(order) else tf.transpose(x, order)
    return x if all(len(group) == 1 for group in groups) else _reshaped(x, [math.prod(group) for group in sizes])


def _reshaped(x: Any, shape: list[Any]) -> Any:
    unknown = sum(map(tf.is_tensor, shape))
    return tf.reshape(x, [-1 if unknown == 1 and tf.is_tensor(length) else length for length in shape])


def _among(letters: str, chosen: set[str]) -> str:
    return "".join(letter for letter in letters if letter in chosen)


def _write(site: Site, a: Any, b: Any) -> Any:
    left, right, result = _letters(site) or ("", "", "")
    batch = list(_among(result, set(left) & set(right)))
    rows, columns = _among(result, set(left) - set(right)), _among(result, set(right) - set(left))
    summed = _among(left, set(left) - set(result))
    # With no batch axes, MatMul takes any number of row axes as they are.
    leading = [*batch, rows] if batch or not rows else list(rows)
    y = tf.raw_ops.BatchMatMulV2(
        x=_arranged(a, left, [*leading, summed]), y=_arranged(b, right, [*batch, summed, columns])
    )
    if any(len(group) != 1 for group in [*leading, columns]):
        sizes = [size(y, axis) for axis in range(len(batch))] + [size(a, left.index(letter)) for letter in rows]
        y = _reshaped(y, sizes + [size(b, right.index(letter)) for letter in columns])
    order = [[*batch, *rows, *columns].index(letter) for letter in result]
    return y if order == sorted(order) else tf.transpose(y, order)


MENDING = Mending(
    "einsum",
    "tf2onnx expands Einsum with shape arithmetic that tract cannot follow while the batch is unknown, "
    "so it is written as a MatMul.",
    replacing(["Einsum"], _write, lambda site: _letters(site) is not None),
)
