"""Explain an ONNX file that computes something else than its source, even on plain kernels."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from xrt.core import targets
from xrt.core.cases import Case
from xrt.core.findings import Notes, of_file, of_run
from xrt.core.report import Culprit, DepthPoint, Finding
from xrt.core.tensors import Array, Tensors
from xrt.core.wording import counted, listed
from xrt.diagnose import cure, repro
from xrt.diagnose.cause import Excerpt, excerpt, find_cause
from xrt.diagnose.edits import Edit, lost_activations
from xrt.diagnose.locate import Locator, Region
from xrt.diagnose.taps import opened, step, tap_flat
from xrt.diagnose.trail import Place, layer_of, place, trail
from xrt.diagnose.whole import wrong_outputs
from xrt.diagnose.witnesses import REFERENCE, Hearing, Ruling, runtimes_beside
from xrt.formats.onnx.unroll import origin
from xrt.formats.paired import Paired
from xrt.graphs.align import Aligner, Taps
from xrt.graphs.graph import IDENTITIES, REARRANGEMENTS, Node
from xrt.judge.standard import Outcome
from xrt.judge.weights import WeightReport
from xrt.sources.subject import OnnxFile, Subject
from xrt.workers.stepping import Engine

MAX_FAULTS = 5
# Aligning a mended run a second time only serves the depth chart, so it is skipped for runs larger than this.
CHART_ELEMENTS = 5_000_000
MAX_NAMED_NODES = 3


@dataclass(frozen=True)
class _Fault:
    """`finding` says what the edit suggests, and `plain` only which nodes differ."""

    finding: Finding
    plain: Finding
    edit: Edit | None


class _Search:
    """Each fault is mended or bridged before the next is looked for, so that errors do not cascade."""

    def __init__(self, outcome: Outcome, paired: Paired, case: Case, engine: Engine) -> None:
        self._outcome, self._paired, self._case, self._engine = outcome, paired, case, engine
        source, oracle = outcome.source, outcome.standard.oracle.in_unit(paired.unit)
        self._aligner = Aligner(tap_flat(source, source.first_feeds(case), oracle))
        self._feeds = paired.feeds(case.feeds)
        self._model = opened(paired.file, self._feeds).model
        self._differences = outcome.weights.differences if outcome.weights else []
        self._mended = {d.file: d.mended for d in self._differences if d.mended is not None}
        self._first: Locator | None = None
        # Whether the case agrees, now that every fault is mended or bridged.
        self.complete = False

    def _wrong(self, more: Tensors) -> list[str]:
        results = step(self._paired.file, self._model, {**self._feeds, **more}, self._paired.fetches, self._engine)
        return wrong_outputs(self._outcome.standard, self._paired, self._case, self._paired.results(results))

    def _locator(self) -> Locator:
        return Locator(self._paired, self._aligner, self._model, self._feeds, self._engine)

    def _weights_explain(self) -> bool:
        """Whether putting back the weights that are known to be wrong leaves nothing to explain."""
        known = (
            {d.file for d in self._differences if d.certain} & self._mended.keys() & self._model.graph.constants.keys()
        )
        mended = {name: self._mended[name].astype(self._model.weight(name).dtype) for name in known}
        return bool(mended) and not self._paired.unit and not self._wrong(mended)

    def _edit(self, locator: Locator, region: Region) -> Edit | None:
        self._outcome.session.progress("testing causes")
        taps, maker = self._aligner.source, locator.graph.producer.get(region.tensor)
        if not _is_lost(region):
            return find_cause(locator, region, self._outcome.source, taps, self._mended)
        ops = [node.op for node in region.source_nodes if node.op not in IDENTITIES]
        for edit in lost_activations(maker, region.tensor, ops) if maker and len(ops) == 1 else ():
            results = locator.run(edit.applied(self._model), self._feeds, [region.tensor])
            if results and taps.score(region.source_tensor, results[region.tensor], region.value) <= 1:
                return edit
        return find_cause(locator, region, self._outcome.source, taps, self._mended) if region.nodes else None

    def faults(self) -> Iterator[_Fault]:
        only_weights, seen = self._weights_explain(), set[str]()
        while (wrong := self._wrong({})) and len(seen) < MAX_FAULTS:
            self._outcome.session.progress("locating the fault")
            locator = self._locator()
            self._first = self._first or locator
            region = locator.region(wrong)
            if origin(region.tensor) in seen:
                return  # the same fault, on a later pass of a loop
            seen.add(origin(region.tensor))
            edit = self._edit(locator, region)
            # A fault near the size of rounding fades in and out, and seems to start again at innocent nodes.
            if not only_weights or any(name in self._mended for node in region.nodes for name in node.inputs):
                yield self._described(locator, region, edit)
            if edit:
                self._model = edit.applied(self._model)
            else:
                self._feeds = {**self._feeds, region.tensor: region.value}
        self.complete = not wrong

    def _described(self, locator: Locator, region: Region, edit: Edit | None) -> _Fault:
        outcome, taps, lost = self._outcome, self._aligner.source, _is_lost(region)
        nodes = _suspects(locator, region, None if lost else edit)
        at = _place(outcome.source, taps, region, nodes)
        plain = finding = _difference(outcome.source, region, nodes, at)
        if edit and not lost:
            finding = of_file.wrong_node(at.text, nodes[0].op, edit.fault, bool(edit.weight))
        outside = edit is not None and not lost and all(node.name != edit.node for node in region.nodes)
        part = excerpt(locator, region, wide=outside)
        if not lost and (
            other := _second_opinion(outcome, self._paired.file.over(part.model), part, region, taps, at, edit)
        ):
            plain, finding, edit = other, other, None
        part, value = _one_row(locator, part, region, None if lost else edit, taps)
        allowed = taps.allowed(region.source_tensor, value)
        script = repro.for_onnx(
            outcome.standard, at.of(plain), targets.stand_in(), part, value, allowed, self._paired, self._case
        )
        return _Fault(at.of(finding).but(repro=script), at.of(plain).but(repro=script), edit)

    def depth(self, faulty: Sequence[str | None]) -> list[DepthPoint]:
        if self._first is None:
            return []
        small = sum(value.size for value in self._first.taps.values.values()) <= CHART_ELEMENTS
        return _depth(
            self._outcome.source, self._first, self._locator() if small else self._first, self._aligner.source, faulty
        )


def export_faults(outcome: Outcome, paired: Paired, case: Case, engine: Engine) -> Iterator[Notes]:
    outcome.session.progress("aligning the ONNX tensors with the source's")
    search, faults, findings = _Search(outcome, paired, case, engine), [], None
    try:
        for fault in search.faults():
            faults.append(fault)
        findings = _with_cures(outcome, paired, case, engine, faults, search.complete)
    finally:  # running out of time keeps what is known
        yield Notes(findings or [fault.plain for fault in faults])
    yield Notes(depth=search.depth([fault.finding.layer for fault in faults]))


def _with_cures(
    outcome: Outcome, paired: Paired, case: Case, engine: Engine, faults: Sequence[_Fault], complete: bool
) -> list[Finding]:
    """The edits are put to the whole file together. Those that fail on another case were a coincidence of this one."""
    edits, model = [fault.edit for fault in faults if fault.edit], paired.file.model
    if not complete or len(edits) < len(faults) or not edits:
        return [cure.Cure(case.name).stated(f.finding, f.edit.remedy) if f.edit else f.finding for f in faults]
    for edit in edits:
        model = edit.applied(model)
    found = cure.by_editing(outcome.standard, paired.over(model), case, engine)
    if not found.whole:
        return [found.stated(fault.plain, edit.remedy) for fault, edit in zip(faults, edits)]
    found = dataclasses.replace(found, file=repro.keep_cured(outcome.session, model))
    others = f", with {counted(len(edits) - 1, 'other edit')}," * (len(edits) > 1)
    stated = [found.stated(fault.finding, edit.remedy + others) for fault, edit in zip(faults, edits)]
    return [f.but(why=f"{f.why}{_weights_match(outcome.weights) * (not e.weight)}") for f, e in zip(stated, edits)]


def _weights_match(report: WeightReport | None) -> str:
    intact = report and not report.unmatched and all(d.kind == "scaled" for d in report.differences)
    return f"; all {len(report.matched)} weights match" if report and intact and len(report.matched) > 1 else ""


def _is_lost(region: Region) -> bool:
    return all(node.op in IDENTITIES for node in region.nodes)


def _depth(
    source: Subject, before: Locator, after: Locator, taps: Taps, faulty: Sequence[str | None]
) -> list[DepthPoint]:
    """The mended run shows which tensors are pairs; the scores are those of the file as it is."""
    scores: dict[str, float] = {}
    for name in (name for node in before.graph.nodes for name in node.outputs if name in before.taps.values):
        for match in before.matches.get(name, ())[:1] or after.matches.get(name, ())[-1:]:
            maker = taps.graph.producer.get(match.source)
            if maker and (layer := layer_of(source, maker)):
                scores[layer] = taps.score(
                    match.source, before.taps.values[name], match.layout(taps.values[match.source])
                )
    scores.update({layer: float("inf") for layer in filter(None, faulty) if scores.get(layer, 0) <= 1})
    return [DepthPoint(layer=layer, score=score, faulty=layer in faulty) for layer, score in scores.items()]


def _suspects(locator: Locator, region: Region, edit: Edit | None) -> list[Node]:
    graph = locator.graph
    if edit:
        return [graph.by_name[edit.node]]
    working = [n for n in region.nodes if n.op not in IDENTITIES and not graph.varying.isdisjoint(n.outputs)]
    if not working:  # an op was lost: name the node before the gap or, at an input, the one after it
        before = graph.source_of(region.tensor, IDENTITIES | {"Transpose"}) or graph.source_of(region.tensor)
        return [before] if before else list(region.nodes[-1:]) or graph.consumers.get(region.tensor, [])[:1]
    arithmetic = [node for node in working if node.op not in REARRANGEMENTS]
    return arithmetic if arithmetic and len(working) > MAX_NAMED_NODES else working


def _working(nodes: Sequence[Node]) -> list[Node]:
    return [node for node in nodes if node.op not in IDENTITIES]


def _place(source: Subject, taps: Taps, region: Region, nodes: Sequence[Node]) -> Place:
    ours, maker = _working(region.source_nodes), taps.graph.source_of(region.source_tensor)
    layers = [layer for node in ours if (layer := layer_of(source, node))]
    named = layer_of(source, nodes[0]) if nodes and not _is_lost(region) else None
    layer = named if named in layers else layers[0] if layers else layer_of(source, maker) if maker else None
    names, ops = (origin(node.name) for node in nodes), (node.op for node in (*ours, *nodes))
    where = trail(source, taps.graph, next(iter(ours), maker), layer)
    return Place(layer, (*dict.fromkeys(names),), (*dict.fromkeys(ops),), where, place(layer, ours or nodes))


def _difference(source: Subject, region: Region, nodes: Sequence[Node], at: Place) -> Finding:
    ours = _working(region.source_nodes)
    ops, layers = [node.op for node in ours], [*dict.fromkeys(filter(None, (layer_of(source, node) for node in ours)))]
    if not _is_lost(region):
        return of_file.wrong_region(at.text, [node.op for node in nodes], ops)
    if not ours:
        return of_file.misplaced_values(origin(region.tensor))
    finding = of_file.lost_layers(layers) if len(layers) > 1 else of_file.lost_ops(at.text, ops)
    return finding.but(why=f"{origin(region.tensor)} holds the source's values from before its {listed(ops, 5)}")


def _ruling(outcome: Outcome, hearing: Hearing, value: Array, edited: bool) -> Ruling:
    """The plain kernels differ from the source here. Either the file is wrong, or they are."""
    own = targets.stand_in()
    if hearing.result(own) is None or hearing.same(hearing.result(own), value):
        return Ruling(Culprit.EXPORT)
    if right := hearing.giving(value, own):
        return hearing.rule(own, right[0], sourced=True)
    heard = any(hearing.result(witness) is not None for witness in (*runtimes_beside(outcome, own), REFERENCE))
    return Ruling(Culprit.EXPORT if heard or edited else Culprit.UNKNOWN)


def _second_opinion(
    outcome: Outcome, file: OnnxFile, part: Excerpt, region: Region, taps: Taps, at: Place, edit: Edit | None
) -> Finding | None:
    """A finding against someone else, if the file is not shown to be wrong. An edit can cure a wrong kernel too."""
    hearing = Hearing(outcome, file, part.feeds, lambda a, b: taps.score(region.source_tensor, a, b) <= 1)
    ruling, name = _ruling(outcome, hearing, region.value, edit is not None), targets.stand_in().runtime.title
    nodes = _working(part.model.graph.nodes)
    if ruling.culprit is Culprit.EXPORT:
        return None
    if ruling.wrong is None:
        return of_run.file_or_runtime(name, [node.op for node in nodes]).but(why=ruling.why)
    finding = of_run.kernel_differs_from_source(
        name, [node.op for node in nodes], place(at.layer, nodes), ruling.culprit
    )
    return finding.but(why=ruling.why)


def _one_row(locator: Locator, part: Excerpt, region: Region, edit: Edit | None, taps: Taps) -> tuple[Excerpt, Array]:
    """Keep one row of the batch, if the fault shows on it and its mending still holds there."""
    rows = len(region.value) if region.value.ndim else 1
    if not edit or rows == 1 or any(array.shape[:1] != (rows,) for array in part.feeds.values()):
        return part, region.value
    for row in range(min(rows, 4)):
        feeds: Tensors = {name: array[row : row + 1] for name, array in part.feeds.items()}
        value = region.value[row : row + 1]
        results = [locator.run(model, feeds, [region.tensor]) for model in (part.model, edit.applied(part.model))]
        scores = [taps.score(region.source_tensor, result[region.tensor], value) for result in results if result]
        if len(scores) == 2 and scores[0] > 1 >= scores[1]:
            model = part.model.edited()
            for declared in model.proto.graph.input:
                declared.type.tensor_type.shape.dim[0].dim_value = 1
            return dataclasses.replace(part, model=model, feeds=feeds), value
    return part, region.value
