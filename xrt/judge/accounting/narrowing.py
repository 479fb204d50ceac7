"""Find the one node at fault in a region where another converter has also written other nodes in its own way."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from xrt.core.tensors import Array
from xrt.formats.onnx.edits import with_node
from xrt.formats.onnx.model import OnnxModel
from xrt.graphs.graph import Node
from xrt.judge.accounting.agreement import excess
from xrt.judge.accounting.describe import Description, contrasted, describe, differing_nodes
from xrt.judge.accounting.regions import APPROXIMATION, Difference
from xrt.judge.accounting.sides import Side

# Each exchange loads the region again.
MAX_EXCHANGES = 12


def _exchanged(source: Side, ours: Node, file: Side, theirs: Node, part: OnnxModel) -> OnnxModel | None:
    """The region with the source's op, attributes and constants in that node, on the file's other operands."""
    given = [name for name in theirs.inputs if name and not file.is_constant(name)]
    slots = {slot: source.constant(name) for slot, name in enumerate(ours.inputs) if name}
    if ours.bodies or theirs.bodies or sum(value is None for value in slots.values()) != len(given):
        return None
    types = {slot: value.dtype for slot, name in enumerate(theirs.inputs) if (value := file.constant(name)) is not None}
    free, operands = iter(given), dict[int, str | Array]()
    for slot, value in slots.items():
        if value is None:
            operands[slot] = next(free)
        else:
            operands[slot] = value.astype(types.get(slot, value.dtype)) if ours.op == theirs.op else value
    return with_node(part, theirs.name, source.proto(ours), operands)


def _mending(difference: Difference, source: Side) -> Iterator[tuple[Node, Node]]:
    region = difference.region
    file, fetch = region.probes.file, region.end.file
    part = file.cut([fetch], region.for_file(region.space.example))
    trials = [region.for_file(showing.trial.feeds) for showing in difference.shown]
    pairs = itertools.product(*differing_nodes(region))
    alike = (pair for pair in pairs if pair[0].op == pair[1].op or len(pair[0].inputs) == len(pair[1].inputs))
    likely = sorted(alike, key=lambda pair: (pair[0].op != pair[1].op, pair[1].outputs[0] not in file.data))
    models = ((a, b, model) for a, b in likely if (model := _exchanged(source, a, file, b, part)))
    for ours, theirs, model in itertools.islice(models, MAX_EXCHANGES):
        results = region.probes.engine(model, trials, [fetch])
        if all(
            excess((result or {}).get(fetch), showing.wanted, APPROXIMATION, showing.trial.is_special) <= 1
            for result, showing in zip(results, difference.shown)
        ):
            yield ours, theirs


def narrowed(difference: Difference) -> Description:
    """One node alone is named only if the source's in its place makes the region agree wherever it differed."""
    region, source = difference.region, difference.region.probes.source
    if isinstance(source, Side) and max(map(len, differing_nodes(region))) > 1:
        for ours, theirs in _mending(difference, source):
            return contrasted(source, [ours], region.probes.file, [theirs])
    return describe(region)
