"""Hashing and crossing of integers that can take only a few values, such as the results of lookups and buckets."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np
import tensorflow as tf

from xrt.formats.onnx.export.mending import Draft, Mending
from xrt.formats.onnx.export.splice import Site, substitute, trace
from xrt.graphs.graph import RESHAPES, names

# A table of this many entries takes 4 MB.
_MOST_ENTRIES = 2**20
_HASHES = names("StringToHashBucket StringToHashBucketFast StringToHashBucketStrong")
_KEEPING = RESHAPES | names("Cast Transpose StridedSlice GatherV2")
_BOUNDING = names("Bucketize LookupTableFindV2 FloorMod SelectV2 Select AddV2 UpperBound LowerBound ArgMax") | _HASHES
Span = tuple[int, int]


def _of_table(site: Site) -> list[Span | None]:
    table = site.draft.frozen.tables.get(site.step.inputs[0])
    known = table and table[1].dtype.kind == "i" and table[1].size
    return [
        (int(table[1].min()), int(table[1].max())) if table and known else None,
        _span(site.draft, site.step.inputs[2]),
    ]


def _span(draft: Draft, tensor: str) -> Span | None:
    """The least and the greatest value that an integer tensor can hold."""
    if (value := draft.frozen.constants.get(tensor)) is not None:
        return (int(value.min()), int(value.max())) if value.dtype.kind in "iu" and value.size else None
    if draft.spec(tensor).dtype.name in ("bool", "uint8"):
        return 0, 1 if draft.spec(tensor).dtype.is_bool else 255
    if not (step := draft.producer(tensor, *_KEEPING, *_BOUNDING)):
        return None
    site, op = Site(draft, step), step.op
    if op in _KEEPING:
        return _span(draft, step.inputs[0])
    if op == "Bucketize" or op in _HASHES:
        return 0, len(site.attr("boundaries")) if op == "Bucketize" else site.attr("num_buckets") - 1
    return _of_operands(site)


def _of_operands(site: Site) -> Span | None:
    op, inputs = site.step.op, site.step.inputs
    if op in ("UpperBound", "LowerBound", "ArgMax"):
        longest = site.shape()[1:].num_elements() if site.shape().rank else None
        return None if longest is None else (0, longest)
    found = _of_table(site) if op == "LookupTableFindV2" else [_span(site.draft, name) for name in inputs[-2:]]
    if op == "FloorMod":
        return (0, found[1][1] - 1) if found[1] and found[1][0] > 0 else None
    if not (found[0] and found[1]):
        return None
    (a, b), (c, d) = found[0], found[1]
    return (a + c, b + d) if op == "AddV2" else (min(a, c), max(b, d))


def _attrs(site: Site, *keys: str) -> dict[str, Any]:
    return {key: site.attr(key) for key in keys if key in site.step.attrs}


def _hashed(site: Site, grid: Any) -> Any:
    text = site.source(0, "AsString")
    assert text
    words = tf.raw_ops.AsString(input=grid[0], **_attrs(text, "width", "fill"))
    return getattr(tf.raw_ops, site.step.op)(input=words, **_attrs(site, "num_buckets", "key"))


def _crossed(cross: Site, grid: Any) -> Any:
    attrs = _attrs(cross, "hashed_output", "num_buckets", "hash_key", "out_type", "internal_type")
    return tf.raw_ops.SparseCross(indices=[], values=[], shapes=[], dense_inputs=[c[:, None] for c in grid], **attrs)[1]


def _origin(site: Site) -> tuple[list[str], Any] | None:
    """The integer tensors that are hashed, and what hashes columns of their values."""
    if site.step.op in _HASHES:
        text = site.source(0, "AsString")
        return (text.step.inputs, lambda grid: _hashed(site, grid)) if text else None
    cross = site.source(2, "SparseCross")
    if not cross or cross.attr("N") or not cross.attr("hashed_output"):
        return None
    # A lookup loses the shape of its keys.
    lookups = [cross.source(index, "LookupTableFindV2") for index in range(len(cross.step.inputs))]
    single = all((found.shape(1) if found else cross.shape(index))[1:] == [1] for index, found in enumerate(lookups))
    return (cross.step.inputs, lambda grid: _crossed(cross, grid)) if single else None


def _lookup(table: Any, spans: list[Span]) -> Any:
    def write(*operands: Any) -> Any:
        index = 0
        for operand, (low, high) in zip(operands, spans):
            index = index * (high - low + 1) + (tf.cast(operand, tf.int32) - low)
        return tf.cast(tf.gather(table, index), tf.int64)

    return write


def _rewrite(draft: Draft) -> bool:
    found, parts = list(draft.find(*_HASHES, "SparseToDense")), {}
    for _, step in found:
        tensors, hashed = _origin(Site(draft, step)) or ([], None)
        spans = [span for name in tensors if draft.spec(name).dtype.is_integer and (span := _span(draft, name))]
        if hashed and len(spans) == len(tensors) and math.prod(b - a + 1 for a, b in spans) <= _MOST_ENTRIES:
            grid = np.array(list(itertools.product(*(range(low, high + 1) for low, high in spans))), np.int64).T
            table = hashed(grid).numpy()
            table = table.astype(np.int32) if table.max() < 2**31 else table
            parts[id(step)] = trace(draft, step, _lookup(table, spans), tensors, step.outputs)
    substitute([steps for steps, _ in found], parts)
    return bool(parts)


MENDING = Mending(
    "hashing",
    "ONNX has no hash function. Where the integers that are hashed or crossed can take few values, every result is "
    "put in a table.",
    before=_rewrite,
)
