"""< and > on integers that float32 cannot hold, such as ids and timestamps."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from xrt.formats.onnx.export.direct import onnx_node
from xrt.formats.onnx.export.mending import Mending
from xrt.formats.onnx.export.splice import Site, replacing
from xrt.sources.tensorflow.freeze import LOOPS

_EXACT_BELOW = 2**24


def _is_small(site: Site, index: int) -> bool:
    """Rounding keeps order, so a comparison is exact if either side is."""
    constant = site.draft.frozen.constants.get(site.step.inputs[index])
    if constant is not None:
        return bool(np.all(np.abs(constant.astype(np.float64)) < _EXACT_BELOW))
    moved = site.source(index, "StridedSlice", "GatherV2", "ExpandDims", "Reshape", "Cast")
    return _is_small(moved, 0) if moved else bool(site.source(index, "Shape", "Size", "Range", "ArgMax", "ArgMin"))


def _applies(site: Site) -> bool:
    if site.attr("T") not in (tf.int32, tf.int64) or _is_small(site, 0) or _is_small(site, 1):
        return False
    # A scalar may be a loop's counter, and tf2onnx knows a loop by that very op.
    return bool(site.draft.spec(site.step.outputs[0]).shape.rank) or not any(site.draft.find("LoopCond", *LOOPS))


def _write(site: Site, x: Any, y: Any) -> Any:
    return onnx_node(site.step.op, [x, y], [site.draft.spec(site.step.outputs[0])])[0]


MENDING = Mending(
    "integer-order",
    "tf2onnx casts integers to float32 for < and >, which makes neighbours above 2**24 equal. "
    "They are compared as integers.",
    replacing(["Less", "Greater"], _write, _applies),
)
