"""Hold a file against its counterpart, and search for a witness to each difference."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from xrt.core.cases import Case
from xrt.core.report import Accounted
from xrt.formats.onnx.model import OnnxModel
from xrt.formats.paired import Paired
from xrt.graphs.graph import Node
from xrt.judge.accounting.clearing import is_cleared
from xrt.judge.accounting.conditions import condition
from xrt.judge.accounting.describe import Description, describe
from xrt.judge.accounting.engine import Engine
from xrt.judge.accounting.links import Link
from xrt.judge.accounting.matching import Matcher
from xrt.judge.accounting.narrowing import narrowed
from xrt.judge.accounting.pairs import Pairs
from xrt.judge.accounting.probes import Interface, Probes
from xrt.judge.accounting.races import Race, race_in
from xrt.judge.accounting.regions import Difference, Region
from xrt.judge.accounting.sides import Side
from xrt.judge.accounting.witness import Accepts, Search, Witness
from xrt.workers.runner import Interrupted, OutOfTime

# Once so many places have a witness the file has failed, and the rest are only described.
MAX_WITNESSES = 8


@dataclass(frozen=True, eq=False)
class Place:
    """One place where the file computes something else than its counterpart."""

    difference: Difference
    description: Description
    witness: Witness | None = None
    # When it shows, in words, if that takes something special.
    condition: str | None = None
    # The witness, as one of the check's cases.
    case: Case | None = None
    race: Race | None = None
    # The check's own cases on which it shows.
    ordinary: tuple[Witness, ...] = ()

    def on(self, case: Case) -> Place | None:
        """With this case for its witness, if it shows there."""
        given = set(map(id, case.feeds.values()))
        found = next((each for each in self.ordinary if given.issuperset(map(id, each.calls[0].values()))), None)
        if found or (self.witness and not self.case and self.difference.region.plainly):
            return dataclasses.replace(self, witness=found or self.witness, case=case, condition=None)
        return None


@dataclass(frozen=True, eq=False)
class Account:
    """The names of the file's nodes. A loop or a branch is one node, and a function is the nodes in it."""

    identical: tuple[str, ...]
    tested: tuple[str, ...] = ()
    unexplained: tuple[str, ...] = ()
    places: tuple[Place, ...] = ()
    # False if the two differ and could not be run, so that only the identical nodes are known.
    complete: bool = True
    # A time limit or a kill ended it early.
    cut_short: bool = False
    links: tuple[Link, ...] = ()
    counterpart: Paired | None = None

    @property
    def record(self) -> Accounted:
        counts = len(self.identical), len(self.tested)
        return Accounted(
            nodes=sum(counts) + len(self.unexplained),
            identical=counts[0],
            tested=counts[1],
            unexplained=self.unexplained,
        )


def _tally(
    pairs: Pairs, interface: Interface, tested: Collection[Node], places: Iterable[Place], complete: bool
) -> Account:
    file, places = pairs.file, tuple(places)
    # Copies, constant arithmetic and what no output needs cannot matter.
    matter = set(file.working(link.file for link in interface.ends)) - pairs.identical
    suspect = {node for place in places for node in place.difference.region.theirs}
    blamed = {node for place in places for node in place.description.nodes}
    holders = {node for node in suspect if not blamed.isdisjoint(file.flat([node]))}
    # The other nodes of a region that differs have their like in the source, or only move values.
    unexplained = blamed | holders | matter - suspect - set(tested)
    groups = (set(file.graph.nodes) - matter - unexplained, matter - unexplained, unexplained)
    identical, agreed, rest = (tuple(node.name for node in file.graph.nodes if node in group) for group in groups)
    return Account(identical, agreed, rest, places, complete, links=tuple(pairs.links.values()))


def _matched(source: Side, file: Side, interface: Interface) -> tuple[Pairs, bool]:
    pairs = Pairs(source, file, interface)
    for node in file.working(link.file for link in interface.ends):
        pairs.match(node)
    return pairs, all(map(pairs.holds, interface.ends))


def settled(
    difference: Difference, earlier: Sequence[Place], accepts: Accepts, clears: Callable[[Difference, Search], bool]
) -> Place | None:
    """None if the difference cannot show, or is an earlier one seen from another of its results."""
    said, proved = narrowed(difference), [place.description for place in earlier if place.witness]
    involved = {node for other in proved for node in (*other.nodes, *other.source_nodes)}
    if not involved.isdisjoint((*said.source_nodes, *(() if said.lacks else said.nodes))):
        return None
    if len(proved) >= MAX_WITNESSES:
        return Place(difference, said)
    search = Search(difference, accepts)
    if race := race_in(difference, search):
        return Place(difference, said, race=race)
    if witness := search.find():
        return Place(difference, said, witness, condition(witness, search), ordinary=search.among_examples())
    return None if search.refused or clears(difference, search) else Place(difference, said)


def _examined(pairs: Pairs, probes: Probes, accepts: Accepts) -> Account:
    matcher, places, cleared = Matcher(pairs, probes), list[Place](), list[Region]()
    complete = cut_short = False
    try:
        matcher.run()
        complete = True
        for difference in matcher.differences:
            place = settled(difference, places, accepts, lambda each, search: is_cleared(each, pairs, search))
            places += [place] if place else []
            cleared += [] if place else [difference.region]
    except (OutOfTime, Interrupted):
        cut_short = True
        places += [Place(each, describe(each.region)) for each in matcher.differences[len(places) + len(cleared) :]]
    tested = {node for region in (*matcher.agreed, *cleared) for node in region.theirs}
    return dataclasses.replace(_tally(pairs, probes.interface, tested, places, complete), cut_short=cut_short)


def account(
    counterpart: OnnxModel, model: OnnxModel, interface: Interface, engine: Engine, accepts: Accepts, seed: int = 0
) -> Account:
    """Without examples in `interface`, nothing is run but constant arithmetic."""
    source, file = Side(counterpart), Side(model)
    try:
        source.fold(engine)
        file.fold(engine)
        pairs, whole = _matched(source, file, interface)
        probes = Probes(source, file, interface, engine, seed) if interface.examples and not whole else None
    except (OutOfTime, Interrupted):
        pairs, whole = _matched(source, file, interface)
        return dataclasses.replace(_tally(pairs, interface, (), (), whole), cut_short=True)
    return _examined(pairs, probes, accepts) if probes and probes.taps else _tally(pairs, interface, (), (), whole)
