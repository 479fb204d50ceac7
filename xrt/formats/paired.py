"""An ONNX file seen through the source's interface: its names, layouts and state."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from xrt.core.cases import Case, Port, by_call, match_port, shape_text
from xrt.core.errors import Stopped, UsageError
from xrt.core.report import Culprit, Finding, Kind, Severity, StateSummary
from xrt.core.targets import ORT_NOOPT, TRACT
from xrt.core.tensors import STRING, Array, Tensors, dtype_name, numpy_dtype, real
from xrt.core.wording import listed
from xrt.formats import pairing
from xrt.formats.onnx.model import OnnxModel
from xrt.formats.pairing import Link, Side
from xrt.sources.subject import OnnxFile, Subject
from xrt.workers.runner import Runner

# Each way to pair the inputs costs a run. This covers five inputs that all look alike.
MAX_INPUT_ORDERS = 120


def _interface(message: str, severity: Severity = Severity.ERROR, **details: Any) -> Finding:
    culprit = details.pop("culprit", Culprit.EXPORT)
    return Finding(severity=severity, kind=Kind.INTERFACE, culprit=culprit, message=message, **details)


def _distance(actual: Array, expected: Array) -> float:
    if not isinstance(actual, np.ndarray) or actual.shape != expected.shape:
        return math.inf
    if STRING in (dtype_name(actual), dtype_name(expected)):
        return float(np.mean(actual != expected))
    with np.errstate(all="ignore"):
        errors, sizes = np.nan_to_num(real(actual) - real(expected)), np.nan_to_num(real(expected))
        return float(np.linalg.norm(errors) / (np.linalg.norm(sizes) + 1e-30))


class Paired:
    def __init__(self, source: Subject, file: OnnxFile, exported_states: Sequence[Mapping[str, Any]] = ()) -> None:
        self.source, self.file = source, file
        # State that the file carries explicitly: its output to its input, and each input's first value.
        self.carry: dict[str, str] = {}
        self.initial: dict[str, Array] = {}
        self.state: list[StateSummary] = []
        self._find_state(exported_states)
        chosen = self._chosen_pairs()
        own_outputs = [port for port in file.outputs if port.name not in self.carry]
        self.inputs = pairing.pair(source.inputs, [p for p in file.inputs if p.name not in self.initial], chosen, True)
        transposes = any(link.perm for link in self.inputs.links)
        self.outputs = pairing.pair(source.outputs, own_outputs, chosen, transposes)

    def _chosen_pairs(self) -> dict[str, str]:
        chosen = {}
        for ours, theirs in self.source.bench.options.map.items() if self.source is not self.file else ():
            for name, subject, side in ((ours, self.source, "the source"), (theirs, self.file, "the ONNX file")):
                if not match_port(name, subject.inputs + subject.outputs):
                    known = ", ".join(port.name for port in subject.inputs + subject.outputs)
                    raise UsageError(f"--map {ours}={theirs}: {side} has no {name}.", f"It has {known}.")
            ports = [match_port(n, s.inputs + s.outputs) for n, s in ((ours, self.source), (theirs, self.file))]
            chosen[ports[0].name if ports[0] else ours] = ports[1].name if ports[1] else theirs
        return chosen

    def _find_state(self, exported: Sequence[Mapping[str, Any]]) -> None:
        file, source = self.file, self.source
        pairs = [(state["output"], state["input"]) for state in exported]
        if source.states and not pairs:  # an earlier export of xrt's
            numbered = [p.name for p in file.inputs if re.fullmatch(r"state_\d+_in", p.name)]
            pairs = [(name[:-2] + "out", name) for name in numbered if match_port(name[:-2] + "out", file.outputs)]
        for output, input_ in source.bench.options.state.items():
            if match_port(output, source.outputs) and match_port(input_, source.inputs):
                continue
            ends = match_port(output, file.outputs), match_port(input_, file.inputs)
            if not (ends[0] and ends[1]):
                raise UsageError(
                    f"--state {output}={input_} does not name an output and an input.",
                    f"The ONNX file has outputs {listed(file.outputs)}, and inputs {listed(file.inputs)}.",
                )
            pairs.append((ends[0].name, ends[1].name))
        unused = list(source.states)
        for output, input_ in dict.fromkeys(pairs):
            port = next(port for port in file.inputs if port.name == input_)
            state = next((state for state in unused if port.accepts(state["initial"].shape)), None)
            unused = [other for other in unused if other is not state]
            zeros = np.zeros([size or 1 for size in port.shape or ()], numpy_dtype(port.dtype))
            self.carry[output], self.initial[input_] = input_, state["initial"] if state else zeros
            variable = state["input"].removesuffix(":0") if state else None
            self.state.append(StateSummary(input=input_, output=output, variable=variable))

    @property
    def runnable(self) -> bool:
        return not self.inputs.extra and bool(self.outputs.links or self.outputs.ambiguous)

    def pinned_sizes(self) -> dict[str, tuple[int | None, ...]]:
        """Inputs whose dynamic sizes the file has fixed, with the shapes that it takes."""
        pinned = {}
        for link in self.inputs.links:
            if (shape := self._as_source(link)) and link.source.accepts(shape) and link.source.shape:
                merged = tuple(ours or theirs for ours, theirs in zip(link.source.shape, shape))
                if merged != link.source.shape:
                    pinned[link.source.name] = merged
        return pinned

    @staticmethod
    def _as_source(link: Link) -> tuple[int | None, ...] | None:
        shape = link.onnx.shape
        return tuple(shape[axis] for axis in np.argsort(link.perm)) if shape and link.perm else shape

    def accepts(self, case: Case) -> bool:
        return all(
            Port("", "", self._as_source(link)).accepts(case.feeds[link.source.name].shape)
            for link in self.inputs.links
        )

    def settle(self, case: Case, reference: Tensors) -> None:
        """Decide by value what names and shapes left open."""
        if not (self.inputs.ambiguous or self.outputs.ambiguous):
            return
        sure_inputs, best = list(self.inputs.links), None
        for target in (ORT_NOOPT, TRACT):
            with self.file.runner(target) as runner:
                for links in itertools.islice(_orders(self.inputs), MAX_INPUT_ORDERS):
                    self.inputs.links = sure_inputs + links
                    with contextlib.suppress(Stopped):
                        results = runner.once(self.feeds(case.feeds), [port.name for port in self.file.outputs])
                        total, outputs = self._closest_outputs(results, reference)
                        best = (total, links, outputs) if best is None or total < best[0] else best
            if best:
                break
        self.inputs.links = sure_inputs + (best[1] if best else next(_orders(self.inputs), []))
        self.outputs.links += best[2] if best else next(_orders(self.outputs), [])
        for side in (self.inputs, self.outputs):
            side.missing += [p for ours, _ in side.ambiguous for p in ours if all(k.source != p for k in side.links)]
            side.extra += [p for _, theirs in side.ambiguous for p in theirs if all(k.onnx != p for k in side.links)]
            side.ambiguous = []

    def _closest_outputs(self, results: Tensors, reference: Tensors) -> tuple[float, list[Link]]:
        def distance(link: Link) -> float:
            return min(_distance(self._back(link, results[link.onnx.name]), reference[link.source.name]), 1e3)

        chosen: list[Link] = []
        options = [Link(s, o, "value") for ours, theirs in self.outputs.ambiguous for s in ours for o in theirs]
        for link in sorted(options, key=distance):
            if all(link.source != other.source and link.onnx != other.onnx for other in chosen):
                chosen.append(link)
        return sum(map(distance, chosen + self.outputs.links)), chosen

    def feeds(self, feeds: Tensors) -> dict[str, Array]:
        mapped = dict(self.initial)
        for link in self.inputs.links:
            array = feeds[link.source.name]
            if link.perm and len(link.perm) == array.ndim:
                array = array.transpose(link.perm)
            if link.onnx.dtype != link.source.dtype and STRING not in (link.onnx.dtype, link.source.dtype):
                with contextlib.suppress(AttributeError, TypeError):  # a sequence or a map, which the runtime refuses
                    array = array.astype(numpy_dtype(link.onnx.dtype))
            mapped[link.onnx.name] = array
        return mapped

    @staticmethod
    def _back(link: Link, array: Array) -> Array:
        return array.transpose(np.argsort(link.perm)) if link.perm and np.ndim(array) == len(link.perm) else array

    def results(self, outputs: Tensors) -> dict[str, Array]:
        return {link.source.name: self._back(link, outputs[link.onnx.name]) for link in self.outputs.links}

    def run_case(self, runner: Runner, case: Case) -> dict[str, Array]:
        theirs = {link.source.name: link.onnx.name for link in self.inputs.links + self.outputs.links}
        carry = {theirs[o]: theirs[i] for o, i in self.source.carry.items() if o in theirs and i in theirs}
        fetches = [link.onnx.name for link in self.outputs.links]
        calls = runner.run([self.feeds(feeds) for feeds in case.calls], fetches, {**carry, **self.carry})
        return by_call(map(self.results, calls))

    def over(self, model: OnnxModel) -> Paired:
        """The same pairing on an edited model."""
        twin = object.__new__(Paired)
        twin.__dict__ = {**self.__dict__, "file": OnnxFile(self.file.bench, model)}
        return twin

    def findings(self, unit: str | None, shapes: Mapping[str, Sequence[int]]) -> list[Finding]:
        """`unit` is the type that the whole file was converted to, and `shapes` are those that the user fixed."""
        found = []
        if extra := self.inputs.extra:
            why = "a captured constant or a state variable became an input"
            hint = "export with xrt; or pair it with --map SOURCE=ONNX, or with --state OUTPUT=INPUT if it is state"
            message = f"The ONNX file needs {listed(extra, 3)}, which the source does not take."
            found.append(_interface(message, why=why if not self.inputs.missing else None, next=hint))
        if missing := self.outputs.missing:
            found.append(
                _interface(
                    f"The ONNX file has no output for {listed(missing, 3)}.", next="pair it with --map, if it is there"
                )
            )
        used = {name for node in self.source.graph.nodes for name in node.inputs}
        for port in self.inputs.missing:
            severity = Severity.ERROR if port.name in used else Severity.NOTE
            found.append(_interface(f"The ONNX file has no input for {port}.", severity))
        for link in self.inputs.links + self.outputs.links:
            found += self._link_findings(link, unit, shapes)
        if self.outputs.extra:
            found.append(
                _interface(
                    f"The ONNX file also gives {listed(self.outputs.extra, 3)}, which is not checked.", Severity.NOTE
                )
            )
        links = [k for k in self.inputs.links + self.outputs.links if k.perm or k.source.name != k.onnx.name]
        if links:
            pairs = [
                f"{k.source.name} = {k.onnx.name} (by {k.how}" + (", channels first)" if k.perm else ")") for k in links
            ]
            found.append(_interface(f"Paired {', '.join(pairs)}.", Severity.NOTE, culprit=Culprit.UNKNOWN))
        return found

    def _link_findings(self, link: Link, unit: str | None, shapes: Mapping[str, Sequence[int]]) -> Iterator[Finding]:
        ours, theirs = link.source, dataclasses.replace(link.onnx, shape=self._as_source(link))
        is_input = link in self.inputs.links
        if ours.dtype != theirs.dtype and theirs.dtype != "undefined":
            severity = Severity.NOTE if theirs.dtype == unit else Severity.ERROR
            yield _interface(
                f"{theirs.name} is {theirs.dtype} in the ONNX file and {ours.dtype} in the source.", severity
            )
        texts = f"{shape_text(link.onnx.shape)} in the ONNX file and {shape_text(ours.shape)} in the source"
        if is_input and not ours.accepts(theirs.shape):
            yield _interface(f"{theirs.name} has shape {texts}.")
        elif is_input and ours.name in self.pinned_sizes():
            intended = ours.name in shapes or self.source.bench.options.only_inputs
            example = ",".join(str(size or 1) for size in self.pinned_sizes()[ours.name])
            yield _interface(
                f"A dynamic size is fixed: {theirs.name} has shape {texts}.",
                Severity.NOTE if intended else Severity.ERROR,
                next=None
                if intended
                else f"export it with dynamic sizes or, if this is intended, pass --shape {ours.name}={example}",
            )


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
