"""The TensorFlow adapter.

A `part` runs the frozen graph between any feeds and outputs, in place of the source itself. `settings["disable"]`
names Grappler passes, and the device "default" leaves placement to TensorFlow, as a user's own program does.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from xrt.core.errors import Stopped
from xrt.core.tensors import Array, Tensors, dtype_name
from xrt.extend import LoadRequest, Placed, Setup
from xrt.sources.tensorflow import keras_models, private, sources
from xrt.sources.tensorflow.frozen import to_array, to_tensor
from xrt.sources.tensorflow.steps import TfSteps
from xrt.workers.stepping import StepOptions

# Bookkeeping that says nothing of where the arithmetic ran.
_PLUMBING = {"Const", "Identity", "IdentityN", "NoOp", "ReadVariableOp", "Placeholder"}
_PLUMBING |= {"_Arg", "_Retval", "_Send", "_Recv", "_HostSend", "_HostRecv", "_DeviceArg", "_DeviceRetval"}
_PLUMBING |= {"_EagerConst", "Shape", "Reshape", "ExpandDims", "Squeeze", "StopGradient"}


def _find_device(device: str) -> str:
    present = [found.name.replace("/device:", "") for found in tf.config.list_logical_devices()]
    wanted = device.upper() if ":" in device else f"{device.upper()}:0"
    if wanted in present:
        return wanted
    reason = "" if tf.test.is_built_with_cuda() or not wanted.startswith("GPU") else "; this build has no CUDA support"
    raise Stopped("absent", f"TensorFlow sees no {wanted} device, only {', '.join(present)}{reason}")


class Model:
    def __init__(self, source: sources.Source, request: LoadRequest) -> None:
        self._source, self._part, self._tf32 = source, request.part, request.tf32
        # Keras can only predict whole, and what it runs is a graph.
        self._mode = "graph" if request.part and request.mode == "predict" else request.mode
        self._fetches = list(request.outputs)
        self._device = None if request.device == "default" else _find_device(request.device or "CPU:0")
        self._optimiser = dict.fromkeys(request.settings.get("disable", ()), False)
        if self._mode == "noopt":
            self._optimiser = {"disable_meta_optimizer": True}
        if self._mode == "predict" and source.keras is None:
            raise Stopped("unsupported", "predict needs a Keras model, and this source is a graph")
        self._inputs = [port.name for port in source.frozen.inputs]
        self._outputs = [port.name for port in source.frozen.outputs]
        self._functions: dict[Any, Callable[..., Any]] = {}
        self._steps = TfSteps(source.frozen, StepOptions()) if self._mode == "eager" else None
        self._state: dict[str, Array] = {}
        self._ran: Counter[tuple[str, str]] = Counter()
        self._xla = self._mode == "xla"
        self.reset()

    def reset(self) -> None:
        self._source.reset()
        self._state = {state.input: state.initial for state in self._source.frozen.states}
        if self._steps:
            self._steps.reset()

    def setup(self) -> Setup:
        if self._mode != "predict":
            return Setup()
        text = "predict used XLA" if self._xla else "predict did not use XLA"
        return Setup(text, text, "xla" if self._xla else "graph")

    def placement(self) -> Placed:
        ran = {key: count for key, count in self._ran.items() if key[1] not in _PLUMBING}
        placed = sum(count for (device, _), count in ran.items() if device == self._device)
        return Placed(placed, sum(ran.values()), tuple(sorted({op for device, op in ran if device != self._device})))

    def fused(self, feeds: Tensors) -> list[str]:
        if self._mode != "graph":
            return []
        self._functions.clear()
        with private.executed_nodes() as nodes:
            self.run(feeds)
        return sorted({node.op for node in nodes if "Fused" in node.op})

    def run(self, feeds: Tensors) -> dict[str, Any]:
        whole, fetches = not self._part, self._fetches
        with self._settings():
            if self._steps and (not whole or self._source.keras is None):
                return self._step(self._steps, feeds, fetches)
            if self._steps and self._device not in ("CPU:0", None) and not self._ran:
                self._step(self._steps, feeds, fetches)  # Keras does not say where each of its ops ran
            if not whole or self._source.call is None:
                return self._run_frozen(feeds, fetches)
            results = self._traced(lambda: self._whole()(*(to_tensor(feeds[name]) for name in self._inputs)))
            return {name: to_array(value) for name, value in zip(self._outputs, results) if name in fetches}

    @contextlib.contextmanager
    def _settings(self) -> Iterator[None]:
        before = tf.config.experimental.tensor_float_32_execution_enabled()
        tf.config.experimental.enable_tensor_float_32_execution(self._tf32)
        try:
            scope = tf.device(self._device) if self._device else contextlib.nullcontext()
            with scope, private.optimiser_options(self._optimiser):
                yield
        except (tf.errors.InvalidArgumentError, tf.errors.NotFoundError, tf.errors.UnimplementedError) as error:
            refusals = ("unsupported operations when trying to compile", "No JIT device", "XLA compilation requires")
            if self._xla and (any(text in error.message for text in refusals) or "tf2xla" in error.message):
                raise Stopped("uncompilable", f"XLA cannot compile this model: {error.message}") from error
            raise
        finally:
            tf.config.experimental.enable_tensor_float_32_execution(before)

    def _step(self, steps: TfSteps, feeds: Tensors, fetches: list[str]) -> dict[str, Any]:
        steps.count_devices = True
        results = steps.run(feeds, fetches)
        self._ran = self._ran or Counter(steps.devices)
        return results

    def _traced(self, call: Callable[[], Any]) -> Any:
        """Make the call, and on a device note where its ops ran: TensorFlow falls back to the CPU in silence."""
        if self._device in ("CPU:0", None) or self._ran or self._mode == "eager":
            return call()
        with private.executed_nodes() as nodes:
            results = call()
        self._ran.update((node.device.rpartition("device:")[2], node.op) for node in nodes)
        if self._xla and not self._ran:  # one compiled kernel, which runs where its results live
            self._ran[results[0].backing_device.rpartition("device:")[2], "XlaLaunch"] += 1
        return results

    def _whole(self) -> Callable[..., Any]:
        source = self._source
        if self._mode in ("eager", "predict"):
            return self._call_keras
        assert source.call is not None
        if self._mode == "noopt":
            return source.call
        if "whole" not in self._functions:
            # A function of its own, so that no kernel built under other settings is reused.
            specs = [tf.TensorSpec(port.shape, port.dtype) for port in source.frozen.inputs]
            traced = tf.function(source.call, input_signature=specs, jit_compile=self._xla or None, autograph=False)
            self._functions["whole"] = traced
        return self._functions["whole"]

    def _call_keras(self, *values: Any) -> list[Any]:
        model = self._source.keras
        assert self._source.pack is not None
        inputs = self._source.pack(values)
        if self._mode == "eager":
            return list(tf.nest.flatten(model(inputs, training=False)))
        if "predict" not in self._functions:
            self._functions["predict"] = model.predict_on_batch
            model.predict_function = None
        self._xla = bool(model.jit_compile if keras_models.is_keras3(model) else getattr(model, "_jit_compile", False))
        return [to_tensor(np.asarray(result)) for result in tf.nest.flatten(model.predict_on_batch(inputs))]

    def _run_frozen(self, feeds: Tensors, fetches: list[str]) -> dict[str, Any]:
        frozen = self._source.frozen
        feeds = {**self._state, **feeds}
        carried = frozen.states if set(self._inputs) <= set(feeds) else []
        wanted = list(dict.fromkeys(fetches + [state.output for state in carried]))
        key = (tuple((n, dtype_name(a), () if n in self._inputs else a.shape) for n, a in feeds.items()), *wanted)
        if key not in self._functions:
            self._functions[key] = sources.frozen_call(frozen, list(feeds), wanted, feeds, self._xla)
        values = self._traced(lambda: self._functions[key](*map(to_tensor, feeds.values())))
        results = {name: to_array(value) for name, value in zip(wanted, values)}
        self._state.update({state.input: results[state.output] for state in carried})
        return {name: results[name] for name in fetches}


def load(request: LoadRequest) -> Model:
    return Model(sources.get(request.source), request)
