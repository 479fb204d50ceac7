"""The two kinds of thing that can be run and taken apart: a TensorFlow model and an ONNX file."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from xrt.core.cases import Case, Port, by_call
from xrt.core.errors import Stopped, UsageError
from xrt.core.options import Options
from xrt.core.targets import ORT_NOOPT, Target
from xrt.core.tensors import Array, Tensors
from xrt.core.wording import gist
from xrt.formats.onnx.cut import cut
from xrt.formats.onnx.model import OnnxModel
from xrt.graphs.graph import Constant, Graph
from xrt.graphs.layers import Layers
from xrt.sources.forms import Form
from xrt.sources.tensorflow.spec import SourceSpec
from xrt.storage.digests import digest
from xrt.workers.launch import Worker, Workers
from xrt.workers.runner import Clock, Runner


@dataclass
class Bench:
    """What every step of one check shares."""

    options: Options
    workers: Workers
    # Working files, which do not outlive the check.
    scratch: Path
    progress: Callable[[str], None]
    clock: Clock
    runners: list[Runner] = field(default_factory=list)
    # Loaded ahead of need, for whoever asks for the same graph with the same options.
    warm: list[Runner] = field(default_factory=list)

    @property
    def python(self) -> str | None:
        return self.options.interpreter

    def runner(self, worker: Worker, runtime: str, graph: Any, options: Mapping[str, Any]) -> Runner:
        runner = Runner(worker, self.clock, runtime, graph, options)
        self.runners.append(runner)
        return next((other for other in self.warm if other.is_like(runner)), runner)

    def release(self) -> None:
        for runner in self.runners:
            runner.close()


class Subject(ABC):
    graph: Graph
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    layers: Layers

    def __init__(self, bench: Bench) -> None:
        self.bench = bench
        # From --state: each output that is fed to an input of the next call.
        self.carry: dict[str, str] = {}
        # Variables that the model writes: their tensors before and after a call, initial value and writing op.
        self.states: list[dict[str, Any]] = []
        self.vocabularies: dict[str, Array] = {}

    @abstractmethod
    def runner(self, target: Target, **options: Any) -> Runner: ...

    @abstractmethod
    def reference(self) -> Runner:
        """The plainest way to run it: on the CPU, with no plugin and no optimiser."""

    @abstractmethod
    def steps(self, **options: Any) -> Runner:
        """One op at a time; the options are those of the worker's `Stepper`."""

    @abstractmethod
    def run_part(
        self, target: Target, feeds: Tensors, fetches: Sequence[str], examples: Tensors, **options: Any
    ) -> dict[str, Array]:
        """Run the nodes between `feeds` and `fetches` on a target."""

    @abstractmethod
    def weights(self, names: Sequence[str]) -> dict[str, Array]: ...

    def remedy(self, rejection: str | None) -> str | None:
        """What might make it run, if this rejection is no matter of inputs."""
        return None

    def run_case(self, runner: Runner, case: Case, limit: float | None = None) -> dict[str, Array]:
        return by_call(runner.run(case.calls, [port.name for port in self.outputs], self.carry, limit))


def _token(form: Form, spec: SourceSpec) -> str:
    """Equal only for the same files opened the same way, so that shared workers need not load a model twice."""
    if form.kind == "builder" or spec.trust:  # code can give another model each time
        return uuid.uuid4().hex
    return hashlib.sha256(json.dumps([repr(spec), digest(form.path)]).encode()).hexdigest()


