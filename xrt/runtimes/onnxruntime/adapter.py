"""The onnxruntime adapter.

Options: `optimise` (default true), `level`, `disable` (optimiser names), `provider`, `tf32`, `config` (session
entries), and `save` (where to write the optimised graph).
"""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np
import onnxruntime

from xrt.core.errors import Stopped
from xrt.core.tensors import STRING, Array, Tensors, as_strings, dtype_name

CPU = "CPUExecutionProvider"
_LEVELS = onnxruntime.GraphOptimizationLevel
_ERRORS_ONLY = 3


def about() -> dict[str, Any]:
    return {"version": onnxruntime.__version__, "providers": onnxruntime.get_available_providers()}


def to_runtime(array: Any) -> Any:
    """onnxruntime takes text as str, and would store the repr of bytes."""
    if not isinstance(array, np.ndarray) or dtype_name(array) != STRING:
        return array
    try:
        return np.array([item.decode() for item in array.ravel()], object).reshape(array.shape)
    except UnicodeDecodeError:
        raise Stopped("cannot-run", "ONNX strings must be UTF-8 text, and this input holds raw bytes") from None


def from_runtime(value: Any) -> Any:
    return as_strings(value) if isinstance(value, np.ndarray) and dtype_name(value) == STRING else value


def session_options(optimise: bool = True) -> Any:
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = _ERRORS_ONLY
    # Spinning threads would starve the other workers.
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if not optimise:
        settings.graph_optimization_level = _LEVELS.ORT_DISABLE_ALL
    return settings


def _provider_name(device: str) -> str:
    available = onnxruntime.get_available_providers()
    for name in available:
        if device.lower() in (name.lower(), name.lower().replace("executionprovider", "")):
            return str(name)
    has = ", ".join(name.replace("ExecutionProvider", "") for name in available)
    raise Stopped("absent", f"this onnxruntime build has no {device} provider (it has {has})")


def _providers(device: str | None, tf32: bool) -> list[Any]:
    kind, _, index = (device or "cpu").partition(":")
    name = _provider_name(kind)
    if name == CPU:
        return [CPU]
    if name in ("CUDAExecutionProvider", "TensorrtExecutionProvider") and hasattr(onnxruntime, "preload_dlls"):
        onnxruntime.preload_dlls()  # finds CUDA and cuDNN when pip installed them
    settings = {"device_id": int(index)} if index else {}
    cuda = ("CUDAExecutionProvider", {**settings, "use_tf32": int(tf32)})
    if name == "CUDAExecutionProvider":
        return [cuda, CPU]
    # TensorRT hands what it cannot build to CUDA, as it would in a deployment.
    return [(name, settings), cuda, CPU] if name == "TensorrtExecutionProvider" else [(name, settings), CPU]


class Session:
    def __init__(self, path: str, options: dict[str, Any]) -> None:
        settings = session_options(options.get("optimise", True))
        if options.get("level"):
            settings.graph_optimization_level = getattr(_LEVELS, options["level"])
        for key, value in options.get("config", {}).items():
            settings.add_session_config_entry(key, value)
        if options.get("save"):
            settings.optimized_model_filepath = options["save"]
        providers = _providers(options.get("provider"), options.get("tf32", True))
        self._provider = providers[0] if isinstance(providers[0], str) else providers[0][0]
        if self._provider != CPU:
            settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        self._session = onnxruntime.InferenceSession(
            path, settings, providers=providers, disabled_optimizers=set(options.get("disable", ()))
        )
        # Without these two steps, a provider that fails to start or to run silently becomes the CPU.
        self._session.disable_fallback()
        if self._provider not in self._session.get_providers():
            short = self._provider.replace("ExecutionProvider", "")
            raise Stopped("absent", f"the {short} provider did not start: its device, driver or libraries are missing")

    def prepare(self) -> None:
        """Loading has done it all."""

    def run(self, feeds: Tensors, fetches: list[str]) -> dict[str, Array]:
        try:
            results = self._session.run(fetches, {name: to_runtime(array) for name, array in feeds.items()})
        except RuntimeError as error:
            raise Stopped("cannot-run", str(error)) from error
        return {name: from_runtime(value) for name, value in zip(fetches, results)}

    def placement(self) -> dict[str, Any] | None:
        """How many nodes the provider took, and the ops left to others."""
        if not hasattr(self._session, "get_provider_graph_assignment_info"):
            return None
        placed, elsewhere = 0, Counter()  # type: (int, Counter[str])
        for part in self._session.get_provider_graph_assignment_info():
            if part.ep_name == self._provider:
                placed += len(part.get_nodes())
            else:
                elsewhere.update(node.op_type for node in part.get_nodes())
        return {"placed": placed, "total": placed + sum(elsewhere.values()), "elsewhere": sorted(elsewhere)}


def load(graph: str, options: dict[str, Any]) -> Session:
    return Session(graph, options)
