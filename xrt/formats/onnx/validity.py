"""Faults that an ONNX file shows without being run."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from xrt.core import registry
from xrt.core.tensors import is_float
from xrt.formats.onnx.model import OnnxModel
from xrt.formats.onnx.walk import all_nodes
from xrt.graphs.graph import Graph, Node

_STANDARD_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "ai.onnx.preview.training")


@dataclass(frozen=True)
class Blocker:
    node: str
    op: str
    reason: str


def unknown_ops(model: OnnxModel) -> list[Blocker]:
    versions = {"" if each.domain == "ai.onnx" else each.domain: each.version for each in model.proto.opset_import}
    local = {(function.domain, function.name) for function in model.proto.functions}
    # A runtime that lacks another's op says so when it loads the file.
    vendors = {domain for runtime in registry.runtimes() for domain in runtime.domains}
    found = []
    for node in all_nodes(model.proto.graph):
        domain = "" if node.domain == "ai.onnx" else node.domain
        if (node.domain, node.op_type) in local or (domain in vendors and domain in versions):
            continue
        if domain not in _STANDARD_DOMAINS:
            found.append(Blocker(node.name, node.op_type, f"no runtime here knows its domain, {domain}"))
        elif not onnx.defs.has(node.op_type, domain):
            found.append(Blocker(node.name, node.op_type, "ONNX has no such op"))
        elif domain in versions and not onnx.defs.has(node.op_type, min(versions[domain], 2**31 - 1), domain):
            found.append(Blocker(node.name, node.op_type, f"opset {versions[domain]} does not have it yet"))
    return found


def non_finite_weights(model: OnnxModel) -> list[str]:
    """Weights with NaN or infinity. Masks and fill values hold little else, and are left out."""
    found = []
    for name, constant in model.graph.constants.items():
        if is_float(constant.dtype) and constant.size > 1:
            weight = model.weight(name)
            if not (finite := np.isfinite(weight)).all() and (
                np.isnan(weight).any() or np.unique(weight[finite]).size > 2
            ):
                found.append(name)
    return found


def _tensors_after(graph: Graph, tensors: Sequence[str]) -> list[str]:
    """Where the rest of the model reads what leads to `tensors`."""
    before = {node for node in graph.ancestors(tensors) if not graph.varying.isdisjoint(node.outputs)}
    made = {name for node in before for name in node.outputs}
    return sorted({name for node in graph.nodes if node not in before for name in node.inputs if name in made})


def _tensors_before(graph: Graph, after: Collection[Node]) -> list[str]:
    """What the rest of the model makes for the nodes in `after`, or as outputs."""
    needed = {name for node in after for name in node.inputs if name in graph.varying}.union(graph.outputs)
    return sorted(name for name in needed if name in graph.producer and graph.producer[name] not in after)


def weight_count(graph: Graph, nodes: Sequence[Node]) -> int:
    read = {name for node in nodes for name in node.inputs}
    return sum(c.size for name in read if (c := graph.constants.get(name)) and is_float(c.dtype) and c.size > 1)


def _holds(node: Node, names: Collection[str]) -> bool:
    return any(inner.name in names for inner in Graph((node,), (), ()).walk())


def possible_cuts(graph: Graph, blocked: Collection[str]) -> list[tuple[Sequence[str], Sequence[str]]]:
    """--from and --to lists that leave out every blocked node, the one that keeps most of the model first."""
    if not (nodes := {node for node in graph.nodes if _holds(node, blocked)}):
        return []
    tensors = [name for node in nodes for name in node.outputs]
    starts, ends = _tensors_after(graph, tensors), _tensors_before(graph, nodes.union(graph.descendants(tensors)))
    cuts: list[tuple[int, tuple[Sequence[str], Sequence[str]]]] = []
    tail = [node for node in graph.ancestors(graph.outputs, stop=starts) if node.op != "Identity"]
    if starts and tail and nodes.isdisjoint(tail):
        cuts.append((weight_count(graph, tail), (starts, [])))
    if ends:
        cuts.append((weight_count(graph, graph.ancestors(ends)), ([], ends)))
    # A part without most of the model's weights is not what the user wants to ship.
    least = weight_count(graph, graph.nodes) / 2
    return [cut for kept, cut in sorted(cuts, key=lambda item: -item[0]) if kept >= least]
