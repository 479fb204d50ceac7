"""Accounting as a step of a check: find the counterpart, and make each witness an ordinary case."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from xrt.cases.domains import Domain
from xrt.core.cases import Case
from xrt.core.errors import Stopped
from xrt.core.tensors import Array, Tensors, largest
from xrt.formats import pairing
from xrt.formats.onnx import exporting
from xrt.formats.onnx.model import Unreadable
from xrt.formats.onnx.validity import unknown_ops
from xrt.formats.paired import Paired
from xrt.graphs.graph import names
from xrt.judge.accounting import converter
from xrt.judge.accounting.account import Account, Place, account
from xrt.judge.accounting.agreement import excess
from xrt.judge.accounting.engine import WorkerEngine
from xrt.judge.accounting.links import Link
from xrt.judge.accounting.operands import Limits
from xrt.judge.accounting.probes import Interface, State
from xrt.judge.accounting.witness import CLEAR
from xrt.judge.oracle import Oracle
from xrt.judge.standard import Standard
from xrt.sources.subject import OnnxFile, Subject, TfModel
from xrt.workers.runner import Interrupted, OutOfTime

FRESH = "fresh.onnx"
# What is not matched or searched by then is reported as unexplained.
SECONDS = 120
# A witness this many times larger than any ordinary input has a scale that xrt guessed.
STRETCH = 10
_NAN_TESTS = names("IsNan IsNaN IsInf IsFinite")


def counterpart_of(standard: Standard) -> Paired | None:
    """An ONNX source itself, or else a fresh export, if there can be one."""
    source, folder = standard.source, standard.session.scratch / "fresh"
    if isinstance(source, OnnxFile):
        return Paired.of(source, source, {})
    assert isinstance(source, TfModel)
    folder.mkdir()
    try:
        result = exporting.convert(source, folder / FRESH)
        file = exporting.open_file(source.session, folder / FRESH)
    except (Stopped, Unreadable):
        return None
    if result["blockers"] or unknown_ops(file.model):
        return None
    return Paired.of(source, file, result["states"]).settled(standard.work.reference)


def _limits(domain: Domain) -> Limits:
    """The user's data shows what is usual, not what is possible. An id beyond its table is the source's to refuse."""
    if domain.kind in ("fixed", "length"):
        return Limits(fixed=True)
    if domain.kind == "mask":
        return Limits(0, 1, whole=True)
    if domain.origin == "--range" or (domain.kind == "range" and domain.origin != "your data"):
        return Limits(domain.low, domain.high, domain.whole)
    return Limits()


def _links(ours: Paired, theirs: Sequence[pairing.Link]) -> dict[str, Link]:
    """By the source's name for each port."""
    own = {link.source.name: link.onnx.name for link in ours.links}
    return {k.source.name: Link(own[k.source.name], k.onnx.name, k.perm) for k in theirs if k.source.name in own}


def _states(ours: Paired, theirs: Paired, first: Tensors) -> Iterator[State]:
    """The source's variables, and what --state feeds back, which starts as in the case `first`."""
    for a, b in itertools.product(ours.state, theirs.state):
        if a.variable == b.variable:
            yield State(Link(a.input, b.input), Link(a.output, b.output), ours.initial[a.input])
    links = _links(ours, theirs.links)
    for output, input_ in ours.source.carry.items():
        if input_ in links and output in links:
            yield State(links[input_], links[output], first[input_])


def interface_of(standard: Standard, ours: Paired, theirs: Paired, shaped: Collection[str]) -> Interface:
    """It has no examples unless the two files take the same inputs."""
    source, work, every = standard.source, standard.work, _links(ours, theirs.inputs.links)
    states = list(_states(ours, theirs, work.cases[0].feeds))
    inputs = {name: link for name, link in every.items() if name not in source.carry.values()}
    alike = len(inputs) + len(states) == len(ours.file.inputs) == len(theirs.file.inputs)
    alike &= all(link.source.dtype == link.onnx.dtype for link in theirs.links)
    cases = [case for case in work.cases if alike and not case.extreme and theirs.accepts(case)]
    return Interface(
        list(inputs.values()),
        list(_links(ours, theirs.outputs.links).values()),
        [{link.source: case.feeds[name] for name, link in inputs.items()} for case in cases],
        states,
        {link.source: _limits(work.domains.get(name, Domain())) for name, link in inputs.items()},
        any(node.op in _NAN_TESTS for node in source.graph.walk()),
        [link.source for name, link in inputs.items() if name in shaped],
    )


def _distance(outputs: Tensors, reference: Tensors) -> float:
    return max(excess(outputs.get(name), array) for name, array in reference.items())


@dataclasses.dataclass(frozen=True)
class _Made:
    calls: Sequence[Tensors]
    case: Case
    reference: dict[str, Array]
    # The file's, on plain kernels.
    outputs: dict[str, Array]


