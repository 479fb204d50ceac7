"""Explain a wrong file by the places where it differs from its counterpart."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from xrt.core import targets
from xrt.core.cases import Case
from xrt.core.errors import Stopped
from xrt.core.findings import Notes, of_file, with_evidence
from xrt.core.report import Diagram, Finding
from xrt.core.wording import counted
from xrt.diagnose import cure, exports, repro
from xrt.diagnose.diagram import around
from xrt.diagnose.excerpt import Excerpt
from xrt.diagnose.faults import fault_of
from xrt.diagnose.taps import step
from xrt.diagnose.trail import Place, layer_near, layer_of, mended_op, place, source_ops, trail
from xrt.diagnose.whole import wrong_outputs
from xrt.formats.onnx.cut import cut
from xrt.formats.onnx.edits import grafted
from xrt.formats.onnx.model import OnnxModel
from xrt.formats.paired import Paired
from xrt.judge.accounting import account
from xrt.judge.accounting.agreement import allowance, excess
from xrt.judge.accounting.sides import Side
from xrt.judge.standard import Outcome
from xrt.workers.threads import begun

# Each repro is run before it is offered, which takes about a second.
MAX_REPROS = 3


def _is_wrong(outcome: Outcome, paired: Paired, case: Case) -> bool:
    try:
        with paired.file.reference() as runner:
            return bool(wrong_outputs(outcome.standard, paired, case, paired.run_case(runner, case)))
    except Stopped:
        return True


def located(outcome: Outcome, found: account.Place) -> Place:
    """By the counterpart's names, which keep the source's layers whatever the file has done with its own."""
    said, source, probes = found.description, outcome.source, found.difference.region.probes
    near = [(probes.source.graph, node) for node in said.source_nodes] + [(probes.file.graph, n) for n in said.nodes]
    layer = next(filter(None, (layer_near(source, graph, node) for graph, node in near)), None)
    ops = [node.op for _, node in near] + source_ops(source, said.source_nodes)
    where = trail(source, *near[0], layer) if near else None
    names = tuple(node.name for node in said.nodes)
    # A name that the fresh export made up is in neither of the user's graphs.
    named = [node for node in said.source_nodes if node.name in source.graph.by_name] or said.nodes
    return Place(layer, names, tuple(dict.fromkeys(ops)), where, place(layer, named))


def _plain(outcome: Outcome, found: account.Place, at: Place) -> Finding:
    said, region = found.description, found.difference.region
    ours, theirs = ([node.op for node in nodes] for nodes in (said.source_nodes, said.nodes))
    if ours != theirs and (op := mended_op(outcome.source, said.source_nodes)):
        return of_file.wrong_region(at.text, theirs, [op])
    if said.lacks:
        layers = [*dict.fromkeys(filter(None, (layer_of(outcome.source, node) for node in said.source_nodes)))]
        return of_file.lost_layers(layers) if len(layers) > 1 else of_file.lost_ops(at.text, ours)
    if said.misreads:
        return of_file.wrong_node(at.text, theirs[0], "reads the wrong tensor", False)
    if len(theirs) == 1 and not ours:
        return of_file.wrong_node(at.text, theirs[0], "is not in the source", False)
    single = len(ours) == len(theirs) == 1 and set(region.operands) == set(region.source_feeds.values())
    if single and (fault := fault_of(region.probes.source, said.source_nodes[0], region.probes.file, said.nodes[0])):
        return of_file.wrong_node(at.text, theirs[0], *fault)
    return of_file.wrong_region(at.text, theirs, ours)


def _finding(outcome: Outcome, found: account.Place, at: Place) -> Finding:
    finding, text = of_file.shown_when(at.of(_plain(outcome, found, at)), found.condition), found.description.text
    if op := mended_op(outcome.source, found.description.source_nodes):
        text = f"with its {op} written in ONNX, {text}"
    said, region = found.description, found.difference.region
    diagram = Diagram(
        source=around(region.probes.source.graph, said.source_nodes, region.end.source),
        file=around(region.probes.file.graph, () if said.lacks else said.nodes, region.end.file),
    )
    return with_evidence(finding, difference=text).but(why=text, case=found.case and found.case.name, diagram=diagram)


def _with_repro(outcome: Outcome, paired: Paired, found: account.Place, finding: Finding, at: Place) -> Finding:
    """The region alone where it shows there, unless another runtime shows that the plain kernels are what is wrong."""
    region, case, standard, target = found.difference.region, found.case, outcome.standard, targets.stand_in()
    assert found.witness and case
    showing, fetch = found.witness.showing, region.end.file
    feeds, allowed, model = region.for_file(showing.trial.feeds), allowance(showing.wanted), region.probes.file.model
    if not region.theirs and (maker := model.graph.producer.get(fetch)):  # a gap: the node before it stands for it
        read = [name for name in maker.inputs if name and name not in model.graph.constants]
        feeds = step(paired.file, model, paired.feeds(case.feeds), read)
    part = Excerpt(cut(model, feeds, [fetch], {fetch: showing.wanted}), feeds)
    if region.theirs and showing.actual is not None:
        if other := exports.second_opinion(outcome, paired, part, showing.wanted, lambda a, b: excess(a, b) <= 1, at):
            finding = at.of(other)
    if len(case.calls) > 1 or showing.actual is None:
        return finding.but(repro=repro.for_calls(standard, paired, case, finding, target))
    limits = np.full(showing.wanted.shape, allowed * (showing.wanted.dtype.kind == "f"))
    return finding.but(repro=repro.for_onnx(standard, finding, target, part, showing.wanted, limits, paired, case))


def _mended(found: account.Account) -> OnnxModel | None:
    """The file with the counterpart's nodes at each place, if they fit as they are."""
    regions = [each.difference.region for each in found.places]
    source, model = regions[0].probes.source, regions[0].probes.file.model
    if not isinstance(source, Side) or source.model.opset != model.opset:
        return None
    for region in regions:
        theirs = {link.source: link.file for link in (*found.links, *region.file_feeds) if link.axes is None}
        if region.end.axes is not None or not theirs.keys() >= set(region.source_feeds.values()):
            return None
        part = source.cut([region.end.source], region.for_source(region.space.example))
        model = grafted(model, part, {name: theirs[own] for name, own in region.source_feeds.items()}, region.end.file)
    return model


