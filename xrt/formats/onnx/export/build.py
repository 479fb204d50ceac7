"""From a frozen graph to an ONNX model: mend, convert, fold, and mend again."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from xrt.formats.onnx.export import attach, direct, folding, reuse, weights
from xrt.formats.onnx.export.convert import convert
from xrt.formats.onnx.export.mending import Converted, Draft, Mending
from xrt.sources.tensorflow.frozen import Frozen


def build(frozen: Frozen, opset: int, mendings: Sequence[Mending], reusable: bool = False) -> Converted:
    """`reusable` says that no code of the user's has run, which could have given the converter other rules."""
    mendings = [mending for mending in mendings if mending.since <= opset]
    # Mendings edit in place, and the export is checked against the untouched source.
    frozen = dataclasses.replace(frozen, steps=copy.deepcopy(frozen.steps), constants=dict(frozen.constants))
    draft = Draft(frozen, opset, functools.partial(build, opset=opset, mendings=mendings, reusable=reusable))
    applied = {mending.name for mending in mendings if mending.before and mending.before(draft)}
    converted = _converted(weights.precomputed(draft.frozen.pruned()), opset, mendings, reusable)
    converted.applied |= applied
    if not converted.blockers:
        folding.fold(converted.model.graph, converted.constants)
        converted.applied.update([mending.name for mending in mendings if mending.after and mending.after(converted)])
    direct.insert_bodies(converted, draft.bodies)
    folding.share(converted.model.graph, converted.constants)
    return converted


def _converted(frozen: Frozen, opset: int, mendings: Sequence[Mending], reusable: bool) -> Converted:
    job, applied = reuse.Job(frozen, weights.large(frozen), (opset, mendings)), set[str]()
    if reusable and (earlier := reuse.recall(job)):
        return earlier

    def during(graph: Any) -> None:
        applied.update(mending.name for mending in mendings if mending.during and mending.during(graph))

    hooks = [during, direct.unwrap]
    model, fed, blocked = convert(frozen, opset, job.apart, hooks)
    if job.apart and any(blocker["op"] is None for blocker in blocked):  # the rule that raised may want a weight
        reusable, (model, fed, blocked) = False, convert(frozen, opset, set(), hooks)
    values = {name: frozen.constants[own] for name, own in fed.items()}
    converted = Converted(model, attach.detach(model, values), blocked, applied)
    if reusable:
        reuse.remember(job, converted, fed)
    return converted
