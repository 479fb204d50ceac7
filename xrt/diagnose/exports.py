"""Explain an ONNX file that computes something else than its source, even on plain kernels."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from xrt.core.cases import Case, by_call, output_of
from xrt.core.errors import Stopped
from xrt.core.report import Culprit, DepthPoint, Finding, Kind, Severity
from xrt.core.targets import ORT_NOOPT, TRACT
from xrt.core.tensors import Tensors
from xrt.core.wording import listed
from xrt.diagnose import repro
from xrt.diagnose.cause import Excerpt, excerpt, find_cause
from xrt.diagnose.locate import Locator, Region
from xrt.diagnose.taps import opened, step, tap_flat
from xrt.diagnose.trail import layer_of, place, trail
from xrt.diagnose.witnesses import REFERENCE, Hearing
from xrt.formats.onnx.edits import Edit
from xrt.formats.onnx.model import OnnxModel
from xrt.formats.onnx.unroll import origin
from xrt.formats.paired import Paired
from xrt.graphs.align import Aligner, Taps
from xrt.graphs.graph import IDENTITIES, REARRANGEMENTS, Node
from xrt.judge.lab import Lab
from xrt.judge.oracle import Outputs
from xrt.judge.weighing import weight_layer
from xrt.sources.subject import OnnxFile

MAX_FAULTS = 5
# Aligning a mended run a second time only serves the depth chart, so it is skipped for runs larger than this.
CHART_ELEMENTS = 5_000_000
MAX_NAMED_NODES = 3


def _finding(message: str, kind: Kind = Kind.MISMATCH, **details: object) -> Finding:
    fields = {"severity": Severity.ERROR, "kind": kind, "culprit": Culprit.EXPORT, "message": message, **details}
    return Finding.model_validate(fields)


def _wrong(lab: Lab, case: Case, outputs: Outputs) -> list[str]:
    oracle = lab.oracle_in(lab.unit)
    return [key for key, found in oracle.compare(case, outputs, 2).items() if not found.agrees]


def state_fault(lab: Lab, case: Case, outputs: Outputs) -> Finding | None:
    """Right on the first call and wrong after it."""
    wrong = _wrong(lab, case, outputs)
    if len(case.calls) == 1 or any(key == output_of(key) for key in wrong):
        return None
    source, names = lab.source, [port.name for port in lab.source.outputs]
    with source.reference() as runner:
        forgetful = by_call(runner.once(feeds, names) for feeds in case.calls)
    dropped = lab.oracle.alike(case, outputs, forgetful)
    variables = listed((state["input"].removesuffix(":0") for state in source.states), 3) or "its state"
    verb = "drops the updates to" if dropped else "does not carry"
    return _finding(
        f"The export {verb} {variables}, so every call after the first is wrong.",
        Kind.STATE,
        layer=weight_layer(source, source.states[0]["input"]) if source.states else None,
        ops=tuple(dict.fromkeys(state["writer"] for state in source.states)),
        why="resetting the source before each call reproduces the ONNX outputs" if dropped else None,
        next="export the state as inputs and outputs, and name them with --state OUTPUT=INPUT",
    )


def swapped_ports(lab: Lab, paired: Paired, case: Case, outputs: Outputs, **engine: object) -> Finding | None:
    def fits(results: Outputs) -> bool:
        return not _wrong(lab, case, results)

    ports, fetches = lab.source.outputs, [link.onnx.name for link in paired.outputs.links]
    for a, b in itertools.combinations([port.name for port in ports if port.name in outputs][:16], 2):
        if outputs[a].shape == outputs[b].shape and fits({**outputs, a: outputs[b], b: outputs[a]}):
            return _swap_finding(paired, "outputs", a, b)
    for a, b in itertools.combinations(list(case.feeds)[:8], 2):
        if (case.feeds[a].shape, case.feeds[a].dtype) == (case.feeds[b].shape, case.feeds[b].dtype):
            feeds = paired.feeds({**case.feeds, a: case.feeds[b], b: case.feeds[a]})
            readers = [
                paired.file.graph.consumers.get(k.onnx.name, []) for k in paired.inputs.links if k.source.name in (a, b)
            ]
            # Two inputs that meet in one node are that node's operands, which is the sharper thing to say.
            if len({id(node) for nodes in readers for node in nodes}) > 1:
                try:
                    if fits(paired.results(step(paired.file, paired.file.model, feeds, fetches, **engine))):
                        return _swap_finding(paired, "inputs", a, b)
                except Stopped:
                    continue
    return None


def _swap_finding(paired: Paired, side: str, a: str, b: str) -> Finding:
    graph = paired.file.graph
    theirs = [link.onnx.name for link in getattr(paired, side).links if link.source.name in (a, b)]
    nodes = (
        [graph.producer[name] for name in theirs]
        if side == "outputs"
        else [n for name in theirs for n in graph.consumers.get(name, ())]
    )
    return _finding(
        f"The {side} {a} and {b} are swapped.",
        nodes=tuple(node.name for node in nodes),
        ops=tuple(dict.fromkeys(node.op for node in nodes)),
        why="swapping them back restores agreement",
    )


def _weights_explain(lab: Lab, paired: Paired, case: Case, model: OnnxModel, feeds: Tensors, **engine: object) -> bool:
    """Whether putting back the weights that are known to be wrong leaves nothing to explain."""
    differences = lab.weights.differences if lab.weights and not lab.unit else ()
    mended = {
        d.file: d.mended.astype(model.weight(d.file).dtype)
        for d in differences
        if d.certain and d.mended is not None and d.file in model.graph.constants
    }
    if not mended:
        return False
    fetches = [link.onnx.name for link in paired.outputs.links]
    return not _wrong(lab, case, paired.results(step(paired.file, model, {**feeds, **mended}, fetches, **engine)))


def export_faults(lab: Lab, paired: Paired, case: Case, **engine: object) -> Iterator[Finding]:
    """Each fault is mended or bridged before the next is looked for, so that errors do not cascade."""
    lab.bench.progress("aligning the ONNX tensors with the source's")
    source, oracle = lab.source, lab.oracle_in(lab.unit)
    source_feeds = {**{state["input"]: state["initial"] for state in source.states}, **case.feeds}
    aligner = Aligner(tap_flat(source, source_feeds, oracle))
    feeds = paired.feeds(case.feeds)
    model, fetches = opened(paired.file, feeds).model, [link.onnx.name for link in paired.outputs.links]
    mended = {d.file: d.mended for d in lab.weights.differences if d.mended is not None} if lab.weights else {}
    only_weights = _weights_explain(lab, paired, case, model, feeds, **engine)
    first, seen = None, set()
    faulty: list[str | None] = []
    for _ in range(MAX_FAULTS + 1):
        wrong = _wrong(lab, case, paired.results(step(paired.file, model, feeds, fetches, **engine)))
        if not wrong or len(faulty) == MAX_FAULTS:
            break
        lab.bench.progress("locating the fault")
        locator = Locator(paired, aligner, model, feeds, **engine)
        first = first or locator
        region = locator.region(wrong)
        if origin(region.tensor) in seen:
            break  # the same fault, on a later pass of a loop
        seen.add(origin(region.tensor))
        lab.bench.progress("testing causes")
        edit = find_cause(locator, region, source, aligner.source, mended) if region.nodes else None
        # A fault near the size of rounding fades in and out, and seems to start again at innocent nodes.
        if not only_weights or any(name in mended for node in region.nodes for name in node.inputs):
            finding = _describe(lab, paired, case, locator, region, edit, aligner.source)
            faulty.append(finding.layer)
            yield finding
        if edit:
            model = edit.applied(model)
        else:
            feeds = {**feeds, region.tensor: region.value}
    if first and not lab.depth:
        small = sum(value.size for value in first.taps.values.values()) <= CHART_ELEMENTS
        lab.depth = _depth(
            lab, first, Locator(paired, aligner, model, feeds, **engine) if small else first, aligner.source, faulty
        )


def _depth(lab: Lab, before: Locator, after: Locator, taps: Taps, faulty: Sequence[str | None]) -> list[DepthPoint]:
    """The mended run shows which tensors are pairs; the scores are those of the file as it is."""
    scores: dict[str, float] = {}
    matches = {**after.matches, **before.matches}
    for node in before.graph.nodes:
        for name in node.outputs:
            for match in matches.get(name, ())[:1] if name in before.matches else matches.get(name, ())[-1:]:
                maker = taps.graph.producer.get(match.source)
                if maker and name in before.taps.values and (layer := layer_of(lab.source, maker)):
                    value = match.layout(taps.values[match.source])
                    scores[layer] = taps.score(match.source, before.taps.values[name], value)
    scores.update({layer: float("inf") for layer in faulty if layer and scores.get(layer, 0) <= 1})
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


def _describe(
    lab: Lab, paired: Paired, case: Case, locator: Locator, region: Region, edit: Edit | None, taps: Taps
) -> Finding:
    source, nodes = lab.source, _suspects(locator, region, edit)
    ours = [node for node in region.source_nodes if node.op not in IDENTITIES]
    lost = not any(node.op not in IDENTITIES for node in region.nodes)
    layers = [layer for node in ours if (layer := layer_of(source, node))]
    named = source.layers.of(origin(nodes[0].name)) if nodes else None
    maker = taps.graph.source_of(region.source_tensor)
    layer = (
        named if named in layers and not lost else layers[0] if layers else layer_of(source, maker) if maker else None
    )
    where, ops = place(layer, ours or nodes), listed((node.op for node in ours), 5)
    why = None
    if edit:
        message = f"In {where}, {nodes[0].op} {edit.fault}."
        why = f"{edit.remedy} restores agreement"
    elif lost and len(set(layers)) > 1:
        message = f"What the layers {listed(layers, 4)} compute is missing."
        why = f"putting their result into {origin(region.tensor)} restores agreement"
    elif lost and ours:
        message = f"{where[0].upper()}{where[1:]} lost its {ops}."
        why = f"applying the source's {ops} to {origin(region.tensor)} restores agreement"
    elif lost:
        message = f"{origin(region.tensor)} has the right values in the wrong shape, order or place."
    else:
        theirs = listed((node.op for node in nodes), 4)
        message = f"In {where}, the exported {theirs} does not compute the source's {ops or 'value'}."
    report = lab.weights
    if (
        why
        and not (edit and edit.weight)
        and report
        and len(report.matched) > 1
        and not report.unmatched
        and all(d.kind == "scaled" for d in report.differences)
    ):
        why += f"; all {len(report.matched)} weights match"
    part = excerpt(locator, region, wide=bool(edit) and edit.node not in {node.name for node in region.nodes})  # type: ignore[union-attr]
    finding = _finding(
        message,
        Kind.WEIGHTS if edit and edit.weight else Kind.MISMATCH,
        layer=layer,
        nodes=tuple(dict.fromkeys(origin(node.name) for node in nodes)),
        ops=tuple(dict.fromkeys([node.op for node in ours] + [node.op for node in nodes])),
        where=trail(source, taps.graph, ours[0] if ours else maker, layer),
        why=why,
    )
    if not edit and not lost:
        finding = _second_opinion(paired.file, finding, part, region, taps)
    part, value = _one_row(locator, part, region, edit, taps)
    allowed = taps.allowed(region.source_tensor, value)
    return finding.model_copy(
        update={"repro": repro.for_onnx(lab, finding, ORT_NOOPT, part, value, allowed, paired, case)}
    )


def _second_opinion(file: OnnxFile, finding: Finding, part: Excerpt, region: Region, taps: Taps) -> Finding:
    """With no edit to prove the file wrong, onnxruntime's kernel may be what is wrong."""
    hearing = Hearing(file, part.model, part.feeds, lambda a, b: taps.score(region.source_tensor, a, b) <= 1)
    own = hearing.result(ORT_NOOPT)
    if own is None:
        return finding
    others = [result for witness in (TRACT, REFERENCE) if (result := hearing.result(witness)) is not None]
    if any(hearing.same(result, own) for result in others) or hearing.ignored_attribute(TRACT):
        return finding
    ops = listed(node.op for node in part.model.graph.nodes if node.op not in IDENTITIES)
    if len(others) == 2 and all(hearing.same(result, region.value) for result in others):
        ignored = hearing.ignored_attribute(ORT_NOOPT)
        update = {
            "culprit": Culprit.ONNXRUNTIME,
            "message": f"onnxruntime's {ops} is wrong in {place(finding.layer, part.model.graph.nodes)}.",
            "why": f"it ignores {ignored}"
            if ignored
            else "tract and ONNX's reference implementation both give the source's values for these nodes",
        }
        return finding.model_copy(update=update)
    if others and not any(hearing.same(result, region.value) for result in others):
        return finding  # they differ among themselves, but none finds the source's values in this file
    message = f"onnxruntime's {ops} differs from the source, and no other runtime settles whether the file is right."
    return finding.model_copy(update={"culprit": Culprit.UNKNOWN, "message": message})


def _one_row(
    locator: Locator, part: Excerpt, region: Region, edit: Edit | None, taps: Taps
) -> tuple[Excerpt, np.ndarray]:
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
