"""One plain form for TensorFlow and ONNX graphs, so that each analysis is written once."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from xrt.core.tensors import Array


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


IDENTITIES = names("Identity IdentityN Snapshot StopGradient EnsureShape CheckNumerics Dropout")
RESHAPES = IDENTITIES | names("Reshape Squeeze Unsqueeze ExpandDims Flatten")
# Each element of the result is an element of the first operand.
REARRANGEMENTS = RESHAPES | names("""
    Transpose Slice StridedSlice Split SplitV Unpack Tile Expand BroadcastTo ReverseV2 Reverse ReverseSequence Roll
    Gather GatherV2 GatherNd GatherND GatherElements DepthToSpace SpaceToDepth BatchToSpaceND MirrorPad Compress
""")
SHAPE_READERS = names("Shape ShapeN Size Rank ZerosLike OnesLike")


@dataclass(frozen=True)
class Constant:
    """`value` is None for a weight too large to be carried along."""

    dtype: str
    shape: tuple[int, ...]
    value: Array | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, eq=False)
class Node:
    name: str
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    bodies: Mapping[str, Graph] = field(default_factory=dict)
    # Only TensorFlow's nodes have these.
    dtypes: tuple[str, ...] = ()
    # Only ONNX's standard ops have this. A node of another domain may share their name and do anything.
    opset: int = 0


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes are in running order. A node's inputs include what its bodies read from outside."""

    nodes: tuple[Node, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    constants: Mapping[str, Constant] = field(default_factory=dict)

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any], constants: Mapping[str, Constant]) -> Graph:
        nodes = tuple(
            Node(
                node["name"],
                node["op"],
                tuple(node["inputs"]),
                tuple(node["outputs"]),
                node.get("attrs", {}),
                {key: cls.from_plain(body, constants) for key, body in node.get("bodies", {}).items()},
                tuple(node.get("dtypes", ())),
            )
            for node in plain["nodes"]
        )
        return cls(nodes, tuple(plain["inputs"]), tuple(plain["outputs"]), constants)

    @functools.cached_property
    def producer(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    @functools.cached_property
    def by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.walk()}

    @functools.cached_property
    def position(self) -> dict[Node, int]:
        return {node: index for index, node in enumerate(self.nodes)}

    @functools.cached_property
    def consumers(self) -> dict[str, list[Node]]:
        found: dict[str, list[Node]] = {}
        for node in self.nodes:
            for name in dict.fromkeys(node.inputs):
                found.setdefault(name, []).append(node)
        return found

    @functools.cached_property
    def varying(self) -> set[str]:
        """The tensors whose values, not just shapes, depend on an input."""
        found = set(self.inputs)
        for node in self.nodes:
            if node.op not in SHAPE_READERS and not found.isdisjoint(node.inputs):
                found.update(node.outputs)
        return found

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for body in node.bodies.values():
                yield from body.walk()

    def ancestors(self, tensors: Iterable[str], stop: Collection[str] = ()) -> list[Node]:
        """The nodes that compute `tensors` from `stop` and the inputs, in running order."""
        found: set[Node] = set()
        pending = list(tensors)
        while pending:
            name = pending.pop()
            if name not in stop and (node := self.producer.get(name)) and node not in found:
                found.add(node)
                pending += node.inputs
        return sorted(found, key=self.position.__getitem__)

    def descendants(self, tensors: Iterable[str]) -> list[Node]:
        found: set[Node] = set()
        pending = list(tensors)
        while pending:
            for node in self.consumers.get(pending.pop(), ()):
                if node not in found:
                    found.add(node)
                    pending += filter(None, node.outputs)
        return sorted(found, key=self.position.__getitem__)

    def source_of(self, tensor: str, through: Collection[str] = IDENTITIES) -> Node | None:
        """The node that makes `tensor`, looking through the given ops."""
        node = self.producer.get(tensor)
        while node and node.op in through:
            node = self.producer.get(node.inputs[node.outputs.index(tensor) if node.op == "IdentityN" else 0])
            tensor = node.outputs[0] if node else tensor
        return node

    def value(self, tensor: str) -> Array | None:
        """A small constant's value, looking through casts and identities."""
        while (node := self.producer.get(tensor)) and (node.op == "Cast" or node.op in IDENTITIES):
            tensor = node.inputs[0]
        return self.constants[tensor].value if tensor in self.constants else None

    def scalar(self, tensor: str) -> float | None:
        value = self.value(tensor)
        return float(value.item()) if value is not None and value.size == 1 and value.dtype.kind not in "Oc" else None
