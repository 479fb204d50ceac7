"""Locate a file's faults against the source's own tensors, when there is no right counterpart to hold it against."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

from xrt.core import targets
from xrt.core.cases import Case
from xrt.core.errors import Stopped
from xrt.core.findings import Notes, of_file, of_run
from xrt.core.report import Culprit, DepthPoint, Finding
from xrt.core.tensors import Array, Tensors
from xrt.core.wording import listed
from xrt.diagnose import repro
from xrt.diagnose.excerpt import Excerpt, excerpt
from xrt.diagnose.locate import Locator, Region
from xrt.diagnose.taps import opened, step, tap_flat
from xrt.diagnose.trail import Place, layer_of, place, trail
from xrt.diagnose.whole import wrong_outputs
from xrt.diagnose.witnesses import REFERENCE, Hearing, Ruling, runtimes_beside
from xrt.formats.onnx.model import OnnxModel
from xrt.formats.onnx.unroll import origin
from xrt.formats.paired import Paired
from xrt.graphs.align import Aligner, Taps
from xrt.graphs.graph import IDENTITIES, REARRANGEMENTS, Node
from xrt.judge.standard import Outcome
from xrt.sources.subject import Subject
from xrt.workers.stepping import Engine

MAX_FAULTS = 5
# Aligning a mended run a second time only serves the depth chart, so it is skipped for runs larger than this.
CHART_ELEMENTS = 5_000_000
MAX_NAMED_NODES = 3


class _Search:
    """Each fault is bridged with the source's value before the next is looked for, so that errors do not cascade."""

    def __init__(self, outcome: Outcome, paired: Paired, case: Case, engine: Engine) -> None:
        self._outcome, self._paired, self._case, self._engine = outcome, paired, case, engine
        source, oracle = outcome.source, outcome.standard.oracle.in_unit(paired.unit)
        self._aligner = Aligner(tap_flat(source, source.first_feeds(case), oracle))
        self._feeds = paired.feeds(case.feeds)
        self._model = opened(paired.file, self._feeds).model
        self._differences = outcome.weights.differences if outcome.weights else []
        self._mended = {d.file: d.mended for d in self._differences if d.mended is not None}
        self._first: Locator | None = None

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

    def _has_gap(self, locator: Locator, region: Region, later: bool) -> bool:
        """A region with no nodes is a fault only if its tensor is wrong, and not just in the layout of a bridge."""
        if self._aligner.source.score(region.source_tensor, locator.taps.values.get(region.tensor), region.value) <= 1:
            return False
        return not later or bool(_working(region.source_nodes))

    def faults(self) -> Iterator[Finding]:
        only_weights, seen = self._weights_explain(), set[str]()
        while (wrong := self._wrong({})) and len(seen) < MAX_FAULTS:
            self._outcome.session.progress("locating the fault")
            locator = self._locator()
            self._first = self._first or locator
            region = locator.region(wrong)
            if origin(region.tensor) in seen:
                return  # the same fault, on a later pass of a loop
            if _is_lost(region) and not self._has_gap(locator, region, later=bool(seen)):
                return
            seen.add(origin(region.tensor))
            # A fault near the size of rounding fades in and out, and seems to start again at innocent nodes.
            if not only_weights or any(name in self._mended for node in region.nodes for name in node.inputs):
                yield self._described(locator, region)
            self._feeds = {**self._feeds, region.tensor: region.value}

    def _described(self, locator: Locator, region: Region) -> Finding:
        outcome, taps, paired = self._outcome, self._aligner.source, self._paired
        nodes, part = _suspects(locator, region), excerpt(locator, region)
        at = _place(outcome.source, taps, region, nodes)
        other = not _is_lost(region) and second_opinion(
            outcome, paired, part, region.value, lambda a, b: taps.score(region.source_tensor, a, b) <= 1, at
        )
        finding = at.of(other or _difference(outcome.source, region, nodes, at))
        allowed, target = taps.allowed(region.source_tensor, region.value), targets.stand_in()
        script = repro.for_onnx(outcome.standard, finding, target, part, region.value, allowed, paired, self._case)
        return finding.but(repro=script)

    def depth(self, faulty: Sequence[str | None], mended: OnnxModel | None = None) -> list[DepthPoint]:
        before = self._first or self._locator()
        self._model = opened(self._paired.file.over(mended), self._feeds).model if mended else self._model
        small = sum(value.size for value in before.taps.values.values()) <= CHART_ELEMENTS
        return _depth(self._outcome.source, before, self._locator() if small else before, self._aligner.source, faulty)


def export_faults(outcome: Outcome, paired: Paired, case: Case, engine: Engine) -> Iterator[Notes]:
    outcome.session.progress("aligning the ONNX tensors with the source's")
    search, layers = _Search(outcome, paired, case, engine), []
    for finding in search.faults():
        layers.append(finding.layer)
        yield Notes([finding])
    if layers:
        yield Notes(depth=search.depth(layers))


def depth_of(
    outcome: Outcome, paired: Paired, case: Case, faulty: Sequence[str | None], mended: OnnxModel | None
) -> list[DepthPoint]:
    """The chart for faults that were located by other means."""
    with contextlib.suppress(Stopped):  # some op cannot be stepped
        return _Search(outcome, paired, case, "plain").depth(faulty, mended)
    return []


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


def _suspects(locator: Locator, region: Region) -> list[Node]:
    graph = locator.graph
    working = [n for n in region.nodes if n.op not in IDENTITIES and not graph.varying.isdisjoint(n.outputs)]
    if not working and (copy := graph.producer.get(region.tensor)) and copy.op in IDENTITIES:
        return [copy]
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


def _ruling(outcome: Outcome, hearing: Hearing, value: Array) -> Ruling:
    """The plain kernels differ from the source here. Either the file is wrong, or they are."""
    own = targets.stand_in()
    if hearing.result(own) is None or hearing.same(hearing.result(own), value):
        return Ruling(Culprit.EXPORT)
    if right := hearing.giving(value, own):
        return hearing.rule(own, right[0], sourced=True)
    heard = any(hearing.result(witness) is not None for witness in (*runtimes_beside(outcome, own), REFERENCE))
    return Ruling(Culprit.EXPORT if heard else Culprit.UNKNOWN)


def second_opinion(
    outcome: Outcome,
    paired: Paired,
    part: Excerpt,
    value: Array,
    same: Callable[[Array | None, Array], bool],
    at: Place,
) -> Finding | None:
    """A finding against someone else, if the file is not shown to be wrong. `value` is the source's for the part."""
    hearing = Hearing(outcome, paired.file.over(part.model), part.feeds, same)
    ruling, name = _ruling(outcome, hearing, value), targets.stand_in().runtime.title
    nodes = _working(part.model.graph.nodes)
    if ruling.culprit is Culprit.EXPORT:
        return None
    if ruling.wrong is None:
        return of_run.file_or_runtime(name, [node.op for node in nodes]).but(why=ruling.why)
    finding = of_run.kernel_differs_from_source(
        name, [node.op for node in nodes], place(at.layer, nodes), ruling.culprit
    )
    return finding.but(why=ruling.why)
