"""The tensors that are paired so far, and the regions between them."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator

from xrt.graphs.graph import Graph, Node
from xrt.judge.accounting.links import Link
from xrt.judge.accounting.probes import Interface, Probes
from xrt.judge.accounting.regions import Region
from xrt.judge.accounting.sides import Side, digest

# How many nodes back one operand is looked for behind another. Unfused attention is about a dozen deep.
MAX_BEHIND = 12


def behind(graph: Graph, tensor: str, depth: int) -> Iterator[str]:
    level = {tensor}
    for _ in range(depth):
        level = {name for made in level if made in graph.producer for name in graph.producer[made].inputs}
        yield from level


class Pairs:
    """Each tensor has a key, and a paired tensor of the file takes that of the source's, so that matching goes on."""

    def __init__(self, source: Side, file: Side, interface: Interface) -> None:
        self.source, self.file = source, file
        self.source_keys = {name: digest("input", name) for name in source.graph.inputs}
        for node in source.graph.nodes:
            if not source.is_copy(node):
                self.source_keys.update(source.output_keys(node, self.source_keys))
        self._first = {key: name for name, key in reversed(self.source_keys.items())}
        self.file_keys: dict[str, str] = {}
        self.links: dict[str, Link] = {}
        self.identical: set[Node] = set()
        # The tensors that were paired a second time, which is the last.
        self.moved: set[str] = set()
        # The source's tensors at which a difference ends.
        self.faulty: set[str] = set()
        for link in interface.starts:
            self.add(link)

    def first(self, tensor: str) -> str:
        """The first of the source's tensors that is computed in the same way."""
        return self._first.get(self.source.key_of(tensor, self.source_keys), tensor)

    def add(self, link: Link) -> None:
        if link.file in self.links:
            self.moved.add(link.file)
        key = self.source.key_of(link.source, self.source_keys)
        self.file_keys[link.file] = digest(key, link.axes) if link.axes is not None else key
        self.links[link.file] = Link(self.first(link.source), link.file, link.axes)

    def match(self, node: Node) -> bool:
        """Pair the node's results if the source has the very same node."""
        keys = {
            name: key for name, key in self.file.output_keys(node, self.file_keys).items() if name not in self.links
        }
        self.file_keys.update(keys)
        if keys and all(key in self._first for key in keys.values()):
            self.identical.add(node)
            self.links.update({name: Link(self._first[key], name) for name, key in keys.items()})
        return node in self.identical

    def holds(self, link: Link) -> bool:
        """Whether these two are paired."""
        if self.file.is_constant(link.file):
            return self.file.constant_key(link.file) == self.source.constant_key(link.source)
        found = self.links.get(self.file.original(link.file))
        return found is not None and (found.source, found.axes) == (self.first(link.source), link.axes)

    def stops(self, probes: Probes, through: Collection[str] = ()) -> tuple[set[str], set[str]]:
        """The tensors of each side that can be operands. Sizes cannot: a region works them out for itself.

        So it does with positions, unless they are wrong, which would show again in everything that reads them.
        """
        free = self.source.graph.varying | (self.faulty & self.source.data)
        usable = {
            link
            for link in self.links.values()
            if link.source in free and link.source in probes.taps[0] and link.source not in through
        }
        paired = {link.source for link in usable}
        return {name for name in self.source_keys if self.first(name) in paired}, {link.file for link in usable}

    def _carve(self, probes: Probes, end: Link, through: Collection[str]) -> Region:
        own, other = self.stops(probes, through)
        ours, theirs = self.source.working([end.source], own), self.file.working([end.file], other)
        read = [self.source.original(name) for name in [end.source, *(n for node in ours for n in node.inputs)]]
        fed = [self.file.original(name) for name in [end.file, *(n for node in theirs for n in node.inputs)]]
        source_feeds = {name: self.first(name) for name in read if name in own}
        file_feeds = tuple(self.links[name] for name in dict.fromkeys(fed) if name in other)
        return Region(probes, end, tuple(ours), tuple(theirs), source_feeds, file_feeds)

    def _derived(self, region: Region, shared_depth: int) -> str | None:
        """The last operand that is made from another. Feeding both freely would break the tie between them."""
        ours, theirs = set(region.source_feeds.values()), {link.source for link in region.file_feeds}
        graph = self.source.graph
        made = [name for name in region.operands if name in graph.producer]
        for name in sorted(made, key=lambda name: -graph.position[graph.producer[name]]):
            depth = shared_depth if name in ours & theirs else MAX_BEHIND
            if any(self.first(earlier) in ours | theirs for earlier in behind(graph, name, depth)):
                return name
        return None

    def region(self, probes: Probes, end: Link, through: Collection[str] = (), shared_depth: int = 0) -> Region:
        """`through` are paired tensors of the source to take inside it.

        An operand that both sides read stays free, unless it is made from another within `shared_depth` nodes.
        """
        inside = set(through)
        region = core = self._carve(probes, end, inside)
        while len(inside) < len(through) + 4 * MAX_BEHIND and (name := self._derived(region, shared_depth)):
            inside.add(name)
            region = self._carve(probes, end, inside)
        return dataclasses.replace(
            region, context=frozenset({*region.ours, *region.theirs} - {*core.ours, *core.theirs})
        )
