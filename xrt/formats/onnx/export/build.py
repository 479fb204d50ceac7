"""From a frozen graph to an ONNX model: mend, convert, fold, and mend again."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from xrt.formats.onnx.export import attach, direct, folding, weights
from xrt.formats.onnx.export.convert import convert
from xrt.formats.onnx.export.mending import Converted, Draft, Mending
from xrt.sources.tensorflow.frozen import Frozen


def build(frozen: Frozen, opset: int, mendings: Sequence[Mending]) -> Converted:
    mendings = [mending for mending in mendings if mending.since <= opset]
    # Mendings edit in place, and the export is checked against the untouched source.
    frozen = dataclasses.replace(frozen, steps=copy.deepcopy(frozen.steps), constants=dict(frozen.constants))
    draft = Draft(frozen, opset, functools.partial(build, opset=opset, mendings=mendings))
    applied = {mending.name for mending in mendings if mending.before and mending.before(draft)}
    frozen = weights.precomputed(draft.frozen.pruned())

    def during(graph: Any) -> None:
        applied.update(mending.name for mending in mendings if mending.during and mending.during(graph))

    hooks = [during, direct.unwrap]
    apart = weights.large(frozen)
    model, values, blocked = convert(frozen, opset, apart, hooks)
    if apart and any(blocker["op"] is None for blocker in blocked):  # the rule that raised may want to read a weight
        model, values, blocked = convert(frozen, opset, set(), hooks)
    converted = Converted(model, attach.detach(model, values), blocked, applied)
    if not blocked:
        folding.fold(model.graph, converted.constants)
        applied.update(mending.name for mending in mendings if mending.after and mending.after(converted))
    direct.insert_bodies(converted, draft.bodies)
    folding.share(model.graph, converted.constants)
    return converted
