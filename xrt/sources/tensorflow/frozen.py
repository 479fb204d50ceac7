"""A TensorFlow graph with its calls inlined and its weights held apart, and its way back to a GraphDef."""

from __future__ import annotations

import dataclasses
import re
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from xrt.core.tensors import STRING, Array, dtype_name
from xrt.sources.tensorflow.private import op_def
from xrt.workers.stepping import Step, needed_steps

AttrValue = tf.compat.v1.AttrValue


@dataclass
class Port:
    """An input or output. Its name is also its tensor's name in the frozen graph."""

    name: str
    dtype: str
    shape: list[int | None] | None
    aliases: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, name: str, spec: Any, aliases: Sequence[str] = ()) -> Port:
        shape = None if spec.shape.rank is None else spec.shape.as_list()
        return cls(name, spec.dtype.base_dtype.name, shape, list(aliases))


@dataclass
class Body:
    """The function of a `While`, `If` or `Case`. Its constants are in the outer graph's table."""

    inputs: list[str]
    outputs: list[str]
    steps: list[Step]
    input_types: list[int]
    output_types: list[int]
    input_shapes: list[Any]


@dataclass
class State:
    """A variable that the model writes: `input` is its value before a call, and `output` after."""

    input: str
    output: str
    initial: Array
    writer: str


@dataclass
class Frozen:
    steps: list[Step] = field(default_factory=list)
    constants: dict[str, Array] = field(default_factory=dict)
    inputs: list[Port] = field(default_factory=list)
    outputs: list[Port] = field(default_factory=list)
    states: list[State] = field(default_factory=list)
    # Constants that were variables in the source.
    variables: set[str] = field(default_factory=set)
    # Lookup tables by tensor name, as (keys, values), and other resources as live handles.
    tables: dict[str, tuple[Array, Array]] = field(default_factory=dict)
    handles: dict[str, Any] = field(default_factory=dict)
    # Whether the source pinned any op to a device. The frozen graph does not.
    placed: bool = False
    # Whether an inlined call was marked for XLA. TensorFlow's own inliner leaves those alone.
    compiled_calls: bool = False
    token: str = field(default_factory=lambda: uuid.uuid4().hex[:8])

    @property
    def starts(self) -> list[str]:
        return [port.name for port in self.inputs] + [state.input for state in self.states]

    @property
    def ends(self) -> list[str]:
        return [port.name for port in self.outputs] + [state.output for state in self.states]

    def pruned(self) -> Frozen:
        """Without what no output needs, such as a counter that is written but never read."""
        inputs, kept = [port.name for port in self.inputs], dataclasses.replace(self, states=[])
        while True:
            kept.steps = needed_steps(self.steps, inputs, kept.ends)
            read = {*tensors_read(kept.steps), *kept.ends}
            live = [state for state in self.states if state.input in read]
            if len(live) == len(kept.states):
                break
            kept.states = live
        read -= set(inputs)
        kept.constants = {name: value for name, value in self.constants.items() if name in read}
        kept.tables = {name: value for name, value in self.tables.items() if name in read}
        kept.handles = {name: value for name, value in self.handles.items() if name in read}
        return kept

    def table_name(self, tensor: str) -> str:
        return f"{self.token}_{_legal(tensor)}"

    def table_handle(self, tensor: str) -> Any:
        """The table in this process, filled on first use. Emitted graphs find it by its shared name."""
        keys, values = map(to_tensor, self.tables[tensor])
        name = self.table_name(tensor)
        handle = tf.raw_ops.HashTableV2(key_dtype=keys.dtype, value_dtype=values.dtype, shared_name=name)
        if not tf.raw_ops.LookupTableSizeV2(table_handle=handle):
            tf.raw_ops.LookupTableImportV2(table_handle=handle, keys=keys, values=values)
        return handle


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for body in step.bodies.values():
            yield from walk(body.steps)


def tensors_read(steps: Sequence[Step]) -> Iterator[str]:
    """Each use of a tensor, in function bodies too."""
    for step in walk(steps):
        yield from (*step.inputs, *step.after, *(name for body in step.bodies.values() for name in body.outputs))


def tf_dtype(array: Array) -> Any:
    return tf.string if dtype_name(array) == STRING else tf.as_dtype(array.dtype)


def to_tensor(array: Array) -> Any:
    return tf.constant(array, tf_dtype(array))


