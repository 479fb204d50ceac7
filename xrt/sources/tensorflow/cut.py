"""Cut a frozen graph at the tensors that `--from` and `--to` name."""

from __future__ import annotations

import dataclasses
import difflib
import re
from collections.abc import Sequence
from typing import Any

from xrt.core.errors import UsageError
from xrt.sources.tensorflow.frozen import Frozen, Port, static_specs, tensors_read
from xrt.workers.stepping import needed_steps


def _find(frozen: Frozen, option: str, text: str) -> str:
    """The tensor that `text` names: itself, a node's first output, or the last tensor of a layer."""
    tensors = [port.name for port in frozen.inputs] + [name for step in frozen.steps for name in step.outputs]
    bare = re.sub(r"(Stateful)?PartitionedCall(_\d+)?/", "", text)
    for candidate in (text, bare, f"{bare}:0"):
        if candidate in tensors:
            return candidate
    # Keras 3 adds a number to each layer's scope.
    for pattern in (rf"(.*/)?{re.escape(bare)}_\d+/", rf"(.*/)?{re.escape(bare)}/"):
        inside = [step for step in frozen.steps if re.match(pattern, step.name) and step.outputs]
        numbered = all(re.search(r"_\d+$", step.name.split("/")[0]) for step in inside)
        if inside and (numbered or r"_\d+" not in pattern):
            return inside[-1].outputs[0]
    near = difflib.get_close_matches(bare, tensors, 3, 0.4) or tensors[-3:]
    raise UsageError(f"{option} {text} names no tensor or layer of the model.", f"Near names: {', '.join(near)}.")


def cut(frozen: Frozen, starts: Sequence[str], ends: Sequence[str], shapes: dict[str, Any]) -> Frozen:
    specs = static_specs(frozen)
    fed = list(dict.fromkeys(_find(frozen, "--from", text) for text in starts))
    wanted = list(dict.fromkeys(_find(frozen, "--to", text) for text in ends)) or [p.name for p in frozen.outputs]
    read = set(tensors_read(needed_steps(frozen.steps, fed, wanted)))
    if unused := [name for name in fed if name not in read]:
        raise UsageError(f"--from {unused[0]} does not lead to {', '.join(wanted)}.", "Name an earlier tensor.")
    kept = [port for port in frozen.inputs if port.name in read and port.name not in fed]
    inputs = [Port.of(name, specs[name]) for name in fed]
    for port, text in zip(inputs, starts):
        port.aliases = [text]
        port.shape = shapes.get(text, port.shape) if port.shape is None else port.shape
    outputs = [Port.of(name, specs[name]) for name in wanted]
    return dataclasses.replace(frozen, inputs=kept + inputs, outputs=outputs).pruned()
