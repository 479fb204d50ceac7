"""Say where a runtime gets a quantised file wrong, and which nodes to leave in float to avoid that."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from xrt.core.cases import Case
from xrt.core.errors import Stopped
from xrt.core.extension import Switch
from xrt.core.findings import of_precision, of_run, with_evidence
from xrt.core.report import Finding
from xrt.core.tensors import numpy_dtype
from xrt.diagnose import repro
from xrt.diagnose.excerpt import Excerpt
from xrt.diagnose.switches import find_switch
from xrt.diagnose.trail import Place, locate
from xrt.formats.onnx.cut import cut
from xrt.formats.onnx.quantised.lowering import CARRIERS, float_name
from xrt.formats.onnx.quantised.stripped import Stripped, strip
from xrt.graphs.graph import Node
from xrt.judge.quantised import levels
from xrt.judge.quantised.levels import Fault
from xrt.judge.quantised.simulation import Simulation
from xrt.judge.standard import Standard
from xrt.judge.trials import Trial
from xrt.sources.subject import Tweak

_ROUNDERS = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "Cast")
# Sparing a node costs a load and a run.
_MOST_TRIED = 8


def _ends(simulation: Simulation, fault: Fault) -> list[str]:
    return [simulation.stripped.points[fault.miss.point].taps[0]] if fault.miss else simulation.paired.fetches


def _nodes(simulation: Simulation, fault: Fault) -> list[Node]:
    """The file's nodes between the last right point and the wrong one."""
    graph, ends = simulation.paired.file.graph, _ends(simulation, fault)
    stop = fault.taps.keys() - {name for end in ends if end in graph.producer for name in graph.producer[end].outputs}
    nodes = [node for node in graph.ancestors(ends, stop) if not graph.varying.isdisjoint(node.outputs)]
    working = [node for node in nodes if node.op not in _ROUNDERS and node.op not in CARRIERS]
    return working or [node for node in nodes if node.op not in _ROUNDERS] or nodes


def place_of(simulation: Simulation, trial: Trial, fault: Fault) -> Place:
    if fault.hidden or not (nodes := _nodes(simulation, fault)):
        return Place(None, (), (), None, "model")
    return locate(trial, simulation.paired.file.graph, nodes)


def _repro(standard: Standard, simulation: Simulation, trial: Trial, fault: Fault, finding: Finding) -> str | None:
    paired, miss = simulation.paired, fault.miss
    if not miss or miss.expected is None:
        return repro.for_calls(standard, paired, fault.case, finding, trial.target)
    end, grid = _ends(simulation, fault)[0], simulation.stripped.points[miss.point].grid
    expected = miss.expected.astype(numpy_dtype(grid.dtype if grid else "uint8"))
    own = paired.file.graph.producer[end].outputs
    feeds = {**trial.feeds(fault.case), **{name: value for name, value in fault.taps.items() if name not in own}}
    part = Excerpt(cut(paired.file.model, feeds, [end], {end: expected}), feeds)
    return repro.for_onnx(standard, finding, trial.target, part, expected, np.ones(expected.shape), paired, fault.case)


def _switch(simulation: Simulation, trial: Trial, fault: Fault) -> Switch | None:
    def cured(switch: Switch) -> bool:
        tried, tweak = trial.on(trial.target.in_mode(switch.mode)), Tweak(settings=switch.settings)
        outputs = tried.rerun(fault.case, tweak)
        return outputs is not None and not levels.follow(simulation, tried, fault.case, outputs, tweak)

    return find_switch(trial.target, (), cured)


def explain(standard: Standard, simulation: Simulation, trial: Trial, fault: Fault) -> Iterator[Finding]:
    """Each finding replaces the last, so running out of time loses only detail."""
    at, target = place_of(simulation, trial, fault), trial.target
    steps = fault.miss.worst if fault.miss and fault.miss.expected is not None else None
    finding = at.of(of_precision.wrong_levels(target.label, at.text, target.culprit, steps))
    yield finding
    if switch := _switch(simulation, trial, fault):
        finding = of_run.wrong_optimisation(switch.what, f"the quantised {at.text}", target.culprit, [], None)
        finding = at.of(finding).but(why="every op is right once that is turned off", next=switch.advice)
        yield finding
    yield finding.but(repro=_repro(standard, simulation, trial, fault, finding))


def _works(simulation: Simulation, trial: Trial, excluded: Sequence[str], cases: Sequence[Case]) -> bool:
    model, session = simulation.stripped.as_qdq(simulation.stripped.without(excluded)), trial.source.session
    paired = dataclasses.replace(simulation.twin, file=simulation.twin.file.over(model))
    tried = Trial(trial.target, trial.source, paired).run(cases)
    try:
        edited = Simulation(paired, strip(model, False, session.scratch))
        ruling = levels.rule(edited, tried, cases) if not tried.stops else None
    except Stopped:
        return False
    return ruling is not None and (not ruling.fault or ruling.switch is not None)


def _fewest(simulation: Simulation, trial: Trial, nodes: Sequence[str], cases: Sequence[Case]) -> Sequence[str]:
    for node in reversed(nodes) if 1 < len(nodes) <= _MOST_TRIED else ():
        rest = [other for other in nodes if other != node]
        nodes = rest if rest and _works(simulation, trial, rest, cases) else nodes
    return nodes


def _candidates(stripped: Stripped, named: set[str]) -> Iterator[tuple[str, ...]]:
    """Ever larger sets: the nodes themselves and then all of their kind, each alone and then with its neighbours."""
    graph = stripped.model.graph
    ops = {graph.by_name[name].op for name in named & graph.by_name.keys()} - CARRIERS
    own, alike = sorted(named & set().union(*stripped.users.values())), [n.name for n in graph.nodes if n.op in ops]
    for nodes in dict.fromkeys(map(tuple, (own, alike))):
        beside = [users for users in stripped.users.values() if not set(nodes).isdisjoint(users)]
        after = [name for users in beside if users[0] in nodes for name in users]
        sets = (nodes, [*nodes, *after], sum(beside, [*nodes]))
        yield from dict.fromkeys(tuple(dict.fromkeys(each)) for each in sets)


def way_round(simulation: Simulation, trial: Trial, finding: Finding, cases: Sequence[Case]) -> Finding:
    """A tensor stays quantised while any node beside it is, so the neighbours may have to be left in float too."""
    stripped = simulation.stripped
    if not stripped.is_static:
        return finding
    if _works(simulation, trial, (), cases):
        advice = "quantise with quant_format=QuantFormat.QDQ, which it computes rightly"
        return finding.but(next=advice) if stripped.forms - set(_ROUNDERS) else finding
    for excluded in _candidates(stripped, set(finding.nodes)):
        if excluded and _works(simulation, trial, excluded, cases):
            names = [float_name(name) for name in _fewest(simulation, trial, excluded, cases)]
            advice = f"quantise again with nodes_to_exclude={names!r}: {trial.label} is right with those in float"
            return with_evidence(finding, nodes_to_exclude=names).but(
                next="; or ".join(filter(None, [advice, finding.next]))
            )
    return finding
