"""The export request."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

import onnx

from xrt.worker.export import attach, blockers, stock
from xrt.worker.export.convert import convert, large_weights, state_ports
from xrt.worker.export.mendings import MENDINGS
from xrt.worker.tf import sources
from xrt.worker.tf.cut import cut
from xrt.worker.tf.frozen import Frozen


def _private_copy(frozen: Frozen) -> Frozen:
    """Mendings edit in place, and the export is checked against the untouched source."""
    return dataclasses.replace(frozen, steps=copy.deepcopy(frozen.steps), constants=dict(frozen.constants))


def _declare_outputs(model: onnx.ModelProto, frozen: Frozen) -> None:
    """ONNX requires a rank for each output, and tf2onnx sometimes loses it."""
    shapes = {port.name: port.shape for port in frozen.outputs}
    for value in model.graph.output:
        tensor = value.type.tensor_type
        if not tensor.HasField("shape") and shapes.get(value.name) is not None:
            value.CopyFrom(onnx.helper.make_tensor_value_info(value.name, tensor.elem_type, shapes[value.name]))


def export(spec: dict[str, Any], path: str, opset: int, mend: bool = True, part: Any = None) -> dict[str, Any]:
    """Export to `path`. `part`, a pair of --from and --to lists, tries a cut without opening the source again."""
    frozen = sources.get(spec).frozen
    frozen = _private_copy(cut(frozen, part[0], part[1], {}) if part else frozen)
    mendings = MENDINGS if mend else []
    applied = [mending for mending in mendings if mending.before and mending.before(frozen)]
    frozen = frozen.pruned()
    apart = large_weights(frozen)
    model, weights, blocked = convert(frozen, opset, apart)
    if apart and any(blocker["op"] is None for blocker in blocked):  # the rule that raised may want to read a weight
        model, weights, blocked = convert(frozen, opset, set())
    constants = attach.detach(model, weights)
    if not blocked:
        attach.fold(model, constants)
        applied += [m for m in mendings if m.after and m.after(model, constants) and m not in applied]
    _declare_outputs(model, frozen)
    attach.save(model, constants, path)
    states = [
        {"input": names[0], "output": names[1], "variable": state.input, "initial": state.initial}
        for state, names in zip(frozen.states, state_ports(frozen))
    ]
    return {"mendings": [{"name": m.name, "reason": m.reason} for m in applied], "blockers": blocked, "states": states}


def export_stock(arguments: list[str], path: str, opset: int) -> dict[str, Any]:
    with blockers.listening() as blocked:
        stock.convert(arguments, opset, path)
    return {"mendings": [], "blockers": blocked, "states": []}
