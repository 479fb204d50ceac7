"""The two kinds of thing that can be run and taken apart: a TensorFlow model and an ONNX file."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xrt.core import targets
from xrt.core.cases import Case, Port, by_call, match_port
from xrt.core.errors import Stopped, UsageError
from xrt.core.extension import LoadRequest
from xrt.core.targets import Target
from xrt.core.tensors import Array, Tensors
from xrt.core.wording import gist
from xrt.formats import streams
from xrt.formats.onnx.cut import cut
from xrt.formats.onnx.model import OnnxModel
from xrt.formats.onnx.steps import OnnxSteps
from xrt.graphs.graph import Constant, Graph
from xrt.graphs.layers import Layers
from xrt.sources import reads
from xrt.sources.forms import Form
from xrt.sources.tensorflow import start
from xrt.sources.tensorflow.spec import SourceSpec, State, stamp
from xrt.sources.workers import tensorflow_worker
from xrt.storage.digests import digest, files_under
from xrt.workers import memory
from xrt.workers.adapters import Loaded
from xrt.workers.requests import Remote, call
from xrt.workers.runner import Runner
from xrt.workers.session import Session
from xrt.workers.stepping import Engine, Probe, StepOptions, Stepper

if TYPE_CHECKING:
    from xrt.sources.tensorflow import describe
else:
    describe = Remote("xrt.sources.tensorflow.describe")


@dataclass(frozen=True)
class Tweak:
    """What an experiment changes about how a target loads."""

    tf32: bool = True
    settings: Mapping[str, Any] = field(default_factory=dict)


AS_IS = Tweak()
WITHOUT_CUDNN = "give xrt the .keras file, or build the layer with use_cudnn=False and save it again"


class Subject(ABC):
    session: Session
    graph: Graph
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    layers: Layers
    # Variables that the model writes.
    states: Sequence[State] = ()
    vocabularies: Mapping[str, Array] = {}
    # Whether callers know its ports by position.
    ordered = True

    @functools.cached_property
    def carry(self) -> dict[str, str]:
        """From --state: each output that is fed to an input of the next call."""
        pairs = self.session.options.state.items()
        ports = [(match_port(output, self.outputs), match_port(input_, self.inputs)) for output, input_ in pairs]
        return {output.name: input_.name for output, input_ in ports if output and input_}

    @abstractmethod
    def runner(self, target: Target, tweak: Tweak = AS_IS) -> Runner: ...

    @abstractmethod
    def part(self, target: Target, feeds: Tensors, fetches: Sequence[str], examples: Tensors, tweak: Tweak) -> Runner:
        """A runner for the nodes between `feeds` and `fetches`."""

    @abstractmethod
    def reference(self) -> Runner:
        """The plainest way to run it: on the CPU, with no plugin and no optimiser."""

    @abstractmethod
    def _stepper(self, options: StepOptions) -> Runner: ...

    def steps(
        self,
        probe: Probe | None = None,
        float64: bool = False,
        replay: bool = False,
        engine: Engine = "plain",
        brief: bool = False,
    ) -> Runner:
        """One op at a time."""
        return self._stepper(StepOptions(probe, float64, replay, engine, brief))

    @abstractmethod
    def weights(self, names: Sequence[str]) -> dict[str, Array]: ...

    def remedy(self, rejection: str) -> str | None:
        """What might make it run, if this rejection is no matter of inputs."""
        return None

    @property
    def front(self) -> Subject | None:
        """The part that --from has cut off. Its outputs are this one's inputs at the cut."""
        return None

    def tables_cut_off(self) -> dict[str, list[Array]]:
        return {}

    def set_aside(self) -> None:  # noqa: B027
        """Give back its memory, until it is next needed."""

    def run_part(
        self, target: Target, feeds: Tensors, fetches: Sequence[str], examples: Tensors, tweak: Tweak = AS_IS
    ) -> dict[str, Array]:
        with self.part(target, feeds, fetches, examples, tweak) as runner:
            return runner.once(feeds, fetches)

    def run_case(self, runner: Runner, case: Case, limit: float | None = None) -> dict[str, Array]:
        return by_call(runner.run(case.calls, [port.name for port in self.outputs], self.carry, limit))

    def first_feeds(self, case: Case) -> dict[str, Array]:
        return {**{state["input"]: state["initial"] for state in self.states}, **case.feeds}


