"""Test hypotheses on a faulty region, and keep the one that restores agreement."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

from xrt.core.tensors import Array, Tensors
from xrt.diagnose.locate import Locator, Region
from xrt.formats.onnx.cut import cut
from xrt.formats.onnx.edits import Clues, Edit, hypotheses
from xrt.formats.onnx.model import OnnxModel
from xrt.graphs.align import Taps
from xrt.graphs.graph import IDENTITIES, REARRANGEMENTS, Graph, Node
from xrt.sources.subject import Subject

# A hypothesis costs a few milliseconds on a small region; this bounds a large one.
MAX_HYPOTHESES = 600
MAX_NEIGHBOURS = 12
# A wrong transpose or reshape still matches in some layout, so those just before a region are suspects too.
_MOVES = REARRANGEMENTS - {"Gather", "GatherND", "GatherElements"}


@dataclass(frozen=True)
class Excerpt:
    """A small model that ends in the region's tensor, and what to feed it."""

    model: OnnxModel
    feeds: Tensors


def excerpt(locator: Locator, region: Region, wide: bool = False) -> Excerpt:
    """The region's nodes or, if it has none because an op was lost, the node before the gap."""
    graph, values = locator.graph, locator.taps.values
    inside = {name for node in region.nodes for name in node.outputs} | {region.tensor}
    pending = [*region.feeds, region.tensor]
    while pending:
        node = graph.producer.get(name := pending.pop())
        if node and (node.op in IDENTITIES or (wide and node.op in _MOVES)) and (wide or name in inside):
            inside.update(node.outputs)
            pending.append(node.inputs[0])
            inside.update(node.inputs[:1] if name == region.tensor and not region.nodes else ())
    stop = {
        name: values[name] for name in values if name in graph.varying and (name not in inside or name in graph.inputs)
    }
    model = cut(locator.model, stop, [region.tensor], {region.tensor: region.value})
    return Excerpt(model, {port.name: values[port.name] for port in model.inputs})


def _source_constants(source: Subject, graph: Graph, nodes: tuple[Node, ...]) -> dict[str, Array]:
    operands = [name for node in nodes for name in node.inputs if name not in graph.varying]
    names = operands + [name for node in graph.ancestors(operands, stop=graph.varying) for name in node.inputs]
    return source.weights([name for name in dict.fromkeys(names) if name in source.graph.constants])


def find_cause(
    locator: Locator, region: Region, source: Subject, taps: Taps, mended: Mapping[str, Array]
) -> Edit | None:
    part = excerpt(locator, region, wide=True)
    graph, values = part.model.graph, locator.taps.values
    nodes = [node for node in graph.walk() if node.op not in IDENTITIES]
    core = {node.name for node in region.nodes}
    nodes.sort(key=lambda node: (node.name not in core, node.op in _MOVES))
    constants = _source_constants(source, taps.graph, region.source_nodes)
    derived = {
        n: taps.values[n]
        for node in region.source_nodes
        for n in node.inputs
        if n in taps.values and n not in taps.graph.varying
    }
    attrs = [value for node in region.source_nodes for value in node.attrs.values()]
    start = min((locator.graph.position[node] for node in region.nodes), default=0)
    earlier = [name for node in locator.graph.nodes[:start] for name in node.outputs if name in locator.matches]
    neighbours = [name for name in [*earlier[-MAX_NEIGHBOURS:], *locator.graph.inputs] if name not in graph.producer]
    own = {name: part.model.weight(name) for name in graph.constants}
    clues = Clues(values, own, {**constants, **derived}, attrs, [node.op for node in region.source_nodes], neighbours)
    last = graph.source_of(region.tensor)
    for edit in itertools.islice(hypotheses(nodes, last, clues, mended), MAX_HYPOTHESES):
        feeds = {**{name: values[name] for name in neighbours}, **part.feeds}
        results = locator.run(edit.applied(part.model), feeds, [region.tensor])
        if results and taps.score(region.source_tensor, results[region.tensor], region.value) <= 1:
            return edit
    return None
