"""Try each library, provider and plugin in a worker, where a crash is only a result."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from xrt.commands.doctor import conflicts, health
from xrt.commands.doctor.checkup import Checkup, Flag, Interpreter, Library, PluginState, Problem, Provider
from xrt.core import environment, registry
from xrt.core.errors import Stopped
from xrt.core.extension import SOURCE, Runtime
from xrt.core.installation import Installed, Plugin
from xrt.core.report import Severity
from xrt.core.targets import Target
from xrt.core.wording import gist, listed
from xrt.sources.tensorflow import start
from xrt.sources.tensorflow.start import About
from xrt.sources.workers import installed_in, tensorflow_worker
from xrt.workers import adapters, environments
from xrt.workers.launch import Worker, Workers
from xrt.workers.requests import call

# A small model takes moments, but TensorRT builds an engine first.
TRIAL_SECONDS = 120.0
_NEEDED_FOR = {
    "tensorflow": "Only .onnx files and `xrt replay` work without it.",
    "tf2onnx": "Nothing can be exported without it.",
    "onnx": "No ONNX file can be read without it.",
}


def _onnx_runtimes() -> list[Runtime]:
    return [
        runtime
        for runtime in registry.runtimes()
        if runtime.format != SOURCE and (not runtime.witness or registry.is_present(runtime))
    ]


def _interpreter(path: str, installed: Installed) -> Interpreter:
    return Interpreter(path=path, python=installed.python, platform=installed.platform, versions=installed.versions)


def examine(workers: Workers, python: str | None = None, progress: Callable[[str], None] = lambda _: None) -> Checkup:
    """`python` is the interpreter whose TensorFlow to examine. The ONNX side is always xrt's own."""
    progress("importing TensorFlow")
    own = installed_in(workers)
    other = installed_in(workers, python) if python else own
    tensorflow = tensorflow_worker(workers, python, device="any").start()
    onnx = _library(workers.get("onnx"), "onnx")
    runtimes = [_runtime(workers, runtime, onnx.status == "ok") for runtime in _onnx_runtimes()]
    libraries = [_library(tensorflow, "tensorflow"), onnx, *(library for library, _ in runtimes)]
    providers = [provider for _, found in runtimes for provider in found]
    about = tensorflow.request(call(start.about)) if libraries[0].status == "ok" else None
    if about:
        libraries += [_library(tensorflow, name) for name in ("keras", "tf_keras")]
        libraries.append(_library(tensorflow_worker(workers) if python else tensorflow, "tf2onnx"))
    states = [_plugin(workers, python, plugin, about, progress) for plugin in other.plugins]
    problems = [
        *_library_problems(libraries),
        *_plugin_problems(workers, python, other.plugins, states),
        *_gpu_problems(about, providers, bool(python)),
        *conflicts.of_tensorflow(other.versions, environment.flags_set()),
        *conflicts.of_onnx(own.versions),
    ]
    return Checkup(
        xrt=environment.VERSION,
        environment=_interpreter(sys.executable, own),
        source_environment=_interpreter(python, other) if python else None,
        libraries=tuple(libraries),
        devices=tuple(about["devices"]) if about else (),
        providers=tuple(providers),
        plugins=tuple(states),
        flags=tuple(_flags(environment.flags_set(), about, providers)),
        environments=tuple(environments.listing()),
        problems=tuple(sorted(problems, key=lambda problem: list(Severity).index(problem.severity))),
    )


def _library(worker: Worker, name: str, module: str | None = None) -> Library:
    try:
        return Library(name=name, status="ok", version=worker.request(call(health.version_of, module or name)))
    except Stopped as stop:
        absent = stop.status == "absent"
        return Library(
            name=name, status="absent" if absent else "broken", detail=None if absent else gist(stop.message)
        )


def _runtime(workers: Workers, runtime: Runtime, try_devices: bool) -> tuple[Library, list[Provider]]:
    worker = workers.of(Target.of(runtime))
    library = _library(worker, runtime.family, runtime.adapter)
    if library.status != "ok":
        return library, []
    about = worker.request(call(adapters.about, runtime.adapter))
    return library.but(version=about.version), [
        _provider(workers, runtime, name) for name in about.devices if try_devices
    ]


def _provider(workers: Workers, runtime: Runtime, name: str) -> Provider:
    target = Target.of(runtime, device=None if name.lower() == "cpu" else name)
    try:
        workers.of(target).request(
            call(health.try_device, runtime.adapter, target.format, target.device), TRIAL_SECONDS
        )
    except Stopped as stop:
        return Provider(name=name, runtime=runtime.family, starts=False, detail=gist(stop.message))
    return Provider(name=name, runtime=runtime.family, starts=True)


