"""Lookup tables with integer keys, such as IntegerLookup's."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from xrt.core.tensors import Array
from xrt.formats.onnx.export.mending import Mending
from xrt.formats.onnx.export.splice import Site, replacing


def _table(site: Site) -> tuple[Array, Array] | None:
    table = site.draft.frozen.tables.get(site.step.inputs[0])
    usable = table and table[0].dtype.kind == "i" and table[1].dtype.kind in "if" and table[1].ndim == 1
    return table if usable and table and table[0].size else None


def _write(site: Site, _: Any, x: Any, default: Any) -> Any:
    keys, values = site.draft.frozen.tables[site.step.inputs[0]]
    order = np.argsort(keys)
    levels = (len(keys) - 1).bit_length()
    # A binary search, unrolled. Repeating the last entry up to a power of two keeps every probe in range.
    order = np.pad(order, (0, 2**levels - len(keys)), "edge")
    sorted_keys, index = tf.constant(keys[order]), tf.constant(0)
    for level in reversed(range(levels)):
        index += tf.cast(~(x < tf.gather(sorted_keys, index + 2**level)), tf.int32) * 2**level
    return tf.where(tf.equal(tf.gather(sorted_keys, index), x), tf.gather(values[order], index), default)


MENDING = Mending(
    "lookup",
    "tf2onnx converts only tables between strings and integers, so one with integer keys is written as a search.",
    replacing(["LookupTableFindV2"], _write, lambda site: _table(site) is not None),
)
