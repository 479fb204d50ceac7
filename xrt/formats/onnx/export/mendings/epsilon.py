"""A small constant added after a large one, as in log(1 - p + 1e-9)."""

from __future__ import annotations

from typing import Any

from xrt.formats.onnx.export.direct import onnx_node
from xrt.formats.onnx.export.mending import Mending
from xrt.formats.onnx.export.splice import Site, replacing

_SUMS = ("Add", "AddV2", "Sub")
# Merging constants further apart than this changes the smaller by more than 1e-4 of itself in float32.
_RATIO = 1e3


def _magnitudes(site: Site) -> list[float]:
    """Those of the operands that are scalar constants."""
    values = [site.draft.frozen.constants.get(name) for name in site.step.inputs]
    return [abs(float(value)) for value in values if value is not None and value.ndim == 0]


def _applies(site: Site) -> bool:
    small = _magnitudes(site) if site.attr("T").is_floating else []
    inner = len(small) == 1 and (site.source(0, *_SUMS) or site.source(1, *_SUMS))
    large = _magnitudes(inner) if inner else []
    return len(large) == 1 and 0 < small[0] * _RATIO < large[0]


def _write(site: Site, x: Any, y: Any) -> Any:
    x, y = (
        onnx_node("Identity", [operand], [operand])[0] if site.source(index, *_SUMS) else operand
        for index, operand in enumerate((x, y))
    )
    return x - y if site.step.op == "Sub" else x + y


MENDING = Mending(
    "epsilon",
    "tf2onnx lets TensorFlow's optimiser merge the constants of 1 - p + epsilon, which rounds the epsilon away, "
    "so the two sums are kept apart.",
    replacing(_SUMS, _write, _applies),
    since=1,
)