class Cases:
    """Turns the calls of a witness into a case, with the source's outputs."""

    def __init__(self, standard: Standard, ours: Paired, theirs: Paired) -> None:
        self._standard, self._ours, self._theirs = standard, ours, theirs
        self._made: dict[int, _Made] = {}
        self._measured: dict[Case, Oracle] = {}

    def _is_outside(self, name: str, array: Array) -> bool:
        domain = self._standard.work.domains.get(name, Domain())
        if array.dtype == object or not array.size:
            return False
        # ONNX counts a negative id from the end of its table, which no caller means.
        wraps = domain.kind == "index" and isinstance(self._standard.source, OnnxFile) and array.min() < domain.low
        return bool(wraps or (domain.kind == "range" and (array.min() < domain.low or array.max() > domain.high)))

    def _case(self, calls: Sequence[Tensors]) -> Case:
        cases, links = self._standard.work.cases, self._ours.inputs.links
        own = [{**cases[0].feeds, **{k.source.name: c[k.onnx.name] for k in links if k.onnx.name in c}} for c in calls]
        floats = [name for name, array in own[0].items() if array.dtype.kind == "f"]
        usual = {name: max(largest(case.feeds[name]) for case in cases[:3]) for name in floats}
        return Case(
            f"witness {len(self._made) + 1}",
            tuple(own),
            extreme=any(self._is_outside(name, array) for feeds in own for name, array in feeds.items()),
            stretched=any(largest(own[0][name]) > STRETCH * usual[name] for name in floats),
        )

    def _outputs(self, runs: Subject | Paired, case: Case) -> dict[str, Array]:
        try:
            with (runs.file if isinstance(runs, Paired) else runs).reference() as runner:
                return runs.run_case(runner, case)
        except Stopped:
            return {}

    def accepts(self, calls: Sequence[Tensors]) -> bool:
        """Whether the source takes these calls, and does not side with the file: a fresh export can be wrong too."""
        case = self._case(calls)
        reference = self._outputs(self._standard.source, case)
        if not reference or any(a.dtype.kind == "f" and np.isnan(a).any() for a in reference.values()):
            return False
        made = self._made[id(calls)] = _Made(calls, case, reference, self._outputs(self._theirs, case))
        theirs = _distance(made.outputs, reference)
        return theirs > 1 and (
            self._ours is self._theirs or theirs >= _distance(self._outputs(self._ours, case), reference)
        )

    def convicts(self, calls: Sequence[Tensors]) -> bool:
        made, options = self._made[id(calls)], self._standard.session.options
        if made.case.extreme or made.case.stretched or options.only_inputs or options.tolerance:
            return False
        oracle = Oracle(self._standard.source, {made.case: made.reference})
        for stage in (0, 2):
            if all(found.score <= CLEAR for found in oracle.compare(made.case, made.outputs, stage).values()):
                return False
        if not oracle.unmeasured:
            self._measured[made.case] = oracle
        return not oracle.unmeasured

    def added(self, found: Account) -> tuple[Standard, Account]:
        """The standard with a case for each witness, and the account with each place knowing its own."""
        places: list[Place] = []
        made: dict[Case, _Made] = {}
        for place in found.places:
            if place.witness and not self._standard.session.options.only_inputs:
                own = self._made[id(place.witness.calls)]
                case = dataclasses.replace(own.case, name=f"witness {len(made) + 1}", derived=True)
                place, made[case] = dataclasses.replace(place, case=case), own
            places.append(place)
        standard = self._standard.with_cases({case: own.reference for case, own in made.items()})
        for case, own in made.items():
            if oracle := self._measured.get(own.case):
                standard.oracle.adopt(case, oracle, own.case)
        return standard, dataclasses.replace(found, places=tuple(places))


def _of_own_export(
    standard: Standard, paired: Paired, shaped: Collection[str], conversion: str
) -> tuple[Standard, Account]:
    """It is its own fresh export, so its counterpart is the source itself, whose ports it names alike."""
    source, session = standard.source, standard.session
    untested = Account(tuple(node.name for node in paired.file.graph.nodes))
    if standard.oracle.random or not paired.runnable:
        return standard, untested
    interface, cases = interface_of(standard, paired, paired, shaped), Cases(standard, paired, paired)
    own = {state["input"].removesuffix(":0"): state for state in source.states}
    written = [
        State(Link(state["input"], each.input), Link(state["output"], each.output), state["initial"])
        for each in paired.state
        if (state := own.get(each.variable or ""))
    ]
    carried = [state for state in interface.states if state.input.source in source.carry.values()]
    interface = dataclasses.replace(interface, states=written + carried, convicts=cases.convicts)
    try:
        with session.clock.experimenting(SECONDS), WorkerEngine(paired.file) as engine, source.steps() as steps:
            graph, seed = converter.TensorFlowGraph(source, steps), session.options.seed
            agreed = session.workers.known.setdefault(conversion, {}) if conversion else {}
            found = converter.hold(graph, paired.file.model, interface, engine, cases.accepts, seed, agreed)
    except (OutOfTime, Interrupted):
        return standard, dataclasses.replace(untested, cut_short=True)
    return cases.added(found)


def with_witnesses(
    standard: Standard,
    paired: Paired | None,
    shaped: Collection[str],
    stale: Callable[[], bool],
    ours: Paired | None = None,
    conversion: str = "",
) -> tuple[Standard, Account | None]:
    """`shaped` are the inputs whose shapes the user fixed. A `stale` file differs everywhere, and is only matched."""
    session = standard.session
    if paired is None or paired.alone:
        return standard, None
    if not session.options.onnx and not session.options.stock:
        return _of_own_export(standard, paired, shaped, conversion)
    session.progress.begin("accounting for every node")
    if (ours := ours or counterpart_of(standard)) is None:
        return standard, None
    interface, cases = interface_of(standard, ours, paired, shaped), Cases(standard, ours, paired)
    interface = dataclasses.replace(interface, convicts=cases.convicts)
    if stale() or paired.unit or standard.oracle.random or not paired.runnable:
        interface = dataclasses.replace(interface, examples=[])
    with session.clock.experimenting(SECONDS), WorkerEngine(paired.file) as engine:
        found = account(ours.file.model, paired.file.model, interface, engine, cases.accepts, session.options.seed)
    return cases.added(dataclasses.replace(found, counterpart=ours))
