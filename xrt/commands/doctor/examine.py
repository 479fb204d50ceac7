"""Try each library, provider and plugin in a worker, where a crash is only a result."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from xrt.commands.doctor import conflicts
from xrt.commands.doctor.checkup import Checkup, Flag, Interpreter, Library, PluginState, Problem, Provider
from xrt.core import environment
from xrt.core.environment import Plugin
from xrt.core.errors import Stopped, UsageError
from xrt.core.report import Severity
from xrt.core.wording import gist, listed
from xrt.workers.launch import START_SECONDS, Worker, Workers

# A small model takes moments, but TensorRT builds an engine first.
TRIAL_SECONDS = 120.0
_NEEDED_FOR = {
    "tensorflow": "Only .onnx files and `xrt replay` work without it.",
    "tf2onnx": "Nothing can be exported without it.",
    "onnx": "No ONNX file can be read without it.",
    "onnxruntime": "The ort targets are absent.",
    "tract": "The tract target is absent.",
}
# This one calls a remote service, and computes nothing here.
_REMOTE_PROVIDERS = ("Azure",)


def examine(workers: Workers, python: str | None = None, progress: Callable[[str], None] = lambda _: None) -> Checkup:
    """`python` is the interpreter whose TensorFlow to examine. The ONNX side is always xrt's own."""
    progress("importing TensorFlow")
    own = workers.get("onnx").request("workers.installed.describe", START_SECONDS)
    other = _described(workers, python) if python else own
    tensorflow = workers.tensorflow(python, accelerators=True).start()
    libraries = [_library(workers.get(name), name) for name in ("onnx", "onnxruntime", "tract")]
    providers = list(_providers(workers)) if all(each.status == "ok" for each in libraries[:2]) else []
    libraries.insert(0, _library(tensorflow, "tensorflow"))
    about = tensorflow.request("sources.tensorflow.start.about", START_SECONDS) if libraries[0].status == "ok" else None
    if about:
        libraries += [_library(tensorflow, name) for name in ("keras", "tf_keras")]
        libraries.append(_library(workers.tensorflow() if python else tensorflow, "tf2onnx"))
    plugins, states = environment.plugins_of(other), []
    for plugin in plugins:
        progress(f"loading the plugin {plugin.library}")
        states.append(_plugin(workers, python, plugin, about["devices"] if about else None))
    flags = {name: os.environ[name] for name in environment.NUMERIC_FLAGS if name in os.environ}
    problems = [
        *_library_problems(libraries),
        *_plugin_problems(workers, python, plugins, states),
        *_gpu_problems(about, providers, bool(python)),
        *conflicts.of_tensorflow(other["versions"], flags),
        *conflicts.of_onnx(own["versions"]),
    ]
    return Checkup(
        xrt=environment.VERSION,
        environment=Interpreter(path=sys.executable, **own),
        source_environment=Interpreter(path=python, **other) if python else None,
        libraries=tuple(libraries),
        devices=tuple(about["devices"]) if about else (),
        providers=tuple(providers),
        plugins=tuple(states),
        flags=tuple(_flags(flags, about, providers)),
        problems=tuple(sorted(problems, key=lambda problem: list(Severity).index(problem.severity))),
    )


def _described(workers: Workers, python: str) -> Any:
    try:
        return workers.get("probe", python).request("workers.installed.describe", START_SECONDS)
    except (Stopped, OSError) as error:
        hint = "Give a Python 3.9 or later that has NumPy, such as .venv/bin/python."
        raise UsageError(f"--python {python} cannot run xrt's worker.", hint) from error


def _library(worker: Worker, name: str) -> Library:
    try:
        return Library(
            name=name, status="ok", version=worker.request("workers.health.version_of", START_SECONDS, name=name)
        )
    except Stopped as stop:
        absent = stop.status == "absent"
        return Library(
            name=name, status="absent" if absent else "broken", detail=None if absent else gist(stop.message)
        )


def _providers(workers: Workers) -> Iterator[Provider]:
    for name in workers.get("onnxruntime").request("runtimes.onnxruntime.adapter.about", START_SECONDS)["providers"]:
        if (short := name.removesuffix("ExecutionProvider")) in _REMOTE_PROVIDERS:
            continue
        try:
            workers.get("onnxruntime-device").request("workers.health.try_provider", TRIAL_SECONDS, provider=short)
        except Stopped as stop:
            yield Provider(name=short, starts=False, detail=gist(stop.message))
        else:
            yield Provider(name=short, starts=True)


def _plugin(workers: Workers, python: str | None, plugin: Plugin, usual: Sequence[str] | None) -> PluginState:
    """`usual` are the devices with no plugin, or None if TensorFlow does not import even then."""
    known: dict[str, Any] = {"library": plugin.library, "switch": plugin.switch, **vars(plugin)}
    if usual is None:
        return PluginState(**known, status="untested", detail="TensorFlow does not import without it either")
    worker = workers.tensorflow(python, (plugin.path,))
    try:
        devices = [
            name
            for name in worker.request("sources.tensorflow.start.about", START_SECONDS)["devices"]
            if name not in usual
        ]
    except Stopped as stop:
        return PluginState(**known, status="broken", detail=gist(stop.message))
    try:
        wrong = worker.request("workers.health.wrong_modes", TRIAL_SECONDS)
        detail = f"a small dense network comes out wrong in {listed(wrong)} mode" if wrong else None
    except Stopped as stop:
        detail = f"a small dense network does not run: {gist(stop.message)}"
    finally:
        worker.stop()
    return PluginState(**known, status="wrong" if detail else "ok", devices=tuple(devices), detail=detail)


def _library_problems(libraries: Sequence[Library]) -> Iterator[Problem]:
    for library in libraries:
        name = library.name
        if library.status == "broken":
            message = f"{name} is installed and cannot be imported: {library.detail}."
            remedy = f"run `pip check` for a clash of versions, or pip install --force-reinstall {name}"
            yield Problem(severity=Severity.ERROR, message=message, remedy=remedy)
        elif library.status == "absent" and name in _NEEDED_FOR:
            message = f"{name} is not installed. {_NEEDED_FOR[name]}"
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
            workers.tensorflow(python, tuple(plugin.path for plugin in loadable)).ready()
        except Stopped as stop:
            yield Problem(
                severity=Severity.ERROR,
                message=f"Loaded together, {listed(loadable)} stop TensorFlow from importing: {gist(stop.message)}.",
                remedy=f"keep only one: {', or '.join(dict.fromkeys(plugin.switch for plugin in loadable))}",
            )


def _gpu_problems(about: Mapping[str, Any] | None, providers: Sequence[Provider], apart: bool) -> Iterator[Problem]:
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
    cuda = next((provider for provider in providers if provider.name == "CUDA"), None)
    if providers and not (cuda and cuda.starts):
        yield Problem(
            severity=Severity.WARNING,
            message=f"This machine has an NVIDIA GPU, and onnxruntime cannot use it: "
            f"{cuda.detail if cuda else 'it is a CPU build'}.",
            remedy=("" if cuda else "pip uninstall onnxruntime, then ") + "pip install 'onnxruntime-gpu[cuda,cudnn]'",
        )


def _flags(variables: Mapping[str, str], about: Mapping[str, Any] | None, providers: Sequence[Provider]) -> list[Flag]:
    found = [Flag(name=name, value=value, effect=environment.NUMERIC_FLAGS[name]) for name, value in variables.items()]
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