def openable(path: Path, windows: bool = os.name == "nt") -> str:
    """TensorFlow on Windows opens only ASCII paths, so one under C:\\Users\\José is given relative to here."""
    whole = str(path.resolve())
    with contextlib.suppress(ValueError):  # on another drive
        if windows and not whole.isascii() and (near := os.path.relpath(whole)).isascii():
            return near
    return whole


def _spec(session: Session, form: Form) -> SourceSpec:
    options = session.options
    spec = SourceSpec(
        form.kind,
        openable(form.path),
        function=form.function or "",
        keras=form.keras or 0,
        modules=form.modules,
        signature=options.signature,
        trust=options.trust,
        float32=options.float32,
        seed=options.seed,
        from_=tuple(options.from_),
        to=tuple(options.to),
        shapes={name: list(shape) for name, shape in options.shape.items()},
    )
    if spec.trust or reads.reads_more(form):  # it can be another model each time
        return dataclasses.replace(spec, token=uuid.uuid4().hex)
    files = loaded = reads.files_of(form)
    if form.kind == "saved-model":  # its folder may also hold a log that is being written
        loaded = [*form.path.glob("saved_model.pb*"), form.path / "variables", form.path / "assets"]
    stamps = {name: stamp(name) for path in loaded for name in map(os.path.abspath, files_under(path))}
    # Equal only for the same files opened the same way, so that shared workers need not load a model twice.
    token = hashlib.sha256(json.dumps([repr(spec), *map(digest, files)]).encode()).hexdigest()
    return dataclasses.replace(spec, token=token, stamps=stamps)


class TfModel(Subject):
    def __init__(self, session: Session, form: Form) -> None:
        self.session, self.form, self.spec = session, form, _spec(session, form)
        self.worker = tensorflow_worker(session.workers, session.options.interpreter)
        described = self._describe()
        self.inputs = tuple(map(Port.from_plain, described["inputs"]))
        self.outputs = tuple(map(Port.from_plain, described["outputs"]))
        self.states, self.vocabularies = described["states"], described["vocabularies"]
        self.is_keras = self.ordered = described["keras"]
        # Whether its code pins ops to a device, which is what lets a plugin's optimiser into an export.
        self.placed = described["placed"]
        self.other_signatures = described["left_out"]
        constants = {n: Constant(c["dtype"], tuple(c["shape"]), c["value"]) for n, c in described["constants"].items()}
        ends = {
            "inputs": [port.name for port in self.inputs] + [state["input"] for state in self.states],
            "outputs": [port.name for port in self.outputs],
        }
        self.graph = Graph.from_plain({"nodes": described["nodes"], **ends}, constants)
        self.layers = Layers(
            described["layers"], (node.name for node in self.graph.nodes if node.op != "Identity"), self.is_keras
        )

    def _describe(self) -> describe.Described:
        try:
            return self.session.request(self.worker, call(describe.describe, self.spec))
        except Stopped as stop:
            if stop.blameless:
                raise
            hint = "Check that it loads and runs in TensorFlow; if it needs another version, pass --python."
            raise UsageError(f"{self.form.path} cannot be loaded: {gist(stop.message)}.", hint) from stop

    @functools.cached_property
    def front(self) -> TfModel | None:
        if not (starts := self.session.options.from_):
            return None
        return TfModel(self.session.with_options(from_=(), to=starts, state={}), self.form)

    @functools.cached_property
    def uncut(self) -> TfModel:
        return TfModel(self.session.with_options(from_=(), to=(), state={}), self.form)

    def tables_cut_off(self) -> dict[str, list[Array]]:
        return self.session.request(self.worker, call(describe.tables, self.front.spec)) if self.front else {}

    def set_aside(self) -> None:
        if self.spec.stamps:  # or opening it again could give another model
            with self.worker.lock:
                self.worker.stop()

    @functools.cached_property
    def onednn(self) -> bool | None:
        return self.session.request(self.worker, call(start.about))["onednn"]

    def remedy(self, rejection: str) -> str | None:
        if "CudnnRNN" in rejection:
            return WITHOUT_CUDNN
        if ("CPU" in rejection or "NHWC" in rejection) and self.onednn is False:
            return "set TF_ENABLE_ONEDNN_OPTS=1, which gives TensorFlow more CPU kernels"
        return None

    def _load(self, target: Target, outputs: Sequence[str], part: bool, tweak: Tweak) -> Runner:
        env, session = target.env, self.session
        worker = tensorflow_worker(
            session.workers, env.python or session.options.interpreter, env.plugins, target.device
        )
        device = target.device or ("default" if env.plugins else None)
        request = LoadRequest(
            self.spec.path, target.mode, device, (), tuple(outputs), part, tweak.tf32, tweak.settings, self.spec
        )
        return session.runner(worker, call(Loaded, target.runtime.adapter, target.format, request))

    def runner(self, target: Target, tweak: Tweak = AS_IS) -> Runner:
        return self._load(target, [port.name for port in self.outputs], False, tweak)

    def part(self, target: Target, feeds: Tensors, fetches: Sequence[str], examples: Tensors, tweak: Tweak) -> Runner:
        return self._load(target, fetches, True, tweak)

    def reference(self) -> Runner:
        return self.runner(targets.of_source().plain())

    def _stepper(self, options: StepOptions) -> Runner:
        return self.session.runner(self.worker, call(describe.stepper, self.spec, options))

    def weights(self, names: Sequence[str]) -> dict[str, Array]:
        with self.steps() as runner:
            return runner.ask(Stepper.values_of, list(names))


