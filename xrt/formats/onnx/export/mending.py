"""What a mending is, and the draft of an export that it edits."""

from __future__ import annotations

import dataclasses
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import tensorflow as tf

from xrt.core.tensors import Array
from xrt.sources.tensorflow.frozen import Body, Frozen, Port, static_tensors, walk
from xrt.workers.stepping import Step

# What stands between a static size and its use, where TensorFlow's own inference gives up.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Cast": np.asarray,
    "RealDiv": np.divide,
    "Max": lambda x, axes: np.max(x, tuple(np.ravel(axes))),
}


@dataclass(frozen=True)
class Mending:
    """Each hook says whether it changed anything.

    `before` edits the frozen TensorFlow graph. `during` edits tf2onnx's graph, once constants are folded and before
    its rules run. `after` edits the ONNX model. `since` is the first opset that can express the result.
    """

    name: str
    reason: str
    before: Callable[[Draft], bool] | None = None
    during: Callable[[Any], bool] | None = None
    after: Callable[[Converted], bool] | None = None
    since: int = 9


@dataclass
class Converted:
    """An ONNX model whose top-level constants are held apart, as arrays."""

    model: onnx.ModelProto
    constants: dict[str, Array]
    blockers: list[dict[str, Any]]
    applied: set[str]
    # The same for the same conversion, whichever weights it has been given since.
    token: str = field(default_factory=lambda: uuid.uuid4().hex)


@dataclass
class Draft:
    """A private copy of the source. `build` converts a part of it, such as a loop's body, with every mending."""

    frozen: Frozen
    opset: int
    build: Callable[[Frozen], Converted]
    # Converted bodies, by the name of the Scan that will hold them.
    bodies: dict[str, Converted] = field(default_factory=dict)
    _tensors: dict[str, Any] = field(default_factory=dict)
    _scopes: set[str] = field(default_factory=set)
    _producers: dict[str, Step] = field(default_factory=dict)

    def claim(self, scope: str) -> bool:
        """Reserve a name scope for new steps, and say whether it was taken already."""
        if not self._scopes:
            names = [*self.frozen.constants, *(step.name for step in walk(self.frozen.steps))]
            self._scopes = {name.rpartition("/")[0] for name in names}
        taken = scope in self._scopes
        self._scopes.add(scope)
        return taken

    def find(self, *ops: str) -> Iterator[tuple[list[Step], Step]]:
        """Each step with one of these ops, in function bodies too, with the list that holds it."""
        self._producers = {}
        for steps in [self.frozen.steps, *(body.steps for body in self._bodies())]:
            yield from [(steps, step) for step in steps if step.op in ops]

    def producer(self, tensor: str, *ops: str) -> Step | None:
        """The step that computes `tensor`, looking through identities, if it has one of these ops."""
        if not self._producers:
            self._producers = {name: step for step in walk(self.frozen.steps) for name in step.outputs}
        step = self._producers.get(tensor)
        while step and step.op == "Identity":
            step = self._producers.get(step.inputs[0])
        return step if step and step.op in ops else None

    def spec(self, tensor: str) -> Any:
        """Shapes are inferred on first use, so a mending whose op is absent costs nothing."""
        if tensor in self.frozen.constants:
            value = self.frozen.constants[tensor]
            return tf.TensorSpec(value.shape, tf.string if value.dtype == object else value.dtype)
        found = self._tensor(tensor)
        return tf.TensorSpec(found.shape, found.dtype)

    def forget_shapes(self) -> None:
        self._tensors = {}

    def value(self, tensor: str) -> Array | None:
        """The tensor's value, if it is the same for every input."""
        if tensor in self.frozen.constants:
            return self.frozen.constants[tensor]
        step = self.producer(tensor, "StridedSlice", *_ARITHMETIC)
        if step and step.op == "StridedSlice" and (whole := self.producer(step.inputs[0], "Shape")):
            return self._sizes(step, self.spec(whole.inputs[0]).shape)
        if step and step.op == "StridedSlice" and _is_shape(sizes := self.frozen.constants.get(step.inputs[0])):
            return self._sizes(step, tf.TensorShape(sizes))  # TensorFlow has folded the Shape itself
        if step and step.op != "StridedSlice":
            operands = [value for value in map(self.value, step.inputs) if value is not None]
            if len(operands) < len(step.inputs):
                return None
            result = _ARITHMETIC[step.op](*operands)
            return np.asarray(result).astype(self.spec(tensor).dtype.as_numpy_dtype)
        return tf.get_static_value(self._tensor(tensor))

    def _sizes(self, step: Step, shape: Any) -> Array | None:
        """A slice of a partly known shape, if that part is known."""
        bounds: list[Any] = list(map(self.value, step.inputs[1:]))
        masks = {name: attr.i for name, attr in step.attrs.items()}
        if shape.rank is None or any(bound is None or len(bound) != 1 for bound in bounds):
            return None
        if masks["ellipsis_mask"] or masks["new_axis_mask"]:
            return None
        begin, end, stride = np.ravel(bounds).tolist()
        part = slice(None if masks["begin_mask"] else begin, None if masks["end_mask"] else end, stride)
        whole = np.array([-1 if size is None else size for size in shape], self.spec(step.outputs[0]).dtype.name)
        sizes = np.asarray(whole[begin] if masks["shrink_axis_mask"] else whole[part])
        return sizes if (sizes >= 0).all() else None

    def _bodies(self) -> list[Body]:
        return [body for step in walk(self.frozen.steps) for body in step.bodies.values()]

    def _tensor(self, name: str) -> Any:
        if name not in self._tensors:
            self._tensors.update(static_tensors(self.frozen))
        for body in self._bodies() if name not in self._tensors else ():
            ports = [
                Port.of(tensor, tf.TensorSpec(tf.TensorShape(shape), code))
                for tensor, code, shape in zip(body.inputs, body.input_types, body.input_shapes)
            ]
            part = dataclasses.replace(self.frozen, steps=body.steps, inputs=ports, outputs=[], states=[])
            self._tensors.update(static_tensors(part))
        return self._tensors[name]


def _is_shape(value: Array | None) -> bool:
    return value is not None and value.ndim == 1 and value.dtype.kind == "i" and bool((value >= 0).all())