class TfModel(Subject):
    def __init__(self, bench: Bench, form: Form) -> None:
        super().__init__(bench)
        options = bench.options
        self.form = form
        spec = SourceSpec(
            form.kind,
            str(form.path.resolve()),
            "",
            form.function or "",
            form.keras or 0,
            form.modules,
            options.signature,
            options.trust,
            options.seed,
            tuple(options.from_),
            tuple(options.to),
            {name: list(shape) for name, shape in options.shape.items()},
        )
        self.spec = dataclasses.replace(spec, token=_token(form, spec))
        self.worker = bench.workers.tensorflow(bench.python)
        described = self._describe()
        self.inputs = tuple(map(Port.from_plain, described["inputs"]))
        self.outputs = tuple(map(Port.from_plain, described["outputs"]))
        self.states, self.vocabularies = described["states"], described["vocabularies"]
        self.is_keras: bool = described["keras"]
        # Whether its code pins ops to a device, which is what lets a plugin's optimiser into an export.
        self.placed: bool = described["placed"]
        constants = {n: Constant(c["dtype"], tuple(c["shape"]), c["value"]) for n, c in described["constants"].items()}
        ends = {
            "inputs": [port.name for port in self.inputs] + [state["input"] for state in self.states],
            "outputs": [port.name for port in self.outputs],
        }
        self.graph = Graph.from_plain({**described, **ends}, constants)
        self.layers = Layers(
            described["layers"], (node.name for node in self.graph.nodes if node.op != "Identity"), self.is_keras
        )

    def _describe(self) -> Any:
        try:
            self.worker.ready()
        except Stopped as stop:
            where = f"--python {self.bench.options.python}" if self.bench.python else "This environment"
            raise UsageError(
                f"{where} cannot import TensorFlow: {gist(stop.message)}.", "Run `xrt doctor` to see what is wrong."
            ) from stop
        try:
            return self.bench.clock.request(self.worker, "sources.tensorflow.describe.describe", spec=self.spec)
        except Stopped as stop:
            if stop.status == "timeout":
                raise
            hint = "Check that it loads and runs in TensorFlow; if it needs another version, pass --python."
            raise UsageError(f"{self.form.path} cannot be loaded: {gist(stop.message)}.", hint) from stop

    def remedy(self, rejection: str | None) -> str | None:
        of_kernel = "CPU" in (rejection or "") or "NHWC" in (rejection or "")
        if of_kernel and self.bench.clock.request(self.worker, "sources.tensorflow.start.about")["onednn"] is False:
            return "set TF_ENABLE_ONEDNN_OPTS=1, which gives TensorFlow more CPU kernels"
        return None

    def worker_for(self, target: Target, plugins: tuple[str, ...] = ()) -> Worker:
        return self.bench.workers.tensorflow(self.bench.python, plugins, accelerators=target.device is not None)

    def runner(self, target: Target, plugins: tuple[str, ...] = (), **options: Any) -> Runner:
        device = target.device or ("default" if plugins else None)
        settings = {"mode": target.mode, "device": device, **options}
        return self.bench.runner(self.worker_for(target, plugins), "runtimes.tensorflow.adapter", self.spec, settings)

    def reference(self) -> Runner:
        return self.bench.runner(self.worker, "runtimes.tensorflow.adapter", self.spec, {"mode": "noopt"})

    def steps(self, **options: Any) -> Runner:
        return self.bench.runner(self.worker, "runtimes.tensorflow.adapter", self.spec, {"mode": "steps", **options})

    def run_part(
        self, target: Target, feeds: Tensors, fetches: Sequence[str], examples: Tensors, **options: Any
    ) -> dict[str, Array]:
        # Keras can only predict whole, and what it runs is a graph.
        with self.runner(
            Target("tf", target.mode.replace("predict", "graph"), target.device), part=True, **options
        ) as runner:
            return runner.once(feeds, fetches)

    def weights(self, names: Sequence[str]) -> dict[str, Array]:
        with self.steps() as runner:
            return dict(runner.ask("values_of", names=list(names)))


class OnnxFile(Subject):
    """`path` is the file as it will ship, when there is one; taps and cuts are made from the light `model`."""

    def __init__(self, bench: Bench, model: OnnxModel, path: Path | None = None) -> None:
        super().__init__(bench)
        self.model, self._path = model, path
        self.graph, self.inputs, self.outputs = model.graph, model.inputs, model.outputs

    @functools.cached_property
    def layers(self) -> Layers:  # type: ignore[override]
        named = [node.name for node in self.graph.nodes if "/" in node.name and node.op != "Identity"]
        return Layers((), named)

    @property
    def path(self) -> Path:
        return self._path or self.model.path

    def runner(self, target: Target, **options: Any) -> Runner:
        if target.runtime == "tract":
            names = {"inputs": [port.name for port in self.inputs], "outputs": [port.name for port in self.outputs]}
            return self.bench.runner(
                self.bench.workers.get("tract"), "runtimes.tract.adapter", str(self.path), {**names, **options}
            )
        # A provider that crashes must not take the CPU's results with it, and TensorRT reads TF32 only from here.
        env = {"NVIDIA_TF32_OVERRIDE": "0"} if options.get("tf32") is False else {}
        worker = self.bench.workers.get("onnxruntime-device" if target.device else "onnxruntime", env=env)
        settings = {"optimise": target.mode != "noopt", "provider": target.device, **options}
        return self.bench.runner(worker, "runtimes.onnxruntime.adapter", str(self.path), settings)

    def reference(self) -> Runner:
        return self.runner(ORT_NOOPT)

    def steps(self, **options: Any) -> Runner:
        return self.bench.runner(self.bench.workers.get("onnx"), "formats.onnx.steps", str(self.model.path), options)

    def run_part(
        self, target: Target, feeds: Tensors, fetches: Sequence[str], examples: Tensors, **options: Any
    ) -> dict[str, Array]:
        part = OnnxFile(self.bench, cut(self.model, feeds, fetches, examples))
        concrete = {"concrete": True} if target.runtime == "tract" else {}
        with part.runner(target, **{**concrete, **options}) as runner:
            return runner.once({port.name: feeds[port.name] for port in part.inputs}, fetches)

    def weights(self, names: Sequence[str]) -> dict[str, Array]:
        return {name: self.model.weight(name) for name in names}
