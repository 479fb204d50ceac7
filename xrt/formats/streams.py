"""How a target that streams should cut its inputs into pulses."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from xrt.core.cases import Port
from xrt.core.options import Options
from xrt.graphs.graph import Graph

# More than one frame, so that both the state between pulses and the work within one are tried.
PULSE = 4


def _axes(port: Port, chosen: int | None) -> list[int]:
    free = [axis for axis, size in enumerate(port.shape or ()) if size is None]
    return [axis for axis in free if (axis > 0 if chosen is None else axis == chosen)]


def _stride(graph: Graph) -> int:
    """A pulse must hold a whole number of every stride on the way."""
    return math.prod(max(node.attrs.get("strides") or [1]) for node in graph.nodes if node.op != "ConvTranspose")


def settings(graph: Graph, inputs: Sequence[Port], options: Options, part: bool) -> dict[str, Any]:
    """No input streams if the axis is in doubt, as it is for a tensor at which a `part` was cut."""
    found = [_axes(port, options.pulse_axis) for port in inputs]
    if options.pulse_axis is not None and not any(found) and not part:  # the file has fixed its length
        found = [[options.pulse_axis] * (len(port.shape or ()) > options.pulse_axis) for port in inputs]
    unclear = any(len(axes) > 1 or (part and not axes) for axes in found)
    return {
        "pulse": options.pulse or math.lcm(PULSE, _stride(graph)),
        "axes": [axes[0] if axes and not unclear else None for axes in found],
    }
