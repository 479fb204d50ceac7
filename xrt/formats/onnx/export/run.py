"""The export request."""

from __future__ import annotations

from typing import TypedDict

import onnx

from xrt.core.errors import Stopped, UsageError
from xrt.formats.onnx.export import attach, blockers, stock
from xrt.formats.onnx.export.axes import name_axes
from xrt.formats.onnx.export.build import build
from xrt.formats.onnx.export.convert import state_ports
from xrt.formats.onnx.export.mendings import FROM_FREEZING, MENDINGS
from xrt.sources.tensorflow import sources
from xrt.sources.tensorflow.cut import cut
from xrt.sources.tensorflow.frozen import Frozen
from xrt.sources.tensorflow.spec import SourceSpec


class Exported(TypedDict):
    # Each mending's name and reason, each blocker's node, op and reason, and each state output's input.
    mendings: dict[str, str]
    blockers: list[dict[str, str]]
    states: dict[str, str]
    token: str


def _declare_outputs(model: onnx.ModelProto, frozen: Frozen) -> None:
    """ONNX requires a rank for each output, and tf2onnx sometimes loses it."""
    shapes = {port.name: port.shape for port in frozen.outputs}
    for value in model.graph.output:
        tensor = value.type.tensor_type
        if not tensor.HasField("shape") and shapes.get(value.name) is not None:
            value.CopyFrom(onnx.helper.make_tensor_value_info(value.name, tensor.elem_type, shapes[value.name]))


def export(
    spec: SourceSpec, path: str, opset: int, mend: bool = True, part: tuple[list[str], list[str]] | None = None
) -> Exported:
    """Export to `path`. `part`, a pair of --from and --to lists, tries a cut without opening the source again."""
    frozen = sources.get(spec).frozen
    try:
        frozen = (cut(frozen, part[0], part[1], {}) if part else frozen).pruned()
    except UsageError as error:  # this cut is xrt's idea, not the user's
        raise Stopped("cannot-run", str(error)) from error
    converted = build(frozen, opset, MENDINGS if mend else [], reusable=not spec.runs_code)
    if converted.blockers and converted.applied - {m.name for m in FROM_FREEZING}:
        # A mending must never be what keeps a model from converting.
        plain = build(frozen, opset, FROM_FREEZING)
        converted = converted if plain.blockers else plain
    _declare_outputs(converted.model, frozen)
    if mend and not converted.blockers:
        name_axes(converted, frozen)
    attach.save(converted.model, converted.constants, path)
    states = {output: input_ for input_, output in state_ports(frozen)}
    applied = {m.name: m.reason for m in MENDINGS if m.name in converted.applied}
    return {"mendings": applied, "blockers": converted.blockers, "states": states, "token": converted.token}


def export_stock(arguments: list[str], path: str, opset: int) -> Exported:
    with blockers.listening() as blocked:
        stock.convert(arguments, opset, path)
    return {"mendings": {}, "blockers": blocked, "states": {}, "token": ""}
