"""CategoryEncoding and bincount."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from xrt.formats.onnx.export.mending import Draft, Mending
from xrt.formats.onnx.export.splice import Site, replacing
from xrt.workers.stepping import Step

_OPS = ("Bincount", "DenseBincount")


def _bins(site: Site) -> int | None:
    """tf.math.bincount asks for min(maxlength, max(minlength, ...)) bins, which is fixed if the two are equal."""
    if (capped := site.source(1, "Minimum")) and (raised := capped.source(1, "Maximum")):
        most, least = capped.value(0), raised.value(0)
        if most is not None and least is not None and most <= least:
            return int(most)
    bins = site.value(1)
    return None if bins is None else int(bins)


def _applies(site: Site) -> bool:
    return site.shape().rank in (1, 2) and site.shape(2).rank is not None and _bins(site) is not None


def _write(site: Site, x: Any, _: Any, weights: Any) -> Any:
    dense, dtype = site.step.op == "DenseBincount", site.attr("T")
    hits = tf.equal(tf.expand_dims(x, -1), np.arange(_bins(site) or 0, dtype=x.dtype.as_numpy_dtype))
    counts, axes = tf.cast(hits, dtype), [-2] if dense else list(range(x.shape.rank))
    if dense and site.attr("binary_output"):
        return tf.minimum(tf.reduce_sum(counts, axes), 1)
    if weights.shape.num_elements() != 0:
        counts *= tf.expand_dims(weights, -1)
    return tf.reduce_sum(counts, axes)


def _rewrite(draft: Draft) -> bool:
    """TensorFlow infers no rank for the result of a lookup, and without one tf2onnx counts all rows together."""
    for steps, step in list(draft.find("LookupTableFindV2")) if any(draft.find(*_OPS)) else ():
        keys, table = draft.spec(step.inputs[1]).shape, draft.frozen.tables.get(step.inputs[0])
        if table and table[1].ndim == 1 and draft.spec(step.outputs[0]).shape.rank is None:
            attrs = {"T": step.attrs["Tout"], "shape": tf.compat.v1.AttrValue(shape=keys.as_proto())}
            found, step.outputs = step.outputs, [f"{step.name}/unranked"]
            steps.insert(
                steps.index(step) + 1, Step(f"{step.name}/ranked", "EnsureShape", [*step.outputs], found, attrs)
            )
            draft.forget_shapes()
    return replacing(_OPS, _write, _applies)(draft)


MENDING = Mending(
    "bincount",
    "tf2onnx counts with Unique, which tract lacks, so each value is compared with each bin. "
    "The number of bins must be fixed.",
    _rewrite,
    since=11,
)
