"""Recognise a model that has no single right answer."""

from __future__ import annotations

from xrt.core.cases import output_of
from xrt.core.findings import Notes, of_model
from xrt.graphs.graph import Graph
from xrt.judge.oracle import agree
from xrt.judge.standard import Standard

_RANDOM = ("Random", "Multinomial", "TruncatedNormal", "Bernoulli")


def _draws(graph: Graph, states: list[str]) -> list[tuple[str, str, set[str]]]:
    """Each node that draws fresh numbers on every call, its op, and the outputs that it reaches."""
    seeded = {name for node in graph.descendants(states) for name in node.outputs} | set(states)
    found = []
    for top in graph.nodes:
        for node in Graph((top,), (), ()).walk():
            fresh = not node.op.startswith("Stateless") or not seeded.isdisjoint(top.inputs)
            if fresh and any(word in node.op for word in _RANDOM) and "GetKeyCounter" not in node.op:
                reached = {name for n in (top, *graph.descendants(top.outputs)) for name in n.outputs}
                found.append((node.name, node.op, reached & set(graph.outputs)))
    return found


def _differing(standard: Standard, draws: bool) -> set[str]:
    """Run cases twice. A stateful model is reset in between, so it is not taken for a random one."""
    source, oracle, found = standard.source, standard.oracle, set()
    cases = sorted(oracle.reference, key=lambda case: case.size)
    with source.reference() as runner:
        for case in cases[-4:] if draws else cases[:1]:
            again = source.run_case(runner, case)
            stage = 0 if draws or agree(oracle.compare(case, again, 0)) else 2
            found |= {output_of(key) for key, each in oracle.compare(case, again, stage).items() if not each.agrees}
    return found


def without_random_outputs(standard: Standard) -> tuple[Standard, Notes]:
    source = standard.source
    draws = _draws(source.graph, [state["input"] for state in source.states])
    differing = _differing(standard, bool(draws)).union(*(out for _, op, out in draws if op.startswith("Stateless")))
    if not differing:
        return standard, Notes()
    causes = [draw for draw in draws if draw[2] & differing]
    nodes, ops, reached = zip(*causes) if causes else ((), (), ())
    random = differing.union(*reached)
    layer = source.layers.of(nodes[0]) if causes else None
    finding = of_model.random_model(sorted(random), next(iter(ops), None), layer or next(iter(nodes), None))
    return standard.without(random), Notes([finding.but(layer=layer, nodes=nodes, ops=tuple(dict.fromkeys(ops)))])
