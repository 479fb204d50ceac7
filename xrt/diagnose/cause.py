"""Test hypotheses on a faulty region, and keep the one that restores agreement."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

from xrt.core.tensors import Array, Tensors
from xrt.diagnose.edits import Clues, Edit, hypotheses
from xrt.diagnose.locate import Locator, Region
from xrt.formats.onnx.cut import cut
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


def _widened(graph: Graph, region: Region, wide: bool) -> set[str]:
    """The region's tensors, with those of the identities and, if `wide`, the moves that lead to it."""
    inside = {name for node in region.nodes for name in node.outputs} | {region.tensor}
    pending = [*region.feeds, region.tensor]
    while pending:
        node = graph.producer.get(name := pending.pop())
        if node and (node.op in IDENTITIES or (wide and node.op in _MOVES)) and (wide or name in inside):
            inside.update(node.outputs)
            pending.append(node.inputs[0])
            inside.update(node.inputs[:1] if name == region.tensor and not region.nodes else ())
    return inside


def excerpt(locator: Locator, region: Region, wide: bool = False) -> Excerpt:
    """The region's nodes or, if it has none because an op was lost, the node before the gap."""
    graph, values = locator.graph, locator.taps.values
    computed = _widened(graph, region, wide).difference(graph.inputs)
    stop = {name: values[name] for name in values if name in graph.varying and name not in computed}
    model = cut(locator.model, stop, [region.tensor], {region.tensor: region.value})
    return Excerpt(model, {port.name: values[port.name] for port in model.inputs})


def _source_constants(source: Subject, taps: Taps, nodes: tuple[Node, ...]) -> dict[str, Array]:
    """The stored constants behind the nodes' operands, and the operands that are derived from them."""
    graph = taps.graph
    operands = [name for node in nodes for name in node.inputs if name not in graph.varying]
    names = operands + [name for node in graph.ancestors(operands, stop=graph.varying) for name in node.inputs]
    stored = source.weights([name for name in dict.fromkeys(names) if name in source.graph.constants])
    return {**stored, **{name: taps.values[name] for name in operands if name in taps.values}}


def _neighbours(locator: Locator, region: Region, part: Graph) -> list[str]:
    start = min((locator.graph.position[node] for node in region.nodes), default=0)
    earlier = [name for node in locator.graph.nodes[:start] for name in node.outputs if name in locator.matches]
    return [name for name in [*earlier[-MAX_NEIGHBOURS:], *locator.graph.inputs] if name not in part.producer]


def find_cause(
    locator: Locator, region: Region, source: Subject, taps: Taps, mended: Mapping[str, Array]
) -> Edit | None:
    part = excerpt(locator, region, wide=True)
    graph, values = part.model.graph, locator.taps.values
    nodes = [node for node in graph.walk() if node.op not in IDENTITIES]
    core = {node.name for node in region.nodes}
    nodes.sort(key=lambda node: (node.name not in core, node.op in _MOVES))
    constants = _source_constants(source, taps, region.source_nodes)
    attrs = [value for node in region.source_nodes for value in node.attrs.values()]
    neighbours = _neighbours(locator, region, graph)
    own = {name: part.model.weight(name) for name in graph.constants}
    clues = Clues(values, own, constants, attrs, [node.op for node in region.source_nodes], neighbours)
    last = graph.source_of(region.tensor)
    for edit in itertools.islice(hypotheses(nodes, last, clues, mended), MAX_HYPOTHESES):
        feeds = {**{name: values[name] for name in neighbours}, **part.feeds}
        results = locator.run(edit.applied(part.model), feeds, [region.tensor])
        if results and taps.score(region.source_tensor, results[region.tensor], region.value) <= 1:
            return edit
    return None
