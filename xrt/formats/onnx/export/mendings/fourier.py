"""The parts and the magnitude of a real FFT, as in Keras's MelSpectrogram and stft."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from xrt.formats.onnx.export.mending import Draft, Mending
from xrt.formats.onnx.export.splice import Site, substitute, trace
from xrt.workers.stepping import Step

# The matrices grow with the square of the length, and at this one they take 270 MB.
_LONGEST = 8192


def _part(op: str, length: int, x: Any) -> Any:
    if op == "ComplexAbs":
        return tf.sqrt(tf.square(_part("Real", length, x)) + tf.square(_part("Imag", length, x)))
    x = x[..., :length] if x.shape[-1] > length else x
    angles = np.outer(np.arange(x.shape[-1]), np.arange(length // 2 + 1)) % length * (2 * np.pi / length)
    waves = np.cos(angles) if op == "Real" else -np.sin(angles)
    # An exact zero, as at the first and the last frequency, decides the sign of a phase.
    waves = np.where(np.abs(waves) < 1e-12, 0, waves).astype(x.dtype.as_numpy_dtype)
    return tf.raw_ops.BatchMatMulV2(x=x, y=waves) if x.shape.rank > 1 else tf.matmul(x[None], waves)[0]


def _length(step: Step, transform: Site) -> int | None:
    length, shape = transform.value(1), transform.shape()
    if length is None or length[0] > _LONGEST or not shape.rank or not shape[-1]:
        return None
    # tf2onnx manages a magnitude while the batch is all that is dynamic.
    return None if step.op == "ComplexAbs" and shape[1:].is_fully_defined() else int(length[0])


def _rewrite(draft: Draft) -> bool:
    found, parts = list(draft.find("Real", "Imag", "ComplexAbs")), {}
    for _, step in found:
        if (transform := Site(draft, step).source(0, "RFFT")) and (length := _length(step, transform)):
            write = functools.partial(_part, step.op, length)
            parts[id(step)] = trace(draft, step, write, transform.step.inputs[:1], step.outputs)
    substitute([steps for steps, _ in found], parts)
    return bool(parts)


MENDING = Mending(
    "fourier",
    "tf2onnx converts a real FFT only if its magnitude is all that is read and only the batch is dynamic, so it is "
    "written as matrix products. The length must be fixed.",
    _rewrite,
)
