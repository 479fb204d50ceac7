"""Keras 3's argmax, argmin and signbit read a float's sign by a Bitcast."""

from __future__ import annotations

import numpy as np

from xrt.formats.onnx.export.mending import Draft, Mending
from xrt.formats.onnx.export.splice import Site, is_negative, substitute, trace


def _float_read(site: Site) -> str | None:
    """`x`, if this step is `(bitcast(x) & mask) < 0` with the sign bit in the mask."""
    masked = site.source(0, "BitwiseAnd")
    cast = (masked or site).source(0, "Bitcast")
    if not cast or not cast.attr("T").is_floating or cast.attr("T").size != cast.attr("type").size:
        return None
    zero, mask = site.value(1), masked.value(1) if masked else np.array(-1)
    if zero is None or mask is None or zero.ndim or mask.ndim or cast.attr("type").is_unsigned:
        return None
    return cast.step.inputs[0] if zero == 0 and mask < 0 else None


def _rewrite(draft: Draft) -> bool:
    found = [(steps, step, x) for steps, step in draft.find("Less") if (x := _float_read(Site(draft, step)))]
    parts = {id(step): trace(draft, step, is_negative, [x], step.outputs) for _, step, x in found}
    substitute([steps for steps, _, _ in found], parts)
    return bool(found)


MENDING = Mending(
    "sign-bit",
    "ONNX has no Bitcast, by which Keras 3's argmax finds -0.0, so the sign is found by comparisons.",
    _rewrite,
)
