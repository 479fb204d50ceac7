"""Where to go on after a difference that spoils the values behind it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

from xrt.core.tensors import Tensors
from xrt.graphs.align import correlation, sample_of
from xrt.graphs.graph import Node
from xrt.graphs.layers import is_product
from xrt.judge.accounting.links import Link, layouts
from xrt.judge.accounting.pairs import Pairs, behind
from xrt.judge.accounting.probes import Probes
from xrt.judge.accounting.sides import Side, digest

# How many nodes past the paired ones are looked at on each side.
WINDOW = 48
# What follows a tensor is compared this deep with its constants, or else this deep by its ops alone.
EXACT_DEPTH, LOOSE_DEPTH = 2, 3
# A pair that is alike in its ops alone must make a region this many nodes smaller to be preferred.
LOOSE_PENALTY = 6
ALIKE = 0.5


def _futures(side: Side, ends: Mapping[str, int], label: Callable[[Node], str]) -> Callable[[str, int], str]:
    """A key for what is done with a tensor, to some depth."""
    readers: dict[str, list[Node]] = {}
    for node in side.working(ends):
        for name in node.inputs:
            readers.setdefault(side.original(name), []).append(node)

    @functools.cache
    def future(tensor: str, depth: int) -> str:
        nodes = readers.get(tensor, ()) if depth else ()
        later = [digest(label(node), [future(name, depth - 1) for name in node.outputs]) for node in nodes]
        return digest(ends.get(tensor), sorted(later))

    return future


def _loose(side: Side, shared: Collection[str], node: Node) -> str:
    """A node that the other side has too was not changed, so it cannot stand for another."""
    return key if (key := side.local_key(node)) in shared else node.op


class Resumer:
    def __init__(self, pairs: Pairs, probes: Probes) -> None:
        self._pairs, self._probes = pairs, probes
        self._readers: dict[str, list[Node]] = {}
        for node in pairs.source.working(link.source for link in probes.interface.ends):
            for name in filter(None, node.inputs):
                self._readers.setdefault(pairs.first(name), []).append(node)
        ours, theirs = ({side.local_key(node) for node in side.graph.nodes} for side in (pairs.source, pairs.file))
        self._shared = ours & theirs
        self._futures = []
        for side, names in (
            (pairs.source, [link.source for link in probes.interface.ends]),
            (pairs.file, [link.file for link in probes.interface.ends]),
        ):
            ends = {side.original(name): index for index, name in enumerate(names)}
            self._futures.append(
                (
                    _futures(side, ends, side.local_key),
                    _futures(side, ends, functools.partial(_loose, side, self._shared)),
                )
            )

    def _anchors(self, side: Side, nodes: Iterable[Node]) -> set[str]:
        """Weights that both sides have. They tell a layer from the like layer of another block."""
        weighted = (node for node in nodes if is_product(node) and any(map(side.is_constant, node.inputs)))
        return self._shared.intersection(map(side.local_key, weighted))

    def _frontier(self, side: Side, ends: Sequence[str], stop: set[str]) -> dict[str, tuple[int, set[str]]]:
        """The unpaired tensors nearest the paired ones, each with the number of nodes behind it and their anchors."""
        behind: dict[str, set[Node]] = {}
        for node in side.working(ends, stop):
            nodes = {node}.union(*(behind.get(side.original(name), ()) for name in node.inputs))
            behind.update({name: nodes for name in node.outputs if name in side.data and name not in stop})
        nearest = sorted(behind, key=lambda name: len(behind[name]))[:WINDOW]
        return {name: (len(behind[name]), self._anchors(side, behind[name])) for name in nearest}

    def _candidates(self, ends: Sequence[Link], gaps: bool = False) -> Iterator[tuple[int, str, str]]:
        """With `gaps`, a paired tensor may stand for a later one too, as when the file has lost what lies between."""
        pairs = self._pairs
        own, other = pairs.stops(self._probes)
        ours = self._frontier(pairs.source, [link.source for link in ends], own)
        theirs = self._frontier(pairs.file, [link.file for link in ends], other | pairs.links.keys())
        if gaps:
            read = [name for tensor in theirs for name in pairs.file.graph.producer[tensor].inputs]
            theirs |= {name: (0, set()) for name in map(pairs.file.original, read) if name in other - pairs.moved}
        for (our, (size, anchors)), (their, (other_size, needed)) in itertools.product(ours.items(), theirs.items()):
            link = pairs.links.get(their)
            follows = not link or link.source in behind(pairs.source.graph, our, size)
            if follows and needed <= anchors and all(our in taps for taps in self._probes.taps):
                yield size + other_size, our, their

    def _paired_operands(self, node: Node) -> set[str]:
        """The source's tensors that the file's node reads, if it reads nothing else but constants."""
        file = self._pairs.file
        links = [
            self._pairs.links.get(file.original(name)) for name in node.inputs if name and not file.is_constant(name)
        ]
        plain = [link.source for link in links if link and link.axes is None]
        return set(plain) if len(plain) == len(links) else set()

    def twin(self, node: Node) -> Link | None:
        """A node of the source that reads the same tensors, and with whose result the same is done."""
        pairs, (exact, _), (their_exact, _) = self._pairs, *self._futures
        operands = self._paired_operands(node) if node.outputs[0] in pairs.file.data else set()
        for other in self._readers.get(min(operands, default=""), ()):
            read = {pairs.first(name) for name in other.inputs if name and not pairs.source.is_constant(name)}
            ours, theirs = other.outputs[0], node.outputs[0]
            fits = self._anchors(pairs.file, [node]) <= self._anchors(pairs.source, [other])
            if fits and read == operands and ours in self._probes.taps[0]:
                if exact(ours, EXACT_DEPTH) == their_exact(theirs, EXACT_DEPTH):
                    return Link(ours, theirs)
        return None

    def by_structure(self, ends: Sequence[Link]) -> tuple[int, Link] | None:
        """The nearest two tensors with which the same is done, and what that choice costs."""
        (exact, loose), (their_exact, their_loose) = self._futures
        found = []
        for size, our, their in self._candidates(ends, gaps=True):
            if exact(our, EXACT_DEPTH) == their_exact(their, EXACT_DEPTH):
                found.append((size, Link(our, their)))
            elif their not in self._pairs.links and loose(our, LOOSE_DEPTH) == their_loose(their, LOOSE_DEPTH):
                same_op = self._pairs.source.graph.producer[our].op == self._pairs.file.graph.producer[their].op
                found.append((size + LOOSE_PENALTY * (not same_op) + 1, Link(our, their)))
        return min(found, key=lambda item: item[0], default=None)

    def by_likeness(self, ends: Sequence[Link], taps: Sequence[Tensors], below: float) -> Iterator[Link]:
        """Tensors whose values go together, nearest first. In a fused graph, structure is no guide."""
        found = []
        for size, our, their in self._candidates(ends):
            if size < below and all(their in each for each in taps):
                ours, theirs = [each[our] for each in self._probes.taps], [each[their] for each in taps]
                links = [Link(our, their, axes) for axes in layouts(ours, theirs) if ours[0].dtype == theirs[0].dtype]
                picks = sample_of(theirs[0].size)
                scores = [correlation(link.laid_out(ours[0]).flat[picks], theirs[0].flat[picks]) for link in links]
                if links:
                    best = max(scores)
                    found.append(((best < ALIKE, size, -best), links[scores.index(best)]))
        return (link for _, link in sorted(found, key=lambda item: item[0]))
