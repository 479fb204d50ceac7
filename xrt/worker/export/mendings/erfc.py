"""Keras 3 writes exact GELU with Erfc, which ONNX does not have."""

from __future__ import annotations

import tensorflow as tf

from xrt.worker.export.mending import Mending, find, splice
from xrt.worker.tf.frozen import Frozen


def _rewrite(frozen: Frozen) -> bool:
    found = list(find(frozen, "Erfc"))
    for steps, step in found:
        splice(frozen, steps, step, lambda x: 1 - tf.math.erf(x), [tf.TensorSpec(None, step.attrs["T"].type)])
    return bool(found)


MENDING = Mending("erfc", "ONNX has no Erfc, so it is written as 1 - Erf.", before=_rewrite)
