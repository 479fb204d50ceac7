"""Write a mending as ordinary TensorFlow code."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from xrt.core.tensors import Array
from xrt.formats.onnx.export.mending import Draft
from xrt.sources.tensorflow.freeze import Freezer
from xrt.sources.tensorflow.frozen import Port
from xrt.sources.tensorflow.steps import attr_value
from xrt.workers.stepping import Step


@dataclass(frozen=True)
class Site:
    """A step that a mending is looking at."""

    draft: Draft
    step: Step

    def attr(self, name: str) -> Any:
        attr = self.step.attrs[name]
        if attr.HasField("type"):
            return tf.as_dtype(attr.type)
        return attr.s.decode() if attr.HasField("s") else attr_value(attr)

    def shape(self, index: int = 0) -> Any:
        return self.draft.spec(self.step.inputs[index]).shape

    def value(self, index: int) -> Array | None:
        return self.draft.value(self.step.inputs[index])

    def source(self, index: int, *ops: str) -> Site | None:
        """The step that computes this operand, if it has one of these ops."""
        step = self.draft.producer(self.step.inputs[index], *ops)
        return Site(self.draft, step) if step else None


def replacing(
    ops: Sequence[str], write: Callable[..., Any], when: Callable[[Site], bool] = lambda _: True
) -> Callable[[Draft], bool]:
    """A `before` hook that replaces these ops with `write(site, *operands)`."""

    def hook(draft: Draft) -> bool:
        found = [(steps, step) for steps, step in draft.find(*ops) if when(Site(draft, step))]
        parts = {}
        for _, step in found:
            try:
                formula = functools.partial(write, Site(draft, step))
                parts[id(step)] = trace(draft, step, formula, step.inputs, step.outputs)
            except (TypeError, ValueError):  # TensorFlow rejects the formula for this dtype or rank
                logging.getLogger(__name__).warning("%s is left to tf2onnx.", step.name, exc_info=True)
        unranked = any(draft.spec(step.outputs[0]).shape.rank is None for _, step in found)
        substitute([steps for steps, _ in found], parts)
        if unranked:  # the formula may tell what the op did not, and later mendings need it
            draft.forget_shapes()
        return bool(parts)

    return hook


def substitute(lists: Sequence[list[Step]], parts: dict[int, list[Step]]) -> None:
    """In each list, put `parts[id(step)]` in the place of `step`."""
    for steps in {id(steps): steps for steps in lists}.values():
        steps[:] = [new for step in steps for new in parts.get(id(step), [step])]


def trace(
    draft: Draft,
    step: Step,
    function: Callable[..., Any],
    inputs: Sequence[str],
    outputs: Sequence[str],
    new: Mapping[str, Any] = {},
) -> list[Step]:
    """The steps by which `function` computes the leading `outputs` from `inputs`. They are named after `step`.

    `new` has the specs of tensors that are not in the draft yet.
    """
    specs, wanted = ([new.get(name) or draft.spec(name) for name in names] for names in (inputs, outputs))
    with tf.Graph().as_default() as graph:
        operands = [tf.compat.v1.placeholder(spec.dtype, spec.shape) for spec in specs]
        results = [
            result if result.shape.is_subtype_of(spec.shape) else tf.ensure_shape(result, spec.shape)
            for result, spec in zip(tf.nest.flatten(function(*operands)), wanted)
        ]
    ports = [Port.of(f"in{index}", spec) for index, spec in enumerate(specs)]
    ends = [(Port.of(f"out{index}", result), result.name) for index, result in enumerate(results)]
    bound = {operand.name: port.name for operand, port in zip(operands, ports)}
    part = Freezer(graph.as_graph_def()).freeze(bound, ports, ends, whole=False)
    outer = dict(zip(bound.values(), inputs)) | {port.name: name for (port, _), name in zip(ends, outputs)}
    # One step may be mended twice, as its result keeps its name.
    prefix = step.name
    while draft.claim(prefix):
        prefix += "_"

    def rename(names: Sequence[str]) -> list[str]:
        return [outer.get(name, f"{prefix}/{name}") for name in names]

    for inner in part.steps:
        # The result keeps the source's node name, by which a reader finds it in the ONNX file.
        inner.name = step.name if results[0].name in inner.outputs else f"{prefix}/{inner.name}"
        inner.inputs, inner.outputs, inner.after = rename(inner.inputs), rename(inner.outputs), list(step.after)
    draft.frozen.constants.update(zip(rename(list(part.constants)), part.constants.values()))
    return part.steps


def size(tensor: Any, axis: int) -> Any:
    """A number where the size is static, so that what depends on it is folded."""
    known = tensor.shape[axis] if tensor.shape.rank is not None else None
    return tf.shape(tensor)[axis] if known is None else known


def is_negative(x: Any) -> Any:
    """The sign bit, which -0.0 has too."""
    return (x < 0) | (1 / x < 0)