def _plugin(
    workers: Workers, python: str | None, plugin: Plugin, usual: About | None, progress: Callable[[str], None]
) -> PluginState:
    """`usual` is TensorFlow with no plugin, or None if it does not import even then."""
    progress(f"loading the plugin {plugin.library}")
    known: dict[str, Any] = {"library": plugin.library, "switch": plugin.switch, **vars(plugin)}
    if usual is None:
        return PluginState(**known, status="untested", detail="TensorFlow does not import without it either")
    worker = tensorflow_worker(workers, python, [plugin])
    try:
        devices = [name for name in worker.request(call(start.about))["devices"] if name not in usual["devices"]]
    except Stopped as stop:
        return PluginState(**known, status="broken", detail=gist(stop.message))
    try:
        wrong = worker.request(call(health.wrong_modes), TRIAL_SECONDS)
        detail = f"a small dense network comes out wrong in {listed(wrong)} mode" if wrong else None
    except Stopped as stop:
        detail = f"a small dense network does not run: {gist(stop.message)}"
    finally:
        worker.stop()
    return PluginState(**known, status="wrong" if detail else "ok", devices=tuple(devices), detail=detail)


def _library_problems(libraries: Sequence[Library]) -> Iterator[Problem]:
    needed = _NEEDED_FOR | {runtime.family: f"The {runtime.name} targets are absent." for runtime in _onnx_runtimes()}
    for name, reason in registry.installed().broken.items():
        remedy = "mend or uninstall the package that adds it"
        yield Problem(severity=Severity.WARNING, message=f"{name} cannot be used: {reason}.", remedy=remedy)
    for library in libraries:
        name = library.name
        if library.status == "broken":
            message = f"{name} is installed and cannot be imported: {library.detail}."
            remedy = f"run `pip check` for a clash of versions, or pip install --force-reinstall {name}"
            yield Problem(severity=Severity.ERROR, message=message, remedy=remedy)
        elif library.status == "absent" and name in needed:
            message = f"{name} is not installed. {needed[name]}"
            yield Problem(severity=Severity.WARNING, message=message, remedy=f"pip install {name}")


def _plugin_problems(
    workers: Workers, python: str | None, plugins: Sequence[Plugin], states: Sequence[PluginState]
) -> Iterator[Problem]:
    for plugin, state in zip(plugins, states):
        if state.status in ("broken", "wrong"):
            harm = "stops TensorFlow from importing" if state.status == "broken" else "breaks TensorFlow's answers"
            message = f"The plugin {plugin} {harm}: {state.detail}."
            yield Problem(severity=Severity.ERROR, message=message, remedy=plugin.switch)
    loadable = [plugin for plugin, state in zip(plugins, states) if state.status in ("ok", "wrong")]
    if len(loadable) > 1:
        try:
            tensorflow_worker(workers, python, loadable).ready()
        except Stopped as stop:
            yield Problem(
                severity=Severity.ERROR,
                message=f"Loaded together, {listed(loadable)} stop TensorFlow from importing: {gist(stop.message)}.",
                remedy=f"keep only one: {', or '.join(dict.fromkeys(plugin.switch for plugin in loadable))}",
            )


def _gpu_problems(about: About | None, providers: Sequence[Provider], apart: bool) -> Iterator[Problem]:
    if not environment.has_nvidia_gpu():
        return
    if about and not any(device.startswith("GPU") for device in about["devices"]):
        reason = (
            "its CUDA libraries are missing or do not suit the driver" if about["cuda_build"] else "it is a CPU build"
        )
        yield Problem(
            severity=Severity.WARNING,
            message=f"This machine has an NVIDIA GPU, and TensorFlow does not see it: {reason}.",
            remedy="pip install 'tensorflow[and-cuda]'" + (" in the --python environment" if apart else ""),
        )
    for runtime in _onnx_runtimes():
        yield from _idle_gpu(runtime, [provider for provider in providers if provider.runtime == runtime.family])


def _idle_gpu(runtime: Runtime, providers: Sequence[Provider]) -> Iterator[Problem]:
    if runtime.devices and runtime.devices.nvidia and providers:
        own = next((provider for provider in providers if provider.name == runtime.devices.nvidia), None)
        if not (own and own.starts):
            reason = own.detail if own else "it is a CPU build"
            message = f"This machine has an NVIDIA GPU, and {runtime.title} cannot use it: {reason}."
            yield Problem(severity=Severity.WARNING, message=message, remedy=runtime.devices.install(own is not None))


def _flags(variables: Mapping[str, str], about: About | None, providers: Sequence[Provider]) -> list[Flag]:
    found = [Flag(name=name, value=value, effect=registry.flags()[name]) for name, value in variables.items()]
    if about and about["onednn"] is not None:
        effect = "chooses TensorFlow's CPU kernels and fusions; TF_ENABLE_ONEDNN_OPTS switches it"
        found.append(Flag(name="oneDNN", value="on" if about["onednn"] else "off", effect=effect))
    gpu = about and any(device.startswith("GPU") for device in about["devices"])
    if gpu or any(provider.name == "CUDA" and provider.starts for provider in providers):
        value = "off" if variables.get("NVIDIA_TF32_OVERRIDE") == "0" else "on"
        found.append(
            Flag(name="TF32", value=value, effect="rounds matrix products to 10 bits on Ampere and later GPUs")
        )
    return found
