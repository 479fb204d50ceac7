"""Say why a quantised file loses too much, and what to change."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from xrt.core.findings import of_precision, with_evidence
from xrt.core.findings.of_precision import loss_text, percent
from xrt.core.report import Finding
from xrt.core.targets import Target
from xrt.core.wording import listed
from xrt.diagnose.trail import layer_near
from xrt.formats.onnx.quantised.lowering import float_name
from xrt.formats.onnx.quantised.simulator import Setting
from xrt.judge.quantised import sensitivity
from xrt.judge.quantised.cost import Scale
from xrt.judge.quantised.sensitivity import Range
from xrt.judge.quantised.simulation import Simulation

_NAMED = 3


def at_nodes(simulation: Simulation, finding: Finding, names: Sequence[str]) -> Finding:
    graph, source = simulation.paired.file.graph, simulation.paired.source
    nodes = [graph.by_name[name] for name in dict.fromkeys(names) if name in graph.by_name]
    layer = next(filter(None, (layer_near(source, graph, node) for node in nodes)), None)
    return finding.but(nodes=tuple(n.name for n in nodes), ops=tuple(dict.fromkeys(n.op for n in nodes)), layer=layer)


def of_ranges(simulation: Simulation, worst: Sequence[Range]) -> Finding:
    """The first explains those after it, if the data was of another scale from the start."""
    first, rounders = worst[0], [simulation.stripped.points[each.point].rounder for each in worst]
    finding = of_precision.bad_range(
        rounders[0], first.calibrated, first.reached, first.clipped, first.clips, len(worst) - 1
    )
    return at_nodes(simulation, finding, rounders[:1])


def explain(
    simulation: Simulation,
    scale: Scale,
    finding: Finding,
    harms: Mapping[str, float],
    ranges: Mapping[str, Range],
    worst: Sequence[Range],
    target: Target | None,
) -> Iterator[Finding]:
    """Each finding replaces the last, so running out of time loses only detail. Cures are tried on `target`."""
    if worst:
        cause = of_ranges(simulation, worst)
        finding = with_evidence(finding, **cause.evidence).but(nodes=cause.nodes, ops=cause.ops, layer=cause.layer)
        finding = finding.but(why=cause.message.removesuffix("."), next=cause.next)
        yield finding
        for chosen in (worst, list(ranges.values())):
            loss = scale.loss(
                "", simulation.run(scale.cases, Setting(grids=sensitivity.recalibrated(simulation, chosen)))
            )
            if not scale.exceeds(loss):
                yield finding.but(next=f"{cause.next}: with ranges taken from your rows, {loss_text(loss)}")
                return
    elif total := sum(harms.values()):
        top = sorted(harms, key=lambda node: -harms[node])[:_NAMED]
        top = [node for node in top if harms[node] >= harms[top[0]] / 4]
        shares = listed(f"{node} ({percent(harms[node] / total)})" for node in top)
        finding = at_nodes(simulation, finding, top).but(
            why=f"the largest own shares of the loss are those of {shares}"
        )
        yield finding
    option = "node_block_list" if simulation.is_half else "nodes_to_exclude"
    for nodes, loss in sensitivity.exclusions(simulation, scale, harms, target):
        names = list(dict.fromkeys(map(float_name, nodes)))
        advice = f"convert again with {option}={names!r}: with those in float, {loss_text(loss)}"
        yield with_evidence(finding, nodes_to_exclude=names).but(next=advice)
