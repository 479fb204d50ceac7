"""Cut a faulty region out of its file."""

from __future__ import annotations

from dataclasses import dataclass

from xrt.core.tensors import Tensors
from xrt.diagnose.locate import Locator, Region
from xrt.formats.onnx.cut import cut
from xrt.formats.onnx.model import OnnxModel
from xrt.graphs.graph import IDENTITIES, Graph


@dataclass(frozen=True)
class Excerpt:
    """A small model that ends in the region's tensor, and what to feed it."""

    model: OnnxModel
    feeds: Tensors


def _widened(graph: Graph, region: Region) -> set[str]:
    """The region's tensors, with those of the identities that lead to it."""
    inside = {name for node in region.nodes for name in node.outputs} | {region.tensor}
    pending = [*region.feeds, region.tensor]
    while pending:
        node = graph.producer.get(name := pending.pop())
        if node and node.op in IDENTITIES and name in inside:
            inside.update(node.outputs)
            pending.append(node.inputs[0])
            inside.update(node.inputs[:1] if name == region.tensor and not region.nodes else ())
    return inside


def excerpt(locator: Locator, region: Region) -> Excerpt:
    """The region's nodes or, if it has none because an op was lost, the node before the gap."""
    graph, values = locator.graph, locator.taps.values
    computed = _widened(graph, region).difference(graph.inputs)
    stop = {name: values[name] for name in values if name in graph.varying and name not in computed}
    model = cut(locator.model, stop, [region.tensor], {region.tensor: region.value})
    return Excerpt(model, {port.name: values[port.name] for port in model.inputs})