def to_array(tensor: Any) -> Array:
    if tensor.dtype == tf.string:
        return np.array(tensor.numpy(), dtype=object).reshape(tensor.shape)
    try:
        return np.asarray(memoryview(tensor))  # shares the buffer, where `numpy()` would copy every weight
    except (BufferError, NotImplementedError, TypeError, ValueError):
        return np.asarray(tensor.numpy())


def output_layout(op: str, attrs: Any) -> list[tuple[str, int, int]]:
    """Each output of an op: its argument's name, its index in that argument, and its dtype."""
    definition = op_def(op)
    defaults = {attr.name: attr.default_value for attr in definition.attr}
    layout = []
    for arg in definition.output_arg:
        if arg.type_list_attr:
            types = list(attrs[arg.type_list_attr].list.type)
        else:
            code = arg.type or (attrs if arg.type_attr in attrs else defaults)[arg.type_attr].type
            types = [code] * (attrs[arg.number_attr].i if arg.number_attr else 1)
        layout += [(arg.name, index, code) for index, code in enumerate(types)]
    return layout


def _legal(name: str) -> str:
    return re.sub(r"^[^A-Za-z0-9.]", "x", re.sub(r"[^A-Za-z0-9_./-]", "_", re.sub(r":0$", "", name)))


class Emitted:
    """`frozen` as a GraphDef. Constants for which `apart` is true become placeholders, listed in `fed`."""

    def __init__(self, frozen: Frozen, apart: Callable[[str], bool] = lambda _: False) -> None:
        self.frozen = frozen
        self.graph_def = tf.compat.v1.GraphDef()
        self.graph_def.versions.producer = tf.version.GRAPH_DEF_VERSION
        self.tensor: dict[str, str] = {}
        self.fed: list[str] = []
        self._taken = {step.name for step in frozen.steps}
        for port in frozen.inputs:
            self._placeholder(port.name, tf.as_dtype(port.dtype), port.shape)
        for state in frozen.states:
            self._placeholder(state.input, tf_dtype(state.initial), state.initial.shape)
        for name in frozen.handles:
            self._placeholder(name, tf.resource, ())
        for name, (keys, values) in frozen.tables.items():
            node = self._leaf(name, "HashTableV2")
            node.attr["shared_name"].s = frozen.table_name(name).encode()
            node.attr["key_dtype"].type = tf_dtype(keys).as_datatype_enum
            node.attr["value_dtype"].type = tf_dtype(values).as_datatype_enum
        for name in _constants_read(frozen, frozen.steps, [port.name for port in frozen.outputs]):
            value = frozen.constants[name]
            if apart(name):
                self._placeholder(name, tf_dtype(value), value.shape)
                self.fed.append(name)
            else:
                _fill_constant(self._leaf(name, "Const"), value)
        for step in frozen.steps:
            for index, name in enumerate(step.outputs):
                self.tensor.setdefault(name, f"{step.name}:{index}")
        for step in frozen.steps:
            self._emit(self.graph_def.node.add(), step, self.tensor)

    def drop_placeholders(self) -> None:
        """For a graph whose inputs will all be mapped on import. Older XLA refuses even an unused placeholder."""
        for node in self.graph_def.node:
            if node.op == "Placeholder" and node.attr["dtype"].type != tf.resource.as_datatype_enum:
                node.op = "Const"
                node.attr["value"].tensor.dtype = node.attr["dtype"].type
                del node.attr["shape"]

    def _leaf(self, tensor: str, op: str) -> Any:
        name = _legal(tensor)
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        self.tensor[tensor] = f"{name}:0"
        return self.graph_def.node.add(name=name, op=op)

    def _placeholder(self, tensor: str, dtype: Any, shape: Any) -> None:
        node = self._leaf(tensor, "Placeholder")
        node.attr["dtype"].type = dtype.as_datatype_enum
        node.attr["shape"].shape.CopyFrom(tf.TensorShape(shape).as_proto())

    def _emit(self, node: Any, step: Step, tensor: dict[str, str]) -> None:
        node.name, node.op = step.name, step.op
        # Grappler turns an operand into a control edge by prefixing it, and then trips over an explicit ":0".
        node.input.extend(re.sub(r"^([^:]*):0$", r"\1", tensor[name]) for name in step.inputs)
        node.input.extend("^" + tensor[name].split(":")[0] for name in step.after)
        if step.op == "Identity" and step.after and step.inputs[0] in self.frozen.constants:
            # A constant inside a TensorFlow 1 loop belongs to the loop's frame, and may have no operand outside it.
            node.op = "Const"
            del node.input[0]
            _fill_constant(node, self.frozen.constants[step.inputs[0]])
            return
        for key, value in step.attrs.items():
            node.attr[key].CopyFrom(value)
        for key, body in step.bodies.items():
            if key.startswith("branches"):
                node.attr["branches"].list.func.add(name=self._function(body))
            else:
                node.attr[key].func.name = self._function(body)

    def _function(self, body: Body) -> str:
        function = self.graph_def.library.function.add()
        # TensorFlow refuses two different functions of one name in a process.
        function.signature.name = f"body_{uuid.uuid4().hex[:12]}"
        tensor = {}
        for index, (name, code, shape) in enumerate(zip(body.inputs, body.input_types, body.input_shapes)):
            tensor[name] = f"arg_{index}_" + re.sub(r"[^a-z0-9]", "_", name.rpartition("/")[2].lower())
            function.signature.input_arg.add(name=tensor[name], type=code)
            if shape is not None:
                function.arg_attr[index].attr["_output_shapes"].list.shape.append(shape)
        for name in _constants_read(self.frozen, body.steps, body.outputs):
            node = function.node_def.add(name=_legal(name), op="Const")
            _fill_constant(node, self.frozen.constants[name])
            tensor[name] = f"{node.name}:output:0"
        for step in body.steps:
            for name, (arg, index, _) in zip(step.outputs, output_layout(step.op, step.attrs)):
                tensor[name] = f"{step.name}:{arg}:{index}"
            self._emit(function.node_def.add(), step, tensor)
            function.signature.is_stateful |= op_def(step.op).is_stateful
        for index, (name, code) in enumerate(zip(body.outputs, body.output_types)):
            function.signature.output_arg.add(name=f"result_{index}", type=code)
            function.ret[f"result_{index}"] = tensor[name]
        return str(function.signature.name)


