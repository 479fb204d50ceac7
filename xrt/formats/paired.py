"""An ONNX file seen through the source's interface: its names, layouts and state."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from xrt.core import targets
from xrt.core.cases import Case, Port, by_call, match_port
from xrt.core.errors import Stopped, UsageError
from xrt.core.report import StateSummary
from xrt.core.tensors import STRING, Array, Tensors, dtype_name, numpy_dtype, real
from xrt.core.wording import listed
from xrt.formats import pairing
from xrt.formats.onnx.model import OnnxModel
from xrt.formats.pairing import Link, Side
from xrt.graphs.precision import narrowest_float, storage_unit
from xrt.sources.subject import OnnxFile, Subject
from xrt.workers.runner import Runner

# Each way to pair the inputs costs a run. This covers five inputs that all look alike.
MAX_INPUT_ORDERS = 120


def _distance(actual: Array, expected: Array) -> float:
    if not isinstance(actual, np.ndarray) or actual.shape != expected.shape:
        return math.inf
    if STRING in (dtype_name(actual), dtype_name(expected)):
        return float(np.mean(actual != expected))
    with np.errstate(all="ignore"):
        errors, sizes = np.nan_to_num(real(actual) - real(expected)), np.nan_to_num(real(expected))
        return float(np.linalg.norm(errors) / (np.linalg.norm(sizes) + 1e-30))


def _chosen_pairs(source: Subject, file: OnnxFile) -> dict[str, str]:
    def find(name: str, subject: Subject, side: str, flag: str) -> str:
        if port := match_port(name, subject.inputs + subject.outputs):
            return port.name
        known = ", ".join(port.name for port in subject.inputs + subject.outputs)
        raise UsageError(f"--map {flag}: {side} has no {name}.", f"It has {known}.")

    pairs = source.session.options.map.items() if source is not file else ()
    return {find(a, source, "the source", f"{a}={b}"): find(b, file, "the ONNX file", f"{a}={b}") for a, b in pairs}


def _state_pairs(source: Subject, file: OnnxFile, exported: Mapping[str, str]) -> dict[str, str]:
    """Each output of the file that is state which the source keeps inside, and the input that it goes to."""
    pairs = dict(exported)
    if source.states and not pairs:  # an earlier export of xrt's
        numbered = [p.name for p in file.inputs if re.fullmatch(r"state_\d+_in", p.name)]
        pairs = {name[:-2] + "out": name for name in numbered if match_port(name[:-2] + "out", file.outputs)}
    for output, input_ in source.session.options.state.items():
        if match_port(output, source.outputs) and match_port(input_, source.inputs):
            continue
        ends = match_port(output, file.outputs), match_port(input_, file.inputs)
        if not (ends[0] and ends[1]):
            raise UsageError(
                f"--state {output}={input_} does not name an output and an input.",
                f"The ONNX file has outputs {listed(file.outputs)}, and inputs {listed(file.inputs)}.",
            )
        pairs[ends[0].name] = ends[1].name
    return pairs


def _states(source: Subject, file: OnnxFile, pairs: Mapping[str, str]) -> Iterator[tuple[StateSummary, Array]]:
    unused = list(source.states)
    for output, input_ in pairs.items():
        port = next(port for port in file.inputs if port.name == input_)
        state = next((state for state in unused if port.accepts(state["initial"].shape)), None)
        unused = [other for other in unused if other is not state]
        zeros = np.zeros([size or 1 for size in port.shape or ()], numpy_dtype(port.dtype))
        variable = state["input"].removesuffix(":0") if state else None
        first = state["initial"] if state else zeros
        yield StateSummary(input=input_, output=output, variable=variable, zero=not first.any()), first


def converted_unit(source: Subject, file: OnnxFile) -> str | None:
    """The type that the whole file was converted to, if the source was not: int8, float16 or bfloat16."""
    unit = storage_unit(file.graph) if storage_unit(source.graph) is None else None
    return None if unit == narrowest_float(source.graph) else unit


@dataclass(frozen=True, eq=False)
class Paired:
    source: Subject
    file: OnnxFile
    inputs: Side
    outputs: Side
    # State that the file carries explicitly, and each such input's first value.
    state: tuple[StateSummary, ...]
    initial: Tensors
    # See `converted_unit`.
    unit: str | None = None

    @classmethod
    def of(cls, source: Subject, file: OnnxFile, exported: Mapping[str, str], unit: str | None = None) -> Paired:
        """`exported` maps the state outputs that the export made to their inputs."""
        carry, chosen = _state_pairs(source, file, exported), _chosen_pairs(source, file)
        states = list(_states(source, file, carry))
        inputs = pairing.pair(source.inputs, [p for p in file.inputs if p.name not in carry.values()], chosen, True)
        transposes = any(link.perm for link in inputs.links)
        outputs = pairing.pair(source.outputs, [p for p in file.outputs if p.name not in carry], chosen, transposes)
        initial = {state.input: value for state, value in states}
        return cls(source, file, inputs, outputs, tuple(state for state, _ in states), initial, unit)

    @property
    def alone(self) -> bool:
        """An ONNX file with no other source, for which a runtime without its optimiser stands in."""
        return self.file is self.source

    @property
    def links(self) -> list[Link]:
        return self.inputs.links + self.outputs.links

    @property
    def fetches(self) -> list[str]:
        return [link.onnx.name for link in self.outputs.links]

    @property
    def runnable(self) -> bool:
        return not self.inputs.extra and bool(self.outputs.links or self.outputs.ambiguous)

    def pinned_sizes(self) -> dict[str, tuple[int | None, ...]]:
        """Inputs whose dynamic sizes the file has fixed, with the shapes that it takes."""
        pinned = {}
        for link in self.inputs.links:
            if (shape := link.shape_as_source) and link.source.accepts(shape) and link.source.shape:
                merged = tuple(ours or theirs for ours, theirs in zip(link.source.shape, shape))
                if merged != link.source.shape:
                    pinned[link.source.name] = merged
        return pinned

    def accepts(self, case: Case) -> bool:
        return all(Port("", "", k.shape_as_source).accepts(case.feeds[k.source.name].shape) for k in self.inputs.links)

    def settled(self, reference: Mapping[Case, Tensors]) -> Paired:
        """With what names and shapes left open decided by value."""
        if not reference or not (self.inputs.ambiguous or self.outputs.ambiguous):
            return self
        case = max(list(reference)[:3], key=lambda case: case.size)
        plain = [targets.stand_in(), *(target.plain() for target in targets.defaults() if target.reads_onnx)]
        ways = (list(self._ways(target, case, reference[case])) for target in dict.fromkeys(plain))
        in_order = 0.0, next(_orders(self.inputs), []), next(_orders(self.outputs), [])
        _, inputs, outputs = min(next(filter(None, ways), [in_order]), key=lambda way: way[0])
        return dataclasses.replace(self, inputs=_decided(self.inputs, inputs), outputs=_decided(self.outputs, outputs))

    def _ways(
        self, target: targets.Target, case: Case, reference: Tensors
    ) -> Iterator[tuple[float, list[Link], list[Link]]]:
        """For each way to pair the inputs: how far off the outputs are at best, and the links that give that."""
        with self.file.runner(target) as runner:
            for links in itertools.islice(_orders(self.inputs), MAX_INPUT_ORDERS):
                feeds = dataclasses.replace(self, inputs=_decided(self.inputs, links)).feeds(case.feeds)
                with contextlib.suppress(Stopped):
                    total, outputs = self._closest(runner.once(feeds, [p.name for p in self.file.outputs]), reference)
                    yield total, links, outputs

    def _closest(self, results: Tensors, reference: Tensors) -> tuple[float, list[Link]]:
        def distance(link: Link) -> float:
            return min(_distance(link.back(results[link.onnx.name]), reference[link.source.name]), 1e3)

        chosen: list[Link] = []
        options = [Link(s, o, "value") for ours, theirs in self.outputs.ambiguous for s in ours for o in theirs]
        for link in sorted(options, key=distance):
            if all(link.source != other.source and link.onnx != other.onnx for other in chosen):
                chosen.append(link)
        return sum(map(distance, chosen + self.outputs.links)), chosen

    def feeds(self, feeds: Tensors) -> dict[str, Array]:
        mapped = dict(self.initial)
        for link in self.inputs.links:
            array = link.forward(feeds[link.source.name])
            if link.onnx.dtype != link.source.dtype and STRING not in (link.onnx.dtype, link.source.dtype):
                with contextlib.suppress(AttributeError, TypeError):  # a type that the file leaves undefined
                    array = array.astype(numpy_dtype(link.onnx.dtype))
            mapped[link.onnx.name] = array
        return mapped

    def results(self, outputs: Tensors) -> dict[str, Array]:
        return {link.source.name: link.back(outputs[link.onnx.name]) for link in self.outputs.links}

    def run_case(self, runner: Runner, case: Case) -> dict[str, Array]:
        theirs = {link.source.name: link.onnx.name for link in self.links}
        carry = {theirs[o]: theirs[i] for o, i in self.source.carry.items() if o in theirs and i in theirs}
        carry |= {state.output: state.input for state in self.state}
        return by_call(map(self.results, runner.run([self.feeds(feeds) for feeds in case.calls], self.fetches, carry)))

    def over(self, model: OnnxModel) -> Paired:
        """The same pairing on an edited model."""
        return dataclasses.replace(self, file=self.file.over(model))


def _decided(side: Side, links: Sequence[Link]) -> Side:
    taken = {link.source for link in links}, {link.onnx for link in links}
    missing, extra = ([p for group in side.ambiguous for p in group[own] if p not in taken[own]] for own in (0, 1))
    return Side([*side.links, *links], [], side.missing + missing, side.extra + extra)


def _orders(side: Side) -> Iterator[list[Link]]:
    """Each way to pair the ambiguous ports, starting with the order they are in."""
    ours = [port for group, _ in side.ambiguous for port in group]
    theirs = [port for _, group in side.ambiguous for port in group]

    def extend(chosen: list[Link]) -> Iterator[list[Link]]:
        if len(chosen) == min(len(ours), len(theirs)):
            yield chosen
            return
        for port in theirs:
            if all(port != link.onnx for link in chosen) and pairing.may_be(ours[len(chosen)], port, True):
                yield from extend([*chosen, pairing.link(ours[len(chosen)], port, "value", True)])

    return extend([])
