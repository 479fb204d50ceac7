"""Compare the weights of the source and the file, and report those that differ."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from xrt.core.findings import of_file
from xrt.core.report import Finding
from xrt.core.tensors import is_float
from xrt.formats.paired import Paired
from xrt.graphs.layers import outline
from xrt.judge import weights
from xrt.judge.weights import Difference, WeightReport
from xrt.sources.subject import OnnxFile, Subject


def comparison(source: Subject, file: OnnxFile) -> Callable[[], WeightReport]:
    """It holds the weights, so it needs no worker."""
    source.session.progress("comparing weights")
    ours = source.weights(weights.comparable(source.graph))
    floats = [name for name, c in file.graph.constants.items() if is_float(c.dtype) and c.size >= weights.MIN_SIZE]
    return functools.partial(weights.compare, source.graph, ours, file.graph, file.weights(floats))


def compare_weights(source: Subject, file: OnnxFile) -> WeightReport:
    return comparison(source, file)()


def _is_matrix(source: Subject, name: str) -> bool:
    return len(source.graph.constants[name].shape) > 1 and not weights.is_grid(source.graph, name)


def _stale(paired: Paired, report: WeightReport) -> Finding:
    changed = [d for d in report.differences if d.kind == "different"]
    every = {*report.matched, *report.unmatched, *(d.source for d in report.differences)}
    names = [d.source.removesuffix(":0") for d in changed if _is_matrix(paired.source, d.source)]
    total = sum(_is_matrix(paired.source, name) for name in every)
    same_layers = outline(paired.source.graph) == outline(paired.file.graph)
    return _at(of_file.stale_weights(names, total, same_layers), paired, changed)


def weight_findings(paired: Paired, report: WeightReport, outputs_agree: bool, has_signal: bool) -> list[Finding]:
    """Weights that no equivalent rewriting explains are errors even if no case shows them."""
    if report.stale and not (outputs_agree and has_signal):
        return [_stale(paired, report)]
    unseen = outputs_agree and not report.stale
    return [
        _at(of_file.altered_weight(d.source.removesuffix(":0"), d.detail, d.certain, not outputs_agree), paired, [d])
        for d in report.differences
        if d.certain or (d.kind == "different" and unseen and _is_matrix(paired.source, d.source))
    ]


def weight_layer(source: Subject, tensor: str) -> str | None:
    readers = [node for node in source.graph.descendants([tensor]) if not source.graph.varying.isdisjoint(node.inputs)]
    return source.layers.of(readers[0].name) if readers else None


def _at(finding: Finding, paired: Paired, differences: Sequence[Difference]) -> Finding:
    stored = {difference.file for difference in differences}
    nodes = [node for node in paired.file.graph.walk() if not stored.isdisjoint(node.inputs) and not node.bodies]
    ours = [node.op for d in differences for node in paired.source.graph.consumers.get(d.source, ())]
    return finding.but(
        layer=weight_layer(paired.source, differences[0].source) if len(differences) == 1 else None,
        nodes=tuple(node.name for node in nodes),
        ops=tuple(dict.fromkeys([node.op for node in nodes] + ours)),
    )
