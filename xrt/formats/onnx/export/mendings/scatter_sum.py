"""tf.scatter_nd, and tensor_scatter_nd_add and its like, with an index that occurs twice."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from xrt.formats.onnx.export.direct import onnx_node
from xrt.formats.onnx.export.mending import Mending
from xrt.formats.onnx.export.splice import Site, replacing, size

# Those for which onnxruntime has every reduction.
TYPES = ("float32", "float64", "int32", "int64")
# Each op's reduction, and the first opset that has it.
_OPS = {
    "ScatterNd": ("add", 16),
    "TensorScatterAdd": ("add", 16),
    "TensorScatterSub": ("add", 16),
    "TensorScatterMax": ("max", 18),
    "TensorScatterMin": ("min", 18),
}


def scattered(table: Any, rows: Any, updates: Any, reduction: str) -> Any:
    """`table`, with each update reduced into its row.

    onnxruntime shares out the updates of a ScatterND among its threads, which then race for a row that occurs twice.
    Those of a ScatterElements it shares out by column.
    """
    rest = [size(table, axis) for axis in range(1, table.shape.rank)]
    if rows.shape.rank != 1:
        updates = tf.reshape(updates, [tf.size(rows) if any(map(tf.is_tensor, rest)) else -1, *rest])
    rows = tf.reshape(tf.cast(rows, tf.int64), [-1] + [1] * len(rest))
    indices = tf.tile(rows, [1, *rest]) if rest else rows
    return onnx_node("ScatterElements", [table, indices, updates], [table], reduction=reduction)[0]


def _applies(site: Site) -> bool:
    indices = site.shape(0 if site.step.op == "ScatterNd" else 1)
    ranked = site.draft.spec(site.step.outputs[0]).shape.rank and indices.rank and indices[-1]
    return bool(ranked) and site.attr("T").name in TYPES and site.draft.opset >= _OPS[site.step.op][1]


def _write(site: Site, *operands: Any) -> Any:
    if site.step.op == "ScatterNd":
        indices, updates, shape = operands
        tensor = tf.ensure_shape(tf.zeros(shape, updates.dtype), site.draft.spec(site.step.outputs[0]).shape)
    else:
        tensor, indices, updates = operands
    sizes, depth = [size(tensor, axis) for axis in range(tensor.shape.rank)], indices.shape[-1]
    rows, count = tf.cast(indices[..., 0], tf.int64), sizes[0]
    for axis in range(1, depth):
        rows = rows * tf.cast(sizes[axis], tf.int64) + tf.cast(indices[..., axis], tf.int64)
        count *= sizes[axis]
    table = tf.reshape(tensor, [count, *sizes[depth:]]) if depth > 1 else tensor
    table = scattered(table, rows, -updates if site.step.op.endswith("Sub") else updates, _OPS[site.step.op][0])
    return tf.reshape(table, sizes) if depth > 1 else table


MENDING = Mending(
    "scatter-sum",
    "Where an index occurs twice, tf2onnx's scatter keeps only the last update, or loses some to a race between "
    "onnxruntime's threads. It is written as a ScatterElements that reduces them all.",
    replacing(list(_OPS), _write, _applies),
    since=16,
)
