"""Test what tf2onnx's rules and the mendings made against the TensorFlow ops that they stand for."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from xrt.core.errors import Stopped
from xrt.core.tensors import Tensors, largest
from xrt.formats.onnx.model import OnnxModel
from xrt.graphs.graph import REARRANGEMENTS, Graph, Node
from xrt.judge.accounting.account import Account, Place, settled
from xrt.judge.accounting.agreement import excess
from xrt.judge.accounting.clearing import DECISIONS, agrees
from xrt.judge.accounting.engine import Engine, Run
from xrt.judge.accounting.limits import limits_of, sizing
from xrt.judge.accounting.links import Link, by_value
from xrt.judge.accounting.operands import Limits, Space, Trial, shifted
from xrt.judge.accounting.probes import Interface, Probes
from xrt.judge.accounting.regions import Difference, Region, Showing
from xrt.judge.accounting.sides import Counterpart, Side, digest, value_key
from xrt.judge.accounting.translations import Translation, Translator, namesakes
from xrt.judge.accounting.witness import Accepts, Search
from xrt.sources.subject import Subject
from xrt.workers.runner import Runner
from xrt.workers.stepping import Stepper

# A region gets as many trials as cost this much, where an op costs its elements and as much again as `_CALL` of them.
_WORK, _CALL, _MIN_TRIALS = 2**20, 16_000, 4
# A loop's body is taken to run this often. TensorFlow steps through it slowly, so it never runs much more often.
_PASSES, _MAX_PASSES = 16, 64
# onnxruntime shares out the work on a tensor of this size. No trial but a crowd is much larger.
_THREADED = 2**16
# Floats stay within this many times their example. Further out, TensorFlow's own kernels give way.
_REACH = 1000
# An operand's precondition may be met this many translations earlier.
_MAX_EARLIER = 4
# Two libraries' kernels differ by more than two graphs in one runtime do: by up to 2 allowances at a length of 300.
_MARGIN, _LONG = 16, 500


class TensorFlowGraph(Counterpart):
    """`steps` is the source, loaded to run one op at a time."""

    def __init__(self, source: Subject, steps: Runner) -> None:
        super().__init__(source.graph, source.inputs)
        self._steps = steps

    def part(self, engine: Engine, fetches: Sequence[str], fed: Tensors | None = None) -> Run:
        def run(trials: Sequence[Tensors], carry: Mapping[str, str] | None = None) -> list[Tensors | None]:
            try:
                return self._steps.ask(Stepper.run_each, trials, list(fetches), carry or {})
            except Stopped:
                return [None] * len(trials)

        return run


class _Probes(Probes):
    """They keep only the source's tensors in `near` and their twins, so a large model runs no further than those."""

    elements = 1000

    def __init__(
        self, source: Counterpart, file: Side, interface: Interface, engine: Engine, seed: int, near: Mapping[str, str]
    ) -> None:
        self._near = near
        super().__init__(source, file, interface, engine, seed)

    def watched(self, side: Counterpart) -> list[str]:
        names = self._near if side is self.source else self._near.values()
        return [name for name in names if name in side.graph.producer]

    @functools.cached_property
    def links(self) -> dict[str, Link]:
        """The twins that hold the same values. A rule may leave an op's name half way, or on another layout."""
        ran = [(ours, theirs) for ours, theirs in zip(self.taps, self.tap_file()) if theirs] if self.taps else []
        links = {}
        for name, twin in self._near.items() if ran else ():
            if all(name in ours and twin in theirs for ours, theirs in ran):
                links[name] = by_value(name, [ours[name] for ours, _ in ran], twin, [theirs[twin] for _, theirs in ran])
        return {name: link for name, link in links.items() if link} | {
            k.source: k for k in self.interface.starts if ran
        }

    @functools.cached_property
    def limits(self) -> dict[str, Limits]:
        """An operand that sets a size or ends a loop keeps to its example, or it could exhaust time and memory."""
        graph, limits = self.file.graph, limits_of(self.source, self.interface.limits, self.taps[0])
        loops = [name for node in graph.nodes if node.op == "Loop" for name in node.inputs]
        before = graph.ancestors(loops, {link.file for link in self.links.values()})
        fixed = sizing(graph).union(loops, *(node.inputs for node in before))
        # A range of positions is never long enough to hold just any number.
        ranges = (self.source.graph.source_of(name, REARRANGEMENTS | {"Cast"}) for name in self.links)
        fixed.update(link.file for link, node in zip(self.links.values(), ranges) if node and node.op == "Range")
        for name, link in self.links.items():
            own, example = limits[name], self.taps[0][name]
            reach = _REACH * max(largest(example), 1) if example.dtype.kind == "f" else math.inf
            limits[name] = Limits(
                max(own.low, -reach), min(own.high, reach), own.whole, own.fixed or link.file in fixed
            )
        return limits


