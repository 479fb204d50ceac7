"""Recognise a model that has no single right answer."""

from __future__ import annotations

from xrt.core.cases import output_of
from xrt.core.report import Culprit, Finding, Kind, Severity
from xrt.core.wording import listed
from xrt.graphs.graph import Graph
from xrt.judge.lab import Lab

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


def find_randomness(lab: Lab) -> None:
    """Run one case twice. A stateful model is reset in between, so it is not taken for a random one."""
    source, oracle = lab.source, lab.oracle
    draws = _draws(source.graph, [state["input"] for state in source.states])
    cases = sorted(oracle.reference, key=lambda case: case.size)
    differing = {name for _, op, outputs in draws if op.startswith("Stateless") for name in outputs}
    with source.reference() as runner:
        for case in cases[-4:] if draws else cases[:1]:
            again = source.run_case(runner, case)
            stage = 0 if draws or all(found.agrees for found in oracle.compare(case, again, 0).values()) else 2
            differing |= {
                output_of(key) for key, found in oracle.compare(case, again, stage).items() if not found.agrees
            }
    if not differing:
        return
    causes = [(name, op) for name, op, outputs in draws if outputs & differing]
    oracle.random |= differing | {name for _, _, outputs in draws if outputs & differing for name in outputs}
    layer = source.layers.of(causes[0][0]) if causes else None
    because = f", because {causes[0][1]} in {layer or causes[0][0]} draws random numbers" if causes else ""
    lab.findings.append(
        Finding(
            severity=Severity.WARNING,
            kind=Kind.NONDETERMINISTIC,
            culprit=Culprit.MODEL,
            inconclusive=True,
            layer=layer,
            nodes=tuple(name for name, _ in causes),
            ops=tuple(dict.fromkeys(op for _, op in causes)),
            message=f"The model is random: {listed(sorted(oracle.random), 3)} changes from call to call{because}.",
            next="turn dropout and sampling off for export (training=False), or check the part before them with --to",
        )
    )