def _constants_read(frozen: Frozen, steps: Sequence[Step], outputs: Collection[str]) -> list[str]:
    read = [name for step in steps for name in step.inputs + step.after] + list(outputs)
    return [name for name in dict.fromkeys(read) if name in frozen.constants]


def _fill_constant(node: Any, value: Array) -> None:
    node.attr["dtype"].type = tf_dtype(value).as_datatype_enum
    node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value, tf_dtype(value), value.shape))


def static_tensors(frozen: Frozen) -> dict[str, Any]:
    """Each tensor outside function bodies, in a graph that is built only to infer shapes and values."""
    emitted = Emitted(frozen, lambda name: frozen.constants[name].size > 1024)
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(emitted.graph_def, name="")
    return {name: graph.get_tensor_by_name(tensor) for name, tensor in emitted.tensor.items()}


def static_specs(frozen: Frozen) -> dict[str, Any]:
    """The dtype and inferred shape of each tensor outside function bodies."""
    return {name: tf.TensorSpec(tensor.shape, tensor.dtype) for name, tensor in static_tensors(frozen).items()}


def as_function(frozen: Frozen, fetches: Sequence[str], jit: bool = False) -> Callable[..., list[Any]]:
    """A traced function from `frozen`'s inputs and states, in order, to `fetches`.

    What were variables are captured rather than embedded, so the optimisers see them as they do in the source.
    """
    emitted = Emitted(frozen, lambda name: name in frozen.variables)
    specs = [tf.TensorSpec(port.shape, port.dtype) for port in frozen.inputs]
    specs += [tf.TensorSpec(state.initial.shape, tf_dtype(state.initial)) for state in frozen.states]
    bound = {**frozen.handles, **{name: to_tensor(frozen.constants[name]) for name in emitted.fed}}
    specs += [tf.TensorSpec(value.shape, value.dtype) for value in bound.values()]
    for name in frozen.tables:
        frozen.table_handle(name)

    def imported(*values: Any) -> list[Any]:
        return list(
            tf.import_graph_def(
                emitted.graph_def,
                input_map={emitted.tensor[name]: value for name, value in zip([*frozen.starts, *bound], values)},
                return_elements=[emitted.tensor[name] for name in fetches],
                name="",
            )
        )

    if jit:
        emitted.drop_placeholders()
        function = tf.function(imported, jit_compile=True, autograph=False).get_concrete_function(*specs)
        return lambda *values: function(*values, *bound.values())
    # `wrap_function` adds no control edges of its own, which TensorFlow 1's loops and branches would not survive.
    wrapped = tf.compat.v1.wrap_function(imported, specs)
    return lambda *values: wrapped(*values, *bound.values())
