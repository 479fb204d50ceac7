"""Calls marked for XLA. Freezing has already inlined them; this puts that on the report."""

from __future__ import annotations

from xrt.formats.onnx.export.mending import Mending

MENDING = Mending(
    "compiled-calls",
    "tf2onnx cannot convert a call that is marked for XLA, as Keras's grouped convolution is, so it is inlined.",
    before=lambda draft: draft.frozen.compiled_calls,
    since=1,
)
