"""The few nodes around a fault, for a report to draw."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from xrt.core.report import Box, Diagram, Finding
from xrt.graphs.graph import Graph, Node
from xrt.judge.standard import Outcome

# Steps of context on each side, and the most nodes of a fault and of a drawing.
REACH, MOST_MARKED, MOST_NODES = 2, 6, 12


def _neighbours(graph: Graph, node: Node, after: bool) -> list[Node]:
    if after:
        return [reader for name in node.outputs for reader in graph.consumers.get(name, ())]
    return [graph.producer[name] for name in node.inputs if name in graph.producer and name in graph.varying]


def _settings(node: Node) -> str:
    plain = {key: value for key, value in node.attrs.items() if isinstance(value, (int, float, str, list))}
    return ", ".join(
        f"{key}={value:g}" if isinstance(value, float) else f"{key}={value}" for key, value in plain.items()
    )


def around(graph: Graph, marked: Sequence[Node], anchor: str | None = None) -> tuple[Box, ...]:
    """`anchor` is the tensor to draw from where nothing is marked, as on the side that lacks a node."""
    core = [node for node in marked if node in graph.position][:MOST_MARKED]
    chosen = dict.fromkeys(core or filter(None, [graph.producer.get(anchor or "")]))
    edges = {False: list(chosen), True: list(chosen)}
    for after in ((False, True) * REACH)[not core :]:  # an anchor is itself one step before
        edges[after] = [other for node in edges[after] for other in _neighbours(graph, node, after)][:MOST_NODES]
        chosen |= dict.fromkeys(edges[after])
    nodes = sorted(list(chosen)[:MOST_NODES], key=graph.position.__getitem__)
    return tuple(_box(graph, node, nodes, core) for node in nodes)


def _box(graph: Graph, node: Node, drawn: list[Node], marked: Collection[Node]) -> Box:
    reads = {drawn.index(other) for name in node.inputs if (other := graph.producer.get(name)) in drawn and other}
    detail = _settings(node)[:200] if node in marked else ""
    return Box(name=node.name, op=node.op, detail=detail, reads=tuple(sorted(reads)), marked=node in marked)


def drawn(outcome: Outcome, finding: Finding) -> Finding:
    """A finding that names nodes, with those of the graph that has them."""
    if finding.diagram or not finding.nodes:
        return finding
    file = outcome.paired.file.graph if outcome.paired else None
    of_source = finding.targets and not any(t.paired for t in outcome.trials if str(t) in finding.targets)
    graph = outcome.source.graph if of_source or not file else file
    if not (boxes := around(graph, [graph.by_name[name] for name in finding.nodes if name in graph.by_name])):
        return finding
    return finding.but(diagram=Diagram(file=boxes) if graph is file else Diagram(source=boxes))
