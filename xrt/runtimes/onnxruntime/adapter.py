"""The onnxruntime adapter. Its settings are `level`, `disable` (optimiser names) and `config` (session entries)."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnxruntime

from xrt.core.errors import Stopped
from xrt.core.tensors import STRING, Tensors, as_strings, dtype_name
from xrt.extend import About, LoadRequest, Placed
from xrt.runtimes.onnxruntime.providers import CPU, CUDA, NAMES, SUFFIX, TENSORRT, chain

_LEVELS = onnxruntime.GraphOptimizationLevel
_ERRORS_ONLY = 3
# One session serves every node with the same op, attributes and operand types, in any model.
_MAX_SESSIONS = 2000
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from \S+ failed:"
    r"|\S*/onnxruntime/core/\S+:\d+ (?:[\w:<>*&, ]+\(.*?\)(?: const)?(?: \[with .*?\])? )?"
)
# CoreML's own words for a documented limit.
_EMPTY_ON_COREML = "has zero elements. This is not supported by the CoreML EP"
_TRIVIAL = '<ir_version: 8, opset_import: ["" : 17]> trial (float[2] x) => (float[2] y) { y = Relu(x) }'


def about() -> About:
    names = [name.replace(SUFFIX, "") for name in onnxruntime.get_available_providers()]
    # That one calls a remote service, and computes nothing here.
    return About(onnxruntime.__version__, tuple(name for name in names if name != "Azure"))


@contextlib.contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except (Stopped, MemoryError, OSError):
        raise
    except Exception as error:  # onnxruntime's errors share no other base
        status = "empty" if _EMPTY_ON_COREML in str(error) else "cannot-run"
        raise Stopped(status, _NOISE.sub("", str(error))) from error


def _to_runtime(array: Any) -> Any:
    """onnxruntime takes text as str, and would store the repr of bytes."""
    if isinstance(array, list):
        return [_to_runtime(item) for item in array]
    if not isinstance(array, np.ndarray) or dtype_name(array) != STRING:
        return array
    try:
        return np.array([item.decode() for item in as_strings(array).ravel()], object).reshape(array.shape)
    except UnicodeDecodeError:
        raise Stopped("cannot-run", "ONNX strings must be UTF-8 text, and this input holds raw bytes") from None


def _from_runtime(value: Any) -> Any:
    if hasattr(value, "get_coo_data"):  # a sparse output
        dense, places = np.zeros(value.dense_shape(), value.values().dtype), value.get_coo_data().indices()
        dense.flat[places if places.ndim == 1 else np.ravel_multi_index(tuple(places.T), dense.shape)] = value.values()
        return dense
    return as_strings(value) if isinstance(value, np.ndarray) and dtype_name(value) == STRING else value


def _run(session: Any, feeds: Mapping[str, Any]) -> list[Any]:
    given = {name: _to_runtime(value) for name, value in feeds.items()}
    with _refusals():
        results = session.run(None, given)
    return [_from_runtime(value) for value in results]


def _options(optimise: bool) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ERRORS_ONLY
    # Spinning threads would starve the other workers.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if not optimise:
        options.graph_optimization_level = _LEVELS.ORT_DISABLE_ALL
    return options


@functools.lru_cache(_MAX_SESSIONS)
def _kernel(model: bytes) -> Any:
    options = _options(optimise=False)
    options.enable_cpu_mem_arena = False
    options.intra_op_num_threads = 1  # hundreds of sessions must not each keep a thread pool
    with _refusals():
        return onnxruntime.InferenceSession(model, options, providers=[CPU])


def compute(model: Any, feeds: Mapping[str, Any]) -> list[Any]:
    """Run a small ModelProto on plain kernels."""
    return _run(_kernel(model.SerializeToString()), feeds)


class Session:
    def __init__(self, request: LoadRequest) -> None:
        self._request = request
        kind, _, index = (request.device or "cpu").partition(":")
        self._provider = NAMES.get(kind.lower(), kind + SUFFIX)
        if self._provider not in onnxruntime.get_available_providers():
            has = ", ".join(about().devices)
            raise Stopped("absent", f"this onnxruntime build has no {kind} provider (it has {has})")
        self._providers = chain(self._provider, index, request.tf32)
        self._session = self._open(request.path, self._options()) if self._provider == CPU else self._on_device()

    def _options(self) -> Any:
        options, settings = _options(self._request.mode != "noopt"), self._request.settings
        if "level" in settings:
            options.graph_optimization_level = getattr(_LEVELS, settings["level"])
        for key, value in settings.get("config", {}).items():
            options.add_session_config_entry(key, value)
        return options

    def _open(self, model: str | bytes, options: Any) -> Any:
        """Left to itself, onnxruntime takes the CPU in silence when a provider fails to start or to run."""
        off = set(self._request.settings.get("disable", ()))
        with _refusals():
            session = onnxruntime.InferenceSession(
                model, options, providers=self._providers, disabled_optimizers=off, enable_fallback=0
            )
        session.disable_fallback()
        return session

    def _on_device(self) -> Any:
        import onnx

        if self._provider in (CUDA, TENSORRT) and hasattr(onnxruntime, "preload_dlls"):
            onnxruntime.preload_dlls()  # finds CUDA and cuDNN when pip installed them
        absent = f"the {self._provider.replace(SUFFIX, '')} provider did not start"
        try:  # what stops even this model is no matter of the user's
            started = self._open(onnx.parser.parse_model(_TRIVIAL).SerializeToString(), _options(True)).get_providers()
        except Stopped as stop:
            raise Stopped("absent", f"{absent}: {stop.message}") from stop
        if self._provider not in started:
            raise Stopped("absent", f"{absent}: its device, driver or libraries are missing")
        options = self._options()
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        if not hasattr(onnxruntime.InferenceSession, "get_provider_graph_assignment_info"):  # before 1.24
            self._folder = tempfile.TemporaryDirectory()
            options.enable_profiling, options.profile_file_prefix = True, os.path.join(self._folder.name, "profile")
        return self._open(self._request.path, options)

    def run(self, feeds: Tensors) -> dict[str, Any]:
        return dict(zip((output.name for output in self._session.get_outputs()), _run(self._session, feeds)))

    @functools.cached_property
    def _assigned(self) -> list[tuple[str, str]]:
        """Each node's provider and op."""
        if hasattr(self._session, "get_provider_graph_assignment_info"):
            parts = self._session.get_provider_graph_assignment_info()
            return [(part.ep_name, node.op_type) for part in parts for node in part.get_nodes()]
        with open(self._session.end_profiling(), "rb") as file:
            ran = {event["name"]: event["args"] for event in json.load(file) if "provider" in event.get("args", ())}
        return [
            (args["provider"], args["op_name"]) for args in ran.values() if not args["op_name"].startswith("Memcpy")
        ]

    def placement(self) -> Placed:
        elsewhere = [op for provider, op in self._assigned if provider != self._provider]
        return Placed(len(self._assigned) - len(elsewhere), len(self._assigned), tuple(sorted(set(elsewhere))))

    def fused(self, feeds: Tensors) -> list[str]:
        import onnx

        from xrt.formats.onnx.walk import all_nodes

        with tempfile.TemporaryDirectory() as folder:
            options = self._options()
            options.optimized_model_filepath = os.path.join(folder, "optimised.onnx")
            self._open(self._request.path, options)
            before, after = (
                {node.op_type for node in all_nodes(onnx.load(path, load_external_data=False).graph)}
                for path in (self._request.path, options.optimized_model_filepath)
            )
        return sorted(after - before)


def load(request: LoadRequest) -> Session:
    return Session(request)
