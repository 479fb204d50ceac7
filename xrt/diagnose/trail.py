"""Say where a node is, in the user's own layer names."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from xrt.core.report import Finding
from xrt.core.wording import listed
from xrt.formats.onnx.unroll import origin
from xrt.graphs.graph import IDENTITIES, Graph, Node
from xrt.judge.trials import Trial
from xrt.sources.subject import Subject

_SHOWN, _NEIGHBOURS = 3, 4


def layer_of(source: Subject, node: Node) -> str | None:
    return source.layers.of(origin(node.name))


def layer_near(source: Subject, graph: Graph, node: Node) -> str | None:
    """The converter names many nodes like `Conv__12`, but their tensors and next neighbours keep the layer."""
    for _ in range(_NEIGHBOURS):
        weights = [name for name in node.inputs if name in graph.constants and graph.constants[name].size > 1]
        for name in (node.name, *node.outputs, *weights):
            if layer := source.layers.of(origin(name)):
                return layer
        named = "/" in node.name or node.name in source.graph.by_name
        if named or not (readers := [n for name in node.outputs for n in graph.consumers.get(name, ())]):
            break
        node = readers[0]
    return None


def place(layer: str | None, nodes: Sequence[Node]) -> str:
    return f'layer "{layer}"' if layer else f'node "{origin(nodes[-1].name)}"' if nodes else "the model"


def trail(source: Subject, graph: Graph, node: Node | None, layer: str | None) -> str | None:
    """The last few layers on the way to the fault, as `a ok > b ok > c WRONG`."""
    if node is None or layer is None:
        return None
    before = [
        n for n in graph.ancestors(node.inputs) if n.op not in IDENTITIES and not graph.varying.isdisjoint(n.outputs)
    ]
    layers = [name for name in dict.fromkeys(layer_of(source, each) for each in before) if name and name != layer]
    steps = ["..."] * (len(layers) > _SHOWN) + [f"{name} ok" for name in layers[-_SHOWN:]]
    return " > ".join([*steps, f"{layer} WRONG"])


@dataclass(frozen=True)
class Place:
    """Some nodes, as a finding's fields and its sentence have them."""

    layer: str | None
    nodes: tuple[str, ...]
    ops: tuple[str, ...]
    where: str | None
    text: str

    def of(self, finding: Finding, fused: Sequence[str] = ()) -> Finding:
        ops = tuple(dict.fromkeys([*fused, *self.ops]))
        return finding.but(layer=self.layer, nodes=self.nodes, ops=ops, where=self.where)


def source_ops(source: Subject, nodes: Sequence[Node]) -> list[str]:
    """The source's ops that go by the same names as these ONNX nodes."""
    names = [origin(node.name).split("PartitionedCall/")[-1].split("__")[0] for node in nodes]
    return [source.graph.by_name[name].op for name in names if name in source.graph.by_name]


def mended_op(source: Subject, nodes: Sequence[Node]) -> str | None:
    """The source's op, if all these nodes of a fresh export are what a mending wrote for it."""
    names = {re.sub(r"_+/.*", "", node.name) for node in nodes}
    mended = len(names) == 1 and names != {node.name for node in nodes}
    return node.op if mended and (node := source.graph.by_name.get(names.pop())) else None


def locate(trial: Trial, graph: Graph, nodes: Sequence[Node]) -> Place:
    source, ops = trial.source, [node.op for node in nodes]
    layer = layer_near(source, graph, nodes[-1]) if trial.paired else layer_of(source, nodes[-1])
    return Place(
        layer,
        tuple(dict.fromkeys(origin(node.name) for node in nodes)),
        tuple(dict.fromkeys(ops + (source_ops(source, nodes) if trial.paired else []))),
        trail(source, graph, nodes[0], layer),
        f"{listed(ops, 5)} in {place(layer, nodes)}",
    )