def _with_cure(outcome: Outcome, mended: Paired, case: Case, findings: list[Finding], edits: int) -> list[Finding]:
    found = cure.by_editing(outcome.standard, mended, case, "plain")
    if not found.whole:
        return findings
    found = dataclasses.replace(found, file=repro.keep_cured(outcome.session, mended.file.model))
    others = f", with {counted(edits - 1, 'other edit')}," * (edits > 1)
    remedy = f"putting the source's nodes here{others}"
    return [found.stated(f, f"{f.why}; {remedy}") if "difference" in f.evidence else f for f in findings]


def _failing(outcome: Outcome, paired: Paired, places: Sequence[account.Place], case: Case) -> Iterator[account.Place]:
    """A witness may be within rounding of the source, and with --only-inputs it is no case at all."""
    for each in places:
        if each.case and _is_wrong(outcome, paired, each.case):
            yield each
        elif shown := each.on(case):
            yield shown


def _kinds(
    outcome: Outcome, shown: Sequence[account.Place], every: Sequence[account.Place]
) -> dict[account.Place, Place]:
    """The first of each difference in a layer, with the nodes of all: an unrolled loop repeats its fault."""
    ats = {each.difference: located(outcome, each) for each in every}

    def kind(each: account.Place) -> tuple[str | None, bool | str]:
        return ats[each.difference].layer, each.description.misreads or each.description.text

    found: dict[account.Place, Place] = {}
    for each in shown:
        if kind(each) not in map(kind, found):
            alike = [other for other in every if kind(other) == kind(each)]
            nodes = dict.fromkeys(node.name for other in (each, *alike) for node in other.description.nodes)
            found[each] = dataclasses.replace(ats[each.difference], nodes=tuple(nodes))
    return found


def accounted_faults(outcome: Outcome, paired: Paired, case: Case) -> Iterator[Notes]:
    """Nothing, unless the counterpart is right on the failing case and some place has a witness that fails."""
    found = outcome.account
    if not found or paired is not outcome.paired or (found.counterpart and _is_wrong(outcome, found.counterpart, case)):
        return
    places = list(_failing(outcome, paired, found.places, case))
    if not places:
        return
    places.sort(key=lambda each: bool(each.case and each.case.extreme))
    ats = _kinds(outcome, places, found.places)
    findings = [_finding(outcome, each, at) for each, at in ats.items()]
    model, layers = _mended(found), [finding.layer for finding in findings]
    chart = functools.partial(exports.depth_of, outcome, paired, case, layers, model)
    with begun(outcome.session.workers, chart, now=not outcome.is_heavy) as depth:
        try:
            for index, (each, at) in enumerate(list(ats.items())[:MAX_REPROS]):
                findings[index] = _with_repro(outcome, paired, each, findings[index], at)
            if model:
                findings = _with_cure(outcome, paired.over(model), case, findings, len(found.places))
        finally:  # running out of time keeps what is known
            yield Notes(findings)
        yield Notes(depth=depth())
