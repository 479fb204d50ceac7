"""Step through a frozen graph with TensorFlow's eager kernels."""

from __future__ import annotations

import dataclasses
from collections import ChainMap, Counter
from collections.abc import Sequence
from typing import Any, Callable

import numpy as np
import tensorflow as tf

from xrt.core.errors import Stopped
from xrt.core.tensors import ALIGNMENT, Array, Tensors
from xrt.sources.tensorflow.freeze import BRANCHES, LOOPS
from xrt.sources.tensorflow.frozen import Body, Frozen, Port, as_function, to_array, to_tensor
from xrt.sources.tensorflow.private import execute_op
from xrt.workers.stepping import Step, StepOptions, Stepper

# The value of every tensor in the branch that a TensorFlow 1 `Switch` did not take.
DEAD = object()
_NARROW = (tf.float32.as_datatype_enum, tf.float16.as_datatype_enum, tf.bfloat16.as_datatype_enum)
# From this size, copying an array costs more than handing its memory over.
_SHARED_BYTES = 2**17
_OPAQUE = (tf.variant, tf.resource)
# These keep their state in the running graph, so they cannot run one at a time.
_GRAPH_ONLY = ("Enter", "TensorArrayV3", "StackV2")
# Compiling is slow, and each probe has a stepper of its own.
_by_xla: dict[str, Callable[..., list[Any]]] = {}


def attr_value(attr: Any, widen: bool = False) -> Any:
    """An AttrValue as the Python value that eager execution takes."""
    kind = attr.WhichOneof("value")
    if kind == "list":
        for field in ("i", "f", "b", "s", "type", "shape"):
            if items := getattr(attr.list, field):
                return [_scalar(field, item, widen) for item in items]
        return []
    return _scalar(kind, getattr(attr, kind), widen)


def _scalar(kind: str, value: Any, widen: bool) -> Any:
    if kind == "shape":
        return None if value.unknown_rank else [dim.size for dim in value.dim]
    return tf.float64.as_datatype_enum if kind == "type" and widen and value in _NARROW else value


def _batch_norm(operands: Sequence[Any], attrs: dict[str, Any]) -> list[Any]:
    """FusedBatchNorm has no float64 kernel, and Keras 2 builds both batch and layer norm on it."""
    x, scale, offset, mean, variance = operands
    channel = 1 if attrs["data_format"].s.startswith(b"NC") else x.shape.rank - 1
    if attrs["is_training"].b:
        mean, variance = tf.nn.moments(x, [axis for axis in range(x.shape.rank) if axis != channel])
    shape = [-1 if axis == channel else 1 for axis in range(x.shape.rank)]
    scale, offset, centre, spread = (tf.reshape(t, shape) for t in (scale, offset, mean, variance))
    return [(x - centre) / tf.sqrt(spread + attrs["epsilon"].f) * scale + offset, mean, variance, mean, variance, mean]


def _can_share(array: Array) -> bool:
    plain = array.dtype == np.float32 and array.flags.carray and hasattr(array, "__dlpack__")
    return plain and array.nbytes > _SHARED_BYTES and not array.ctypes.data % ALIGNMENT


def _lacks_kernel(step: Step, error: Exception) -> bool:
    """TensorFlow's plain CPU kernels refuse some layouts, groups and dilations, often as invalid arguments."""
    return isinstance(error, tf.errors.UnimplementedError) or "data_format" in step.attrs


def _compiled(step: Step, operands: Sequence[Any]) -> Callable[..., list[Any]]:
    """One op under XLA, which is how Keras runs a layer that has no plain kernel."""
    ports = [Port(f"in{index}", operand.dtype.name, None) for index, operand in enumerate(operands)]
    attrs = {name: attr for name, attr in step.attrs.items() if not name.startswith("$")}
    alone = Step("op", step.op, [port.name for port in ports], step.outputs, attrs)
    return as_function(Frozen([alone], inputs=ports), step.outputs, jit=True)