@dataclass(frozen=True, eq=False)
class _Region(Region):
    """It has fewer and smaller trials than one between two files, as every check of an export pays for them."""

    @functools.cached_property
    def space(self) -> Space:
        inner = [name for node in self.ours for name in node.outputs]
        return replace(self.probes.space(self.operands, inner), room=2 * _THREADED)

    def _trials(self) -> Iterator[Trial]:
        space, passes = self.space, sum(len(body.nodes) for node in self.ours for body in node.bodies.values())
        cost = sum(map(math.prod, space.shapes.values())) + _CALL * (len(self.ours) + _PASSES * passes)
        usual = itertools.islice(super()._trials(), max(_WORK // cost, _MIN_TRIALS))
        yield from (trial for trial in usual if not (passes and trial.size and trial.size[1] > _MAX_PASSES))
        yield from shifted(space)
        for size, value in () if passes else space.grown(_THREADED):
            if size.is_batch and (feeds := space.sized(size, value, self.probes.rng)):
                yield Trial(feeds, size=(size, value))

    def differing(self, trials: Sequence[Trial]) -> Iterator[Showing]:
        for showing in super().differing(trials):
            # A position along a long axis, as in a resize, is itself rounded.
            length = showing.trial.size[1] if showing.trial.size and not showing.trial.crowded else 0
            margin = _MARGIN * min(max(length / _LONG, 1), _MARGIN)
            if excess(showing.actual, showing.wanted, strict=showing.trial.is_special) > margin:
                yield showing


def _regions(probes: _Probes, links: Mapping[str, Link], nodes: Collection[Node]) -> Iterator[Region]:
    """The regions between `links` that have any of these nodes of the source."""
    translator = Translator(probes.source.graph, probes.file.graph, {name: link.file for name, link in links.items()})
    for found in translator.translations:
        if any(node in nodes for node in found.ours) and not found.is_renaming:
            if whole := translator.with_sizes(found):
                ours, theirs = translator.operands(whole)
                feeds = {name: name for name in ours}, tuple(links[name] for name in theirs)
                regions = [_Region(probes, links[name], whole.ours, whole.theirs, *feeds) for name in found.results]
                yield from (region for region in regions if region.wanted([region.space.example])[0] is not None)


def _is_half_way(difference: Difference, probes: _Probes) -> bool:
    """Whether the next nodes make up for it, as where a rule guards a division after the node that has its name."""
    region = difference.region
    links = {name: link for name, link in probes.links.items() if link != region.end}
    later = list(_regions(probes, links, [probes.source.graph.producer[region.end.source]]))
    if not later or region.end in probes.interface.ends:
        return False
    decides = any(node.op in DECISIONS for each in later for node in each.ours if node not in region.ours)
    return not decides and all(agrees(each, difference.shown) for each in later)


def _needs_its_context(probes: _Probes, difference: Difference, search: Search) -> bool:
    """Whether it agrees once the ops before it make its operands, as a sort does for searchsorted."""
    region = difference.region
    links, last = probes.links, probes.source.graph.producer[region.end.source]
    for _ in range(_MAX_EARLIER):
        links = {n: link for n, link in links.items() if n not in region.operands or link in probes.interface.starts}
        wider = next((each for each in _regions(probes, links, [last]) if each.end == region.end), None)
        if wider is None or wider.operands == region.operands:
            return False
        if not (region := wider).test():
            return True
    return False


def _tally(
    file: Graph, kinds: Mapping[Translation, Sequence[Translation]], regions: Sequence[Region], places: Sequence[Place]
) -> Account:
    def written_like(chosen: Iterable[Region]) -> set[Node]:
        ours = {node for region in chosen for node in region.ours}
        return {node for first in kinds if first.ours[-1] in ours for other in kinds[first] for node in other.theirs}

    unexplained = written_like(place.difference.region for place in places)
    unexplained.update(*(place.description.nodes for place in places))
    tested = written_like(regions).union(*(region.theirs for region in regions)) - unexplained
    groups = (set(file.nodes) - tested - unexplained, tested, unexplained)
    identical, agreed, rest = (tuple(node.name for node in file.nodes if node in group) for group in groups)
    return Account(identical, agreed, rest, tuple(places))


def _places(probes: _Probes, differing: Collection[Node], accepts: Accepts) -> list[Place]:
    places: list[Place] = []
    clears = functools.partial(_needs_its_context, probes)
    for region in _regions(probes, probes.links, differing):
        if (shown := region.test()) and (place := settled(Difference(region, shown), places, accepts, clears)):
            places.append(place)
    return places


def _conditions(file: Graph, interface: Interface, seed: int) -> str:
    """All that the trials depend on, but for weights."""
    examples = [{name: value_key(array) for name, array in feeds.items()} for feeds in interface.examples[:3]]
    shapes = [[array.shape for array in feeds.values()] for feeds in interface.examples]
    nodes = [(node.name, node.op, node.inputs) for node in file.walk()]
    return digest(nodes, examples, shapes, interface.carry, interface.limits, interface.shaped, seed)


def hold(
    source: TensorFlowGraph,
    model: OnnxModel,
    interface: Interface,
    engine: Engine,
    accepts: Accepts,
    seed: int,
    agreed: dict[str, Account],
) -> Account:
    """`model` is an export of `source`. What a rule only renamed, or what cannot be cut out, counts as identical.

    `agreed` keeps what was found of this conversion with other weights. One layer stands for all of its kind, and so
    for itself after more training.
    """
    file = Side(model)
    ports = {link.source: link.file for link in (*interface.starts, *interface.ends)}
    translator = Translator(source.graph, file.graph, namesakes(source.graph, file.graph, ports))
    kinds = translator.rewritten() if interface.examples else {}
    if not kinds:
        return _tally(file.graph, {}, (), ())
    if (key := _conditions(file.graph, interface, seed)) in agreed:
        return agreed[key]
    probes = _Probes(source, file, interface, engine, seed, translator.around(kinds))
    regions = list(_regions(probes, probes.links, {first.ours[-1] for first in kinds}))
    found = [Difference(region, shown) for region in regions if (shown := region.test())]
    differing = {source.graph.producer[d.region.end.source] for d in found if not _is_half_way(d, probes)}
    places: list[Place] = []
    if differing:
        # A search runs the whole model at other sizes, and foresees the memory for that from every tensor.
        everything = dict.fromkeys(sorted(source.graph.varying), "") | dict(translator.twins)
        places = _places(_Probes(source, file, interface, engine, seed, everything), differing, accepts)
    account = _tally(file.graph, kinds, regions, places)
    if regions and not differing:
        agreed[key] = account
    return account
