"""Choose the weights that stay out of the converter, and do for them the folding that it then cannot."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from xrt.core.tensors import Array, dtype_name, is_float
from xrt.sources.tensorflow.frozen import Frozen, Port, as_function, output_layout, to_array
from xrt.sources.tensorflow.private import op_def
from xrt.workers.stepping import Step, needed_steps

# Below this a matrix costs nothing to carry, and rules that want a constant may be looking at it.
LARGE_BYTES = 4096
# A protobuf cannot reach 2 GiB; the margin is for the graph itself.
EXTERNAL_ABOVE_BYTES = 2**31 - 2**26
# Quantisation becomes ONNX ops of its own, and the others would make the file larger.
_NOT_FOLDED = ("Quant", "Dequantize", "BroadcastTo", "Tile", "TensorList", "Enter", "Switch", "Merge")


def constant_steps(frozen: Frozen, known: set[str]) -> list[Step]:
    """The steps that depend on `known` alone. Their outputs are added to it."""
    found = []
    for step in frozen.steps:
        if not step.inputs or not known.issuperset(step.inputs) or step.bodies or step.after:
            continue
        if not op_def(step.op).is_stateful and not any(word in step.op for word in _NOT_FOLDED):
            known.update(step.outputs)
            found.append(step)
    return found


def large(frozen: Frozen) -> set[str]:
    # tf2onnx's rules for recurrent cells and for quantisation read the weights themselves.
    readers = [step for step in frozen.steps if step.bodies or step.op == "Enter" or "Quant" in step.op]
    operands = [name for step in readers for name in step.inputs]
    behind = needed_steps(constant_steps(frozen, set(frozen.constants)), (), operands) if readers else []
    keep = {*operands, *(name for step in behind for name in step.inputs)}
    return {
        name
        for name, value in frozen.constants.items()
        if value.ndim >= 2 and value.nbytes > LARGE_BYTES and is_float(dtype_name(value)) and name not in keep
    }


def values_of(frozen: Frozen, names: Sequence[str]) -> dict[str, Array]:
    """Those of these tensors that depend on constants alone."""
    steps = constant_steps(frozen, set(frozen.constants))
    types = {
        name: kind[2] for s in steps for name, kind in zip(s.outputs, output_layout(s.op, s.attrs)) if name in names
    }
    found = {name: frozen.constants[name] for name in names if name in frozen.constants}
    if types:
        ports = [Port(name, tf.as_dtype(code).name, None) for name, code in types.items()]
        part = Frozen(steps, frozen.constants, [], ports).pruned()
        part.variables = large(frozen)
        with tf.device("/cpu:0"):
            found.update(zip(types, map(to_array, as_function(part, list(types))())))
    return found


def precomputed(frozen: Frozen) -> Frozen:
    """With what is computed from large weights alone, such as a normalised kernel, made a weight itself."""
    derived, steps = large(frozen), constant_steps(frozen, set(frozen.constants))
    folded: set[str] = set()
    for step in steps:
        if not derived.isdisjoint(step.inputs):
            derived.update(step.outputs)
            folded.update(step.outputs)
    ends = set(frozen.ends)
    rest = [step for step in frozen.steps if folded.isdisjoint(step.outputs) or ends.intersection(step.outputs)]
    read = {name for step in rest for name in step.inputs}
    wanted = [name for name in sorted(folded) if name in read and name not in ends]
    if not wanted:
        return frozen
    return dataclasses.replace(frozen, steps=rest, constants={**frozen.constants, **values_of(frozen, wanted)}).pruned()