class OnnxFile(Subject):
    """`path` is the file as it will ship, when there is one; taps and cuts are made from the light `model`."""

    def __init__(self, session: Session, model: OnnxModel, path: Path | None = None, data: Sequence[str] = ()) -> None:
        self.session, self.model, self._path, self._data = session, model, path, data
        self.graph, self.inputs, self.outputs = model.graph, model.inputs, model.outputs

    @functools.cached_property
    def layers(self) -> Layers:  # type: ignore[override]
        named = [node.name for node in self.graph.nodes if "/" in node.name and node.op != "Identity"]
        return Layers((), named)

    @property
    def path(self) -> Path:
        return self._path or self.model.path

    @functools.cached_property
    def size(self) -> int:
        return sum(file.stat().st_size for file in [self.path, *(self.path.parent / name for name in self._data)])

    @property
    def is_heavy(self) -> bool:
        return self.size > memory.HEAVY_FILE_BYTES

    def over(self, model: OnnxModel) -> OnnxFile:
        """An edit or a cut of it."""
        return OnnxFile(self.session, model)

    def settings(self, target: Target, part: bool = False) -> dict[str, Any]:
        return streams.settings(self.graph, self.inputs, self.session.options, part) if target.traits.streams else {}

    def runner(self, target: Target, tweak: Tweak = AS_IS, part: bool = False) -> Runner:
        inputs, outputs = (tuple(port.name for port in ports) for ports in (self.inputs, self.outputs))
        settings = {**self.settings(target, part), **tweak.settings}
        request = LoadRequest(str(self.path), target.mode, target.device, inputs, outputs, part, tweak.tf32, settings)
        worker = self.session.workers.of(target, tweak.tf32)
        opener = call(Loaded, target.runtime.adapter, target.format, request, self.model.containers)
        return self.session.runner(worker, opener)

    def part(self, target: Target, feeds: Tensors, fetches: Sequence[str], examples: Tensors, tweak: Tweak) -> Runner:
        return self.over(cut(self.model, feeds, fetches, examples)).runner(target, tweak, part=True)

    def reference(self) -> Runner:
        return self.runner(targets.stand_in())

    def _stepper(self, options: StepOptions) -> Runner:
        opener = call(OnnxSteps, str(self.model.path), targets.stand_in().runtime.kernels or "", options)
        return self.session.runner(self.session.workers.get("onnx"), opener)

    def weights(self, names: Sequence[str]) -> dict[str, Array]:
        return {name: self.model.weight(name) for name in names}
