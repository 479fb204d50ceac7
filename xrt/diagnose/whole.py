"""Faults of a file as a whole, which no node is to blame for: lost state and swapped ports."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from xrt.cases.casebook import STATE_CALLS
from xrt.core.cases import Case, by_call, output_of
from xrt.core.errors import Stopped
from xrt.core.findings import of_file
from xrt.core.report import Finding
from xrt.diagnose import cure
from xrt.formats.paired import Paired
from xrt.judge.oracle import Outputs
from xrt.judge.standard import Standard
from xrt.judge.weighing import weight_layer
from xrt.workers.stepping import Engine

MAX_OUTPUTS, MAX_INPUTS = 16, 8


def wrong_outputs(standard: Standard, paired: Paired, case: Case, outputs: Outputs) -> list[str]:
    return [
        key for key, found in standard.oracle.in_unit(paired.unit).compare(case, outputs, 2).items() if not found.agrees
    ]


def state_fault(standard: Standard, paired: Paired, case: Case, outputs: Outputs) -> Finding | None:
    """Right on the first call and wrong after it."""
    wrong = wrong_outputs(standard, paired, case, outputs) if len(case.calls) > 1 else []
    early = by_call([dict.fromkeys(map(output_of, wrong), np.zeros(0))] * STATE_CALLS)
    # A file that is right for longer than an ordinary case does carry its state.
    if not any(key in early for key in wrong) or any(key == output_of(key) for key in wrong):
        return None
    source, names = standard.source, [port.name for port in standard.source.outputs]
    with source.reference() as runner:
        forgetful = by_call(runner.once(feeds, names) for feeds in case.calls)
    dropped, carried = standard.oracle.alike(case, outputs, forgetful), {state.variable for state in paired.state}
    variables = [state["input"].removesuffix(":0") for state in source.states]
    if not dropped and carried.issuperset(variables):
        return None  # it carries its state, and updates it wrongly
    return of_file.lost_state(variables, dropped).but(
        layer=weight_layer(source, source.states[0]["input"]) if source.states else None,
        ops=tuple(dict.fromkeys(state["writer"] for state in source.states)),
    )


def _swapped(paired: Paired, side: str, a: str, b: str) -> Paired:
    own = getattr(paired, side)
    ports = {link.source.name: link.source for link in own.links}
    other = {a: ports[b], b: ports[a]}
    links = [dataclasses.replace(link, source=other.get(link.source.name, link.source)) for link in own.links]
    return dataclasses.replace(paired, **{side: dataclasses.replace(own, links=links)})


def _candidates(standard: Standard, paired: Paired, case: Case, outputs: Outputs) -> Iterator[tuple[str, str, str]]:
    for a, b in itertools.combinations([link.source.name for link in paired.outputs.links][:MAX_OUTPUTS], 2):
        if not wrong_outputs(standard, paired, case, {**outputs, a: outputs[b], b: outputs[a]}):
            yield "outputs", a, b
    for first, second in itertools.combinations(paired.inputs.links[:MAX_INPUTS], 2):
        x, y = case.feeds[first.source.name], case.feeds[second.source.name]
        readers = {node for link in (first, second) for node in paired.file.graph.consumers.get(link.onnx.name, ())}
        # Two inputs that meet in one node are that node's operands, which is the sharper thing to say.
        if (x.shape, x.dtype) == (y.shape, y.dtype) and len(readers) > 1:
            yield "inputs", first.source.name, second.source.name


def swapped_ports(standard: Standard, paired: Paired, case: Case, outputs: Outputs, engine: Engine) -> Finding | None:
    graph = paired.file.graph
    for side, a, b in _candidates(standard, paired, case, outputs):
        swapped = _swapped(paired, side, a, b)
        try:
            with cure.plain_runner(swapped, engine) as runner:
                if wrong_outputs(standard, paired, case, swapped.run_case(runner, case)):
                    continue
        except Stopped:
            continue
        if (found := cure.by_editing(standard, swapped, case, engine)).whole:
            theirs = [link.onnx.name for link in getattr(paired, side).links if link.source.name in (a, b)]
            nodes = [
                n for t in theirs for n in (graph.consumers.get(t, ()) if side == "inputs" else [graph.producer[t]])
            ]
            finding = found.stated(of_file.swapped_ports(side, a, b), "swapping them back")
            return finding.but(nodes=tuple(node.name for node in nodes), ops=tuple({node.op: 0 for node in nodes}))
    return None
