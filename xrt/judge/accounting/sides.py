"""One side of the comparison, without what cannot matter: names, order, Identity, defaults, constant arithmetic."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import numpy_helper

from xrt.core.cases import Port
from xrt.core.tensors import Array, Tensors
from xrt.formats.onnx.cut import cut
from xrt.formats.onnx.model import OnnxModel, attribute_value
from xrt.formats.onnx.walk import all_nodes, reads
from xrt.graphs.graph import SHAPE_READERS, Graph, Node, names
from xrt.judge.accounting.engine import Engine, Run

_COMMUTATIVE = names("Add Mul And Or Xor Equal")
_RANDOM = names("RandomNormal RandomUniform RandomNormalLike RandomUniformLike Multinomial Bernoulli Dropout")
# The opset from which each of these means something else with the same attributes.
REDEFINED = {"Softmax": 13, "LogSoftmax": 13, "Hardmax": 13, "GroupNormalization": 21}


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _array_key(array: Array) -> str:
    if array.dtype == object:
        return digest(array.shape, array.tolist())
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return digest(array.dtype.name, array.shape, hashlib.sha256(data.data).digest())


def value_key(value: Any) -> str:
    return _array_key(value) if isinstance(value, np.ndarray) else repr(value)


@functools.cache
def _schema(op: str, domain: str, version: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op, version, domain)
    except onnx.defs.SchemaError:
        return None


def _name_after_calls(inlined: onnx.GraphProto, original: onnx.GraphProto) -> None:
    """The file has no inlined nodes, so each is named after the call whose outputs it leads to."""
    calls = {name: node.name for node in original.node for name in node.output if name}
    for node in reversed(inlined.node):
        call = next((calls[name] for name in node.output if name in calls), node.name)
        calls.update({name: call for name in reads(node) if name and name not in calls})
        node.name = node.name if node.name == call else f"{call}/{node.name or node.op_type}"


def _inlined(model: OnnxModel) -> OnnxModel:
    if not model.proto.functions:
        return model
    proto = onnx.inliner.inline_local_functions(model.proto)
    _name_after_calls(proto.graph, model.proto.graph)
    taken: set[str] = set()
    for node in all_nodes(proto.graph):
        if not node.name or node.name in taken:
            node.name = f"{node.name or node.op_type}_{len(taken)}"
        taken.add(node.name)
    return OnnxModel(proto, model.folder)


def _open_ports(examples: Tensors) -> dict[str, onnx.ValueInfoProto]:
    """Declarations that take any sizes."""
    return {
        name: onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(a.dtype), [None] * a.ndim)
        for name, a in examples.items()
    }


class Counterpart:
    """What a region and a search ask of the source: its plain graph, and a way to run parts of it."""

    def __init__(self, graph: Graph, inputs: Sequence[Port]) -> None:
        self.graph, self.inputs = graph, inputs
        self._folded: Tensors = {}
        self._copies = {node.outputs[0]: node.inputs[0] for node in graph.walk() if self.is_copy(node)}

    def part(self, engine: Engine, fetches: Sequence[str], fed: Tensors | None = None) -> Run:
        """What computes `fetches` from the inputs, or from the tensors of which `fed` has examples."""
        raise NotImplementedError

    @functools.cached_property
    def data(self) -> set[str]:
        """The tensors that are neither constants nor sizes. Positions and masks are made from a size alone."""
        found, open_ = set(self.graph.inputs), set(self.graph.inputs)
        for node in (node for node in self.graph.nodes if not open_.isdisjoint(node.inputs)):
            open_.update(node.outputs)
            if node.op == "Range" or (node.op not in SHAPE_READERS and not found.isdisjoint(node.inputs)):
                found.update(node.outputs)
        return found

    def is_copy(self, node: Node) -> bool:
        return node.op == "Identity"

    def original(self, tensor: str) -> str:
        """The tensor that this one is a copy of."""
        while tensor in self._copies:
            tensor = self._copies[tensor]
        return tensor

    def flat(self, nodes: Iterable[Node]) -> Iterator[Node]:
        """The nodes and those of their bodies."""
        for node in nodes:
            if not self.is_copy(node):
                yield node
            for body in node.bodies.values():
                yield from self.flat(body.nodes)

    def is_constant(self, tensor: str) -> bool:
        return self.original(tensor) in self.graph.constants

    def constant(self, tensor: str) -> Array | None:
        return self.graph.constants[self.original(tensor)].value if self.is_constant(tensor) else None

    def working(self, tensors: Iterable[str], stop: Iterable[str] = ()) -> list[Node]:
        """The nodes that compute `tensors` from `stop`, but for copies and constant arithmetic."""
        nodes = self.graph.ancestors(tensors, stop={*stop, *self._folded})
        return [node for node in nodes if not self.is_copy(node)]

    def operands(self, node: Node) -> list[str]:
        return list(node.inputs)

    def operand_name(self, node: Node, slot: int) -> str | None:
        return None

    def attributes(self, node: Node) -> dict[str, Any]:
        return dict(node.attrs)

    def knows(self, node: Node, attribute: str) -> bool:
        return True

    def local_key(self, node: Node) -> str:
        """Equal for no node of another graph."""
        return digest(id(node))


def changed_attributes(source: Counterpart, ours: Node, file: Counterpart, theirs: Node) -> list[str]:
    """One that only the later opset has is no difference, as each converter sets it to mean what the op did before."""
    own, other = source.attributes(ours), file.attributes(theirs)
    keys = (key for key in {**own, **other} if source.knows(ours, key) and file.knows(theirs, key))
    return [key for key in keys if value_key(own.get(key)) != value_key(other.get(key))]


class Side(Counterpart):
    def __init__(self, model: OnnxModel) -> None:
        self.model = _inlined(model)
        self._protos = {node.name: node for node in all_nodes(self.model.proto.graph)}
        self._versions = {entry.domain: entry.version for entry in model.proto.opset_import} | {"": model.opset}
        self._constant_keys: dict[str, str] = {}
        self._attributes: dict[Node, dict[str, Any]] = {}
        super().__init__(self.model.graph, self.model.inputs)

    def is_copy(self, node: Node) -> bool:
        return node.op == "Identity" and not self._protos[node.name].domain

    def proto(self, node: Node) -> onnx.NodeProto:
        return self._protos[node.name]

    def cut(self, fetches: Sequence[str], fed: Tensors) -> OnnxModel:
        return cut(self.model, _open_ports(fed), fetches)

    def part(self, engine: Engine, fetches: Sequence[str], fed: Tensors | None = None) -> Run:
        model = self.cut(fetches, fed or {})
        return lambda trials, carry=None: engine(model, trials, fetches, carry or {})

    def fold(self, engine: Engine) -> None:
        """Work out the tensors that depend on no input, so that they count as constants."""
        fixed = {"", *self.graph.constants}
        for node in self.graph.nodes:
            if fixed.issuperset(node.inputs) and node.op not in _RANDOM:
                fixed.update(node.outputs)
        read = [name for node in self.graph.nodes if not fixed.issuperset(node.outputs) for name in node.inputs]
        wanted = [self.original(name) for name in read if name in fixed]
        if fetches := [name for name in dict.fromkeys(wanted) if name in self.graph.producer]:
            self._folded = engine(cut(self.model, {}, fetches), [{}], fetches)[0] or {}

    def is_constant(self, tensor: str) -> bool:
        tensor = self.original(tensor)
        return tensor in self._folded or tensor in self.graph.constants

    def constant(self, tensor: str) -> Array | None:
        tensor = self.original(tensor)
        return self.model.weight(tensor) if tensor in self.graph.constants else self._folded.get(tensor)

    def constant_key(self, tensor: str) -> str | None:
        if tensor not in self._constant_keys and (value := self.constant(tensor)) is not None:
            self._constant_keys[tensor] = _array_key(value)
        return self._constant_keys.get(tensor)

    def operands(self, node: Node) -> list[str]:
        """Without what its bodies read from outside, or omitted operands at the end."""
        given = list(self._protos[node.name].input)
        while given and not given[-1]:
            given.pop()
        return given[:1] if self._axes(node) is not None else given

    def _axes(self, node: Node) -> list[int] | None:
        """Axes given as a constant operand, which were an attribute in older opsets."""
        takes = len(node.inputs) == 2 and (node.op.startswith("Reduce") or node.op in ("Squeeze", "Unsqueeze"))
        axes = self.constant(node.inputs[1]) if takes else None
        return None if axes is None or not axes.size else axes.ravel().tolist()

    def _schema(self, node: Node) -> onnx.defs.OpSchema | None:
        domain = self._protos[node.name].domain
        return _schema(node.op, domain, self._versions.get(domain, 1))

    def operand_name(self, node: Node, slot: int) -> str | None:
        """What ONNX calls this operand, if that is a word."""
        schema = self._schema(node)
        name = schema.inputs[slot].name if schema and slot < len(schema.inputs) else ""
        return name if len(name) > 2 and name not in ("data", "data_0", "input", "inputs") else None

    def attributes(self, node: Node) -> dict[str, Any]:
        """With the defaults written out, as they vary between opsets."""
        if node not in self._attributes:
            schema = self._schema(node)
            known = schema.attributes.items() if schema else ()
            defaults = {key: attribute_value(entry.default_value) for key, entry in known if entry.default_value.name}
            given = {**defaults, **node.attrs}
            if axes := self._axes(node) or given.get("axes"):
                given["axes"] = axes
                given.pop("noop_with_empty_axes", None)
            self._attributes[node] = {
                key: numpy_helper.to_array(value, str(self.model.folder))
                if isinstance(value, onnx.TensorProto)
                else value
                for key, value in sorted(given.items())
            }
        return self._attributes[node]

    def knows(self, node: Node, attribute: str) -> bool:
        """Whether the op has this attribute in this side's opset."""
        schema = self._schema(node)
        return schema is None or attribute in schema.attributes or attribute == "axes"

    def _head(self, node: Node, operands: Sequence[str | None]) -> str:
        attributes = [(key, value_key(value)) for key, value in self.attributes(node).items()]
        meaning = self.model.opset >= REDEFINED.get(node.op, 0)
        ordered = sorted(operands, key=str) if node.op in _COMMUTATIVE else list(operands)
        return digest(self._protos[node.name].domain, node.op, meaning, attributes, ordered, len(node.outputs))

    def local_key(self, node: Node) -> str:
        """What the node does, whatever it is fed and whatever its bodies hold."""
        return self._head(node, [self.constant_key(name) for name in self.operands(node)])

    def key_of(self, tensor: str, keys: Mapping[str, str]) -> str:
        return self.constant_key(tensor) or keys.get(self.original(tensor)) or (tensor and digest(id(self), tensor))

    def output_keys(self, node: Node, keys: Mapping[str, str], depth: int = 0) -> dict[str, str]:
        """Equal keys mean equal values for every input. `keys` are those of the tensors before the node."""
        head = self._head(node, [self.key_of(name, keys) for name in self.operands(node)])
        bodies = [(name, self._body_key(body, keys, depth + 1)) for name, body in sorted(node.bodies.items())]
        return {name: digest(head, bodies, index) for index, name in enumerate(node.outputs) if name}

    def _body_key(self, body: Graph, outer: Mapping[str, str], depth: int) -> str:
        keys = {**outer, **{name: digest("argument", depth, index) for index, name in enumerate(body.inputs)}}
        for node in body.nodes:
            keys.update(self.output_keys(node, keys, depth))
        return digest([self.key_of(name, keys) for name in body.outputs])