class TfSteps(Stepper):
    refusals = (tf.errors.OpError,)

    def __init__(self, frozen: Frozen, options: StepOptions) -> None:
        self._frozen = frozen
        tables = {name: frozen.table_handle(name) for name in frozen.tables}
        steps = frozen.steps
        if any(step.op in _GRAPH_ONLY for step in steps):
            steps = [self._whole_graph(frozen)]
        super().__init__(steps, ChainMap(frozen.constants, frozen.handles, tables), options)
        self._attrs: dict[str, tuple[Any, ...]] = {}
        self._state: dict[str, Array] = {}
        # How many ops ran on each device, and which had no float64 kernel.
        self.devices: Counter[tuple[str, str]] = Counter()
        self.count_devices = False
        self._narrow: set[str] = set()
        self.reset()

    @staticmethod
    def _whole_graph(frozen: Frozen) -> Step:
        # A constant that is made inside a loop cannot be fed from outside it.
        inside = {step.inputs[0] for step in frozen.steps if step.op == "Identity" and step.after}
        weights = sorted(
            {n for n, value in frozen.constants.items() if value.dtype.kind == "f" and value.ndim} - inside
        )
        ports = [Port(name, frozen.constants[name].dtype.name, list(frozen.constants[name].shape)) for name in weights]
        opened = dataclasses.replace(frozen, inputs=frozen.inputs + ports).pruned()
        return Step("graph", "Graph", opened.starts, frozen.ends, {"function": as_function(opened, frozen.ends)})

    def reset(self) -> None:
        super().reset()
        self._state = {state.input: state.initial for state in self._frozen.states}

    def narrow_ops(self) -> list[str]:
        return sorted(self._narrow)

    def run(self, feeds: Tensors, fetches: list[str]) -> dict[str, Array | None]:
        states = self._frozen.states if not self.replay else []
        if self.watcher:
            self.reset()
        results = super().run({**self._state, **feeds}, list(dict.fromkeys(fetches + [s.output for s in states])))
        self._state.update({state.input: np.asarray(results[state.output]) for state in states})
        return {name: results.get(name) for name in fetches}

    def native(self, array: Any) -> Any:
        if not isinstance(array, np.ndarray):
            return array
        # A weight is a read-only view of an array over TensorFlow's own buffer, and DLPack takes nothing read-only.
        own = array if self.jitter else array.base.obj if isinstance(array.base, memoryview) else None
        if isinstance(own, np.ndarray) and own.shape == array.shape and _can_share(own) and not self.count_devices:
            return tf.experimental.dlpack.from_dlpack(own.__dlpack__())
        return to_tensor(array)

    def array(self, value: Any) -> Array | None:
        return None if value is DEAD or value is None or value.dtype in _OPAQUE else to_array(value)

    def is_unordered(self, step: Step) -> bool:
        return "sorted" in step.attrs and not step.attrs["sorted"].b

    def execute(self, step: Step, operands: list[Any]) -> list[Any]:
        if step.op == "Merge":
            alive = [(value, tf.constant(i)) for i, value in enumerate(operands) if value is not DEAD]
            return list(alive[0]) if alive else [DEAD, DEAD]
        if any(value is DEAD for value in operands):
            return [DEAD] * len(step.outputs)
        return self._alive(step, operands[: len(step.inputs)])

    def _alive(self, step: Step, operands: list[Any]) -> list[Any]:
        if step.op == "Identity":
            return operands
        if step.op == "Switch":
            return [DEAD, operands[0]] if operands[1] else [operands[0], DEAD]
        if step.op == "Graph":
            if self.float64:
                raise Stopped("cannot-run", "TensorFlow 1 loops cannot be run in float64")
            return list(step.attrs["function"](*operands))
        if step.op in LOOPS:
            return self._loop(step, operands)
        if step.op in BRANCHES:
            return self._branch(step, operands)
        results = self._widened(step, operands) if self.float64 else self._kernel(step, operands, widen=False)
        if self.count_devices and results:
            self.devices[results[0].device.rpartition("device:")[2], step.op] += 1
        return results

    def _kernel(self, step: Step, operands: list[Any], widen: bool) -> list[Any]:
        key = f"{widen}{step.attrs.get('$origin', step.name)}"
        if key not in self._attrs:
            attrs = {name: attr for name, attr in step.attrs.items() if not name.startswith("$")}
            self._attrs[key] = tuple(x for name, attr in attrs.items() for x in (name, attr_value(attr, widen)))
        try:
            return execute_op(step.op, len(step.outputs), operands, self._attrs[key])
        except (tf.errors.UnimplementedError, tf.errors.InvalidArgumentError) as error:
            if widen or self.count_devices or not _lacks_kernel(step, error):
                raise
        signature = repr((step.op, self._attrs[key], [operand.dtype for operand in operands]))
        if signature not in _by_xla:
            _by_xla[signature] = _compiled(step, operands)
        try:
            return _by_xla[signature](*operands)
        except ValueError as error:  # the operands were at fault after all, as when a window is larger than its image
            raise Stopped("cannot-run", str(error)) from error

    def _widened(self, step: Step, operands: list[Any]) -> list[Any]:
        if step.op.startswith("FusedBatchNorm"):
            return _batch_norm(operands, step.attrs)[: len(step.outputs)]
        if step.op != "Bitcast":
            try:
                results = self._kernel(step, operands, widen=True)
                if all(value.dtype != tf.float32 for value in results):
                    return results
            except (tf.errors.OpError, TypeError):
                pass
        self._narrow.add(step.op)
        narrowed = [tf.cast(value, tf.float32) if value.dtype == tf.float64 else value for value in operands]
        results = self._kernel(step, narrowed, widen=False)
        return [tf.cast(value, tf.float64) if value.dtype == tf.float32 else value for value in results]

    def _loop(self, step: Step, operands: list[Any]) -> list[Any]:
        condition, body = step.bodies["cond"], step.bodies["body"]
        names, count = step.inputs, 0
        while self._quietly(condition, operands)[0]:
            operands, names = self._enter(body, operands, names, f"{step.name}#{count}/")
            count += 1
        return self._leave(step, operands, names)

    def _branch(self, step: Step, operands: list[Any]) -> list[Any]:
        if "then_branch" in step.bodies:
            body = step.bodies["then_branch" if operands[0] else "else_branch"]
        else:
            body = step.bodies.get(f"branches{int(operands[0])}") or list(step.bodies.values())[-1]
        return self._leave(step, *self._enter(body, operands[1:], step.inputs[1:], f"{step.name}#0/"))

    def _quietly(self, body: Body, operands: list[Any]) -> list[Any]:
        watcher, self.watcher = self.watcher, None
        try:
            return self.evaluate(body.steps, dict(zip(body.inputs, operands)), body.outputs)
        finally:
            self.watcher = watcher

    def _enter(self, body: Body, operands: list[Any], names: list[str], prefix: str) -> tuple[list[Any], list[str]]:
        """One pass through a body. For a watcher, its steps are renamed so that all passes form one flat graph."""
        if not self.watcher:
            return self._quietly(body, operands), names
        rename = dict(zip(body.inputs, names))
        rename.update({name: prefix + name for step in body.steps for name in step.outputs})
        steps = [
            dataclasses.replace(
                step,
                name=prefix + step.name,
                inputs=[rename.get(name, name) for name in step.inputs],
                outputs=[rename[name] for name in step.outputs],
                attrs={**step.attrs, "$origin": step.name},
            )
            for step in body.steps
        ]
        outputs = [rename.get(name, name) for name in body.outputs]
        return self.evaluate(steps, dict(zip(names, operands)), outputs), outputs

    def _leave(self, step: Step, results: list[Any], names: list[str]) -> list[Any]:
        if self.watcher:
            for source, name, value in zip(names, step.outputs, results):
                self.watcher(Step(name, "Identity", [source], [name], {"$origin": step.name}), [value], [value])
        return results
