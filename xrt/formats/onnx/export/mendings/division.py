"""Floor division and remainders."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from xrt.formats.onnx.export.mending import Mending
from xrt.formats.onnx.export.private import become
from xrt.formats.onnx.export.splice import Site, replacing


def _is_size(site: Site, index: int) -> bool:
    """Whether the operand cannot be negative, in which case rounding down and towards zero agree."""
    constant = site.draft.frozen.constants.get(site.step.inputs[index])
    if constant is not None:
        return bool(np.all(constant >= 0))
    if site.source(index, "Shape", "Size"):
        return True
    if picked := site.source(index, "StridedSlice", "GatherV2", "Unpack", "Prod"):
        return _is_size(picked, 0)
    pair = site.source(index, "AddV2", "Mul", "FloorDiv", "FloorMod")
    return bool(pair and _is_size(pair, 0) and _is_size(pair, 1))


def _applies(site: Site) -> bool:
    dtype, op = site.attr("T"), site.step.op
    if dtype.is_floating:
        return op in ("FloorMod", "TruncateDiv")
    if op in ("Mod", "TruncateMod"):
        return True
    return op != "TruncateDiv" and not dtype.is_unsigned and not (_is_size(site, 0) and _is_size(site, 1))


def _write(site: Site, x: Any, y: Any) -> Any:
    op = site.step.op
    if op == "TruncateDiv":
        return tf.sign(x / y) * tf.floor(tf.abs(x / y))
    quotient = tf.truncatediv(x, y)
    remainder = tf.truncatemod(x, y) if x.dtype.is_floating else x - quotient * y
    if op in ("Mod", "TruncateMod"):
        return remainder
    low = ((remainder < 0) & (y > 0)) | ((remainder > 0) & (y < 0))
    # 0 * y is NaN if y is infinite, and tract cuts an int64 to 32 bits when it meets the result of a cast.
    if x.dtype.is_floating or x.dtype == tf.int64:
        return tf.where(low, quotient - 1, quotient) if op == "FloorDiv" else tf.where(low, remainder + y, remainder)
    return quotient - tf.cast(low, x.dtype) if op == "FloorDiv" else remainder + tf.cast(low, x.dtype) * y


def _use_fmod(graph: Any) -> bool:
    found = [node for node in graph.get_nodes() if node.type in ("Mod", "TruncateMod") and not node.skip_conversion]
    for node in found:
        become(node, "Mod", fmod=1)
    return bool(found)


MENDING = Mending(
    "division",
    "tf2onnx rounds integer // and % towards zero, loses digits in a float %, and has no truncating remainder. "
    "They are written to round as TensorFlow does.",
    before=replacing(["FloorDiv", "FloorMod", "TruncateDiv", "TruncateMod", "Mod"], _write, _applies),
    during=_use_fmod,
    since=10,
)
