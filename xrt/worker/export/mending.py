"""What a mending is, and the tool for writing one as ordinary TensorFlow code."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import onnx
import tensorflow as tf

from xrt.tensors import Array
from xrt.worker.stepping import Step
from xrt.worker.tf.freeze import freeze_function
from xrt.worker.tf.frozen import Frozen, Port, walk


@dataclass(frozen=True)
class Mending:
    """Edits the frozen graph `before` conversion, or the ONNX model and its constants `after`. Each says if it did."""

    name: str
    reason: str
    before: Callable[[Frozen], bool] | None = None
    after: Callable[[onnx.ModelProto, dict[str, Array]], bool] | None = None


def find(frozen: Frozen, *ops: str) -> Iterator[tuple[list[Step], Step]]:
    """Each step with one of these ops, in function bodies too, with the list that holds it."""
    for steps in [frozen.steps, *(body.steps for step in walk(frozen.steps) for body in step.bodies.values())]:
        yield from [(steps, step) for step in steps if step.op in ops]


def splice(frozen: Frozen, steps: list[Step], step: Step, function: Callable[..., Any], specs: list[Any]) -> None:
    """Replace `step` with `function`, traced on `specs`, which stand for the step's leading inputs."""
    traced = tf.function(function, autograph=False).get_concrete_function(*specs)
    inputs = [Port.of(f"in{index}", spec) for index, spec in enumerate(specs)]
    outputs = [Port.of(f"out{index}", tensor) for index, tensor in enumerate(traced.outputs)]
    part = freeze_function(traced, inputs, outputs)
    outer = {port.name: name for port, name in zip(inputs + outputs, step.inputs[: len(inputs)] + step.outputs)}

    def rename(names: list[str]) -> list[str]:
        return [outer.get(name, f"{step.name}/{name}") for name in names]

    for inner in walk(part.steps):
        inner.name, inner.inputs, inner.outputs = (
            f"{step.name}/{inner.name}",
            rename(inner.inputs),
            rename(inner.outputs),
        )
        for body in inner.bodies.values():
            body.inputs, body.outputs = rename(body.inputs), rename(body.outputs)
    frozen.constants.update(zip(rename(list(part.constants)), part.constants.values()))
    position = next(index for index, other in enumerate(steps) if other is step)
    steps[position : position + 1] = part.steps
