"""Clear a difference that has no witness, where it can be shown never to reach an output."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from xrt.graphs.graph import names
from xrt.judge.accounting.links import Link
from xrt.judge.accounting.operands import Trial
from xrt.judge.accounting.pairs import Pairs, behind
from xrt.judge.accounting.regions import Difference, Region, Showing
from xrt.judge.accounting.witness import Search

# How many paired tensors later, and how many nodes earlier, the two sides may make up for a difference.
MAX_LATER, MAX_EARLIER = 4, 3
# These hide most differences and pass on a few, so agreement behind them is luck.
DECISIONS = names(
    "ArgMax ArgMin TopK Greater GreaterOrEqual Less LessOrEqual Equal Round Floor Ceil Sign ReduceMax ReduceMin"
)


def _out_of_reach(showing: Showing, search: Search) -> bool:
    """Operands of other sizes are an estimate. The model's own, at and beyond that size, are the truth."""
    if showing.trial.size is None or showing.trial.operands:
        return False
    size, value = showing.trial.size
    trials = list(search.sized(size, (value, value + 1, 2 * value + 1, 4 * value)))
    return len(trials) > 2 and not any(map(search.differs, trials))


def _later(pairs: Pairs, region: Region) -> Iterator[tuple[Link, set[str]]]:
    """Paired tensors through which all of the region's result passes, each with the pairs on the way."""
    graph = pairs.file.graph
    outputs = {pairs.file.original(link.file) for link in region.probes.interface.ends}
    live, passed, waiting = {region.end.file}, {region.end.source}, graph.descendants([region.end.file])
    for index, node in enumerate(waiting):
        if node.op in DECISIONS or not outputs.isdisjoint(live):
            return
        read = {name for later in waiting[index + 1 :] for name in later.inputs} | outputs
        live = (live | set(node.outputs)) & read
        if len(live) == 1 and (link := pairs.links.get(next(iter(live)))):
            yield link, set(passed)
        passed.update(pairs.links[name].source for name in node.outputs if name in pairs.links)


def agrees(wider: Region, shown: Sequence[Showing]) -> bool:
    example = wider.space.example
    again = [
        Trial({name: showing.trial.feeds.get(name, array) for name, array in example.items()}) for showing in shown
    ]
    return not any(wider.differing(again)) and not wider.test()


def _heals(pairs: Pairs, region: Region, shown: Sequence[Showing], inside: set[str]) -> bool:
    inside = inside | {name for node in region.ours for name in node.outputs}
    later = itertools.islice(_later(pairs, region), MAX_LATER)
    return any(agrees(pairs.region(region.probes, end, {*inside, *passed, end.source}), shown) for end, passed in later)


def is_cleared(difference: Difference, pairs: Pairs, search: Search) -> bool:
    region = difference.region
    shown = [showing for showing in difference.shown if not _out_of_reach(showing, search)]
    if not shown or _heals(pairs, region, shown, set()):
        return True
    # No range says that a remainder is small, so whole-number arithmetic before the region is taken inside it.
    graph, taps = pairs.source.graph, region.probes.taps[0]
    earlier = [*region.operands, *(name for operand in region.operands for name in behind(graph, operand, MAX_EARLIER))]
    inside = {name for name in earlier if name in graph.producer and name in taps and taps[name].dtype.kind in "iu"}
    inside |= {region.end.source} if region.ours else set()
    tied = pairs.region(region.probes, region.end, inside, MAX_EARLIER)
    return tied.operands != region.operands and (not (again := tied.test()) or _heals(pairs, tied, again, inside))
