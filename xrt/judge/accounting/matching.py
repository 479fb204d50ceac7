"""Sweep through the file, pairing its tensors with the source's by structure, or else by value and a test."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Sequence

from xrt.core.tensors import Array, Tensors
from xrt.graphs.graph import Node
from xrt.judge.accounting.describe import differing_nodes
from xrt.judge.accounting.links import Link, by_value, gist_of, is_telling
from xrt.judge.accounting.pairs import Pairs
from xrt.judge.accounting.probes import Probes
from xrt.judge.accounting.regions import Difference, Region
from xrt.judge.accounting.resume import Resumer

# Ops that do nothing to the probes make several tensors alike. So many of them are tested.
MAX_ALIKE = 3
# Each guess at where to resume costs a run of the file, and so does each look at the values behind a fault.
MAX_GUESSES, MAX_RUNS = 8, 24
# Two nodes in the same place need no second opinion from their values.
TWINS = 4


def _values(taps: Sequence[Tensors], name: str) -> list[Array]:
    return [each[name] for each in taps] if all(name in each for each in taps) else []


def _is_plain(difference: Difference) -> bool:
    """Whether it is one node in the place of one, on the same operands."""
    region = difference.region
    return region.has_same_operands and [len(nodes) for nodes in differing_nodes(region)] == [1, 1]


class Matcher:
    def __init__(self, pairs: Pairs, probes: Probes) -> None:
        self._pairs, self._probes, self._file = pairs, probes, pairs.file
        self.agreed: list[Region] = []
        self.differences: list[Difference] = []
        self._bridges: list[Link] = []
        self._tried: set[Link] = set()
        self._resumer = Resumer(pairs, probes)
        self._runs = 0
        # Whether the values at hand are from before the last bridge.
        self._stale = True
        self._source_taps: Sequence[Tensors] = ()
        self._taps: Sequence[Tensors] = ()
        self._by_size = collections.defaultdict(list)
        for name in reversed(pairs.source_keys):
            if name in pairs.source.data and name == pairs.first(name) and name in probes.taps[0]:
                self._by_size[probes.taps[0][name].size].append((name, gist_of(probes.taps[0][name])))

    def _tap(self, bridges: Sequence[Link]) -> None:
        self._runs, self._stale = self._runs + 1, False
        taps = self._probes.tap_file(bridges) if self._runs <= MAX_RUNS else [None]
        # A probe that the file refuses is no guide to pairs. The test of a region will show it again.
        ran = [(ours, theirs) for ours, theirs in zip(self._probes.taps, taps) if theirs] if taps[0] else []
        self._source_taps, self._taps = [ours for ours, _ in ran], [theirs for _, theirs in ran]

    def _alike(self, tensor: str) -> list[Link]:
        """The source's tensors that hold the same values, the last first."""
        if tensor not in self._file.data:
            return []
        if self._stale:
            self._tap(self._bridges)
        theirs = _values(self._taps, tensor)
        if not is_telling(theirs):
            return []
        mean, size, _ = gist_of(theirs[0])
        # An unrolled loop has thousands of tensors of one size, which would take minutes to compare in full.
        found = [
            by_value(name, ours, tensor, theirs)
            for name, (own_mean, own_size, slack) in self._by_size[theirs[0].size]
            if max(abs(mean - own_mean), abs(size - own_size)) <= slack and (ours := _values(self._source_taps, name))
        ]
        return [link for link in found if link]

    def _note(self, difference: Difference) -> None:
        """Where ops were reordered, no pair between them is true, so differences that touch are one."""
        region, pairs = difference.region, self._pairs
        pairs.faulty.add(pairs.first(region.end.source))
        earlier = [
            each
            for each in self.differences
            if pairs.first(each.region.end.source) in region.operands
            and not (_is_plain(each) and _is_plain(difference))
        ]
        if earlier:
            inner = {name for each in (*earlier, difference) for node in each.region.core[0] for name in node.outputs}
            whole = pairs.region(self._probes, region.end, inner | {each.region.end.source for each in earlier})
            if shown := whole.test():
                self.differences = [each for each in self.differences if each not in earlier]
                difference = Difference(whole, shown)
        self.differences.append(difference)

    def _settle(self, region: Region) -> None:
        if shown := region.test():
            self._note(Difference(region, shown))
            if region.plainly and region.end.source in self._probes.taps[0]:
                self._bridges.append(region.end)
                self._stale = True
        else:
            self.agreed.append(region)
        self._pairs.add(region.end)

    def _pair_by_value(self, tensor: str) -> None:
        links = self._alike(tensor)
        differing = []
        for link in itertools.islice((link for link in links if link not in self._tried), MAX_ALIKE):
            self._tried.add(link)
            region = self._pairs.region(self._probes, link)
            if len(region.theirs) > TWINS and region.plainly:
                return  # a faint fault, which has faded by here and is better looked for where it began
            if not (shown := region.test()):
                self.agreed.append(region)
                self._pairs.add(link)
                return
            # Two tensors that come from different operands are alike by chance.
            if region.has_same_operands:
                differing.append(Difference(region, shown))
        if differing and not self._goes_on(tensor, links):
            best = max(differing, key=lambda difference: self._kinship(difference.region.end))
            self._note(best)
            self._pairs.add(best.region.end)

    def _goes_on(self, tensor: str, links: Sequence[Link]) -> bool:
        """Whether the next node leaves the values as they are. It may complete the op, as a cap completes a relu."""
        readers = self._file.graph.consumers.get(tensor, ())
        later = [link for node in readers if not self._file.is_copy(node) for link in self._alike(node.outputs[0])]
        return len(readers) == 1 and any(a.source == b.source and a.axes == b.axes for a in links for b in later)

    def _kinship(self, link: Link) -> int:
        """How many of the nodes that read the two tensors are alike."""
        source, file = self._pairs.source, self._file
        ours = {source.local_key(node) for node in source.graph.consumers.get(link.source, ())}
        return sum(file.local_key(node) in ours for node in file.graph.consumers.get(link.file, ()))

    def _sweep(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if self._pairs.match(node):
                continue
            if node.outputs[0] not in self._pairs.links and (twin := self._resumer.twin(node)):
                self._settle(self._pairs.region(self._probes, twin))
            for name in node.outputs:
                if name not in self._pairs.links:
                    self._pair_by_value(name)

    def _restores(self, link: Link) -> bool:
        """Whether, given the source's value for this tensor, the file reaches others of the source's."""
        self._tap([*self._bridges, link])
        source = self._pairs.source.graph
        after = {name for node in source.descendants([link.source]) for name in node.outputs}
        same = {found.source for found in self._alike(link.file)}
        later = [name for node in self._file.graph.descendants([link.file]) for name in node.outputs]
        found = (other for name in later for other in self._alike(name) if other.source in after - same)
        # One match could be a relu that hides what still differs.
        return len(list(itertools.islice(found, 2))) >= min(len(later), 2) > 0

    def _resume(self, ends: Sequence[Link]) -> Link:
        resumer = self._resumer
        cost, link = resumer.by_structure(ends) or (math.inf, None)
        if cost > TWINS and self._taps and len(self._taps) == len(self._probes.taps):
            for guess in list(itertools.islice(resumer.by_likeness(ends, self._taps, cost), MAX_GUESSES)):
                restores, self._stale = self._restores(guess), True
                if restores:
                    return guess
        return link or min(ends, key=lambda end: len(self._pairs.region(self._probes, end).theirs))

    def run(self) -> None:
        pairs, file = self._pairs, self._file
        ends = [
            Link(pairs.source.original(k.source), file.original(k.file), k.axes) for k in self._probes.interface.ends
        ]
        nodes = file.working(end.file for end in ends)
        while ends:
            self._sweep(nodes)
            if ends := [end for end in ends if not pairs.holds(end)]:
                link = self._resume(ends)
                self._settle(pairs.region(self._probes, link))
                ends = [end for end in ends if end != link]
