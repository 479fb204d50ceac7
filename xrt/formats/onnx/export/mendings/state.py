"""Variables that the model writes. Freezing has already made them explicit; this puts that on the report."""

from __future__ import annotations

from xrt.formats.onnx.export.mending import Mending

MENDING = Mending(
    "state",
    "tf2onnx drops writes to variables. Each such variable is an input state_N_in and an output state_N_out: "
    "feed the output back on the next call.",
    before=lambda draft: bool(draft.frozen.states),
    since=1,
)
