"""The ways from an entry to a saved model, and from that to an ONNX file. None of them uses xrt."""

import shutil
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import keras
import numpy as np
import onnx
import onnxsim
import tensorflow as tf
import tf2onnx.convert

from scripts import direct, rewrites
from scripts.pairs.entry import Edit, Net, Pair, Threaded, trained
from scripts.sources import keras_inputs


def _simplified(path: Path, target: Path) -> None:
    onnx.save(onnxsim.simplify(onnx.load(path))[0], target)


REWRITES = {"ort": rewrites.optimised, "onnxsim": _simplified, "renamed": rewrites.renumbered}


def _train(model: keras.Model) -> None:
    for weight in model.trainable_weights + [w for w in model.weights if w.name.startswith("moving_")]:
        scale = 1.0 if weight.name == "embeddings" else 0.1 if len(weight.shape) == 1 else None
        value = trained(weight.path, *weight.shape, scale=scale)
        weight.assign({"gamma": 1 + value, "moving_variance": 0.1 * np.exp(5 * value)}.get(weight.name, value))


def _trace(entry: Pair, old: bool, net: Net, state: list[tf.TensorSpec]) -> Any:
    def serve(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        Threaded.ends["in"] = inputs[-1]
        result = entry.model(old, net, *inputs[: len(entry.specs)])
        outputs = result if isinstance(result, dict) else {"output": result}
        return {**outputs, "state_0_out": Threaded.ends["out"]} if state else outputs

    specs = [tf.TensorSpec(*spec, name) for name, spec in entry.specs.items()]
    return tf.function(serve, input_signature=specs + state, autograph=False).get_concrete_function()


def save(entry: Pair, old: bool, stem: Path, threaded: bool = False) -> Path:
    if entry.specs:
        traced = _trace(entry, old, net := Net(), [])
        if threaded:
            state = tf.TensorSpec(net.made["state"].shape, tf.float32, "state_0_in")
            traced = _trace(entry, old, net := Threaded(), [state])
        tf.saved_model.save(net, str(stem), signatures=traced)
        return stem
    keras.backend.clear_session()
    model = entry.model(old)
    if isinstance(model, onnx.ModelProto):
        onnx.save(model, stem.with_suffix(".onnx"))
        return stem.with_suffix(".onnx")
    _train(model)
    model.save(stem.with_suffix(".keras"))
    return stem.with_suffix(".keras")


def _specs(model: keras.Model) -> dict[str, tf.TensorSpec]:
    return {port.name: tf.TensorSpec(port.shape, port.dtype, port.name) for port in model.inputs}


def _by_function(source: Path, target: Path, opset: int) -> None:
    if source.suffix == ".keras":
        loaded = keras.models.load_model(source)
        specs, call = _specs(loaded), lambda **feeds: {"output": loaded(keras_inputs(loaded, feeds))}
    else:
        loaded = tf.saved_model.load(str(source))
        call = loaded.signatures["serving_default"]
        specs = call.structured_input_signature[1]
    function = tf.function(lambda *inputs: call(**dict(zip(specs, inputs))), autograph=False)
    tf2onnx.convert.from_function(function, list(specs.values()), opset, output_path=str(target))


def _by_command(source: Path, target: Path, opset: int) -> None:
    if source.suffix == ".keras":
        saved = target.parent / "scratch" / "saved"
        keras.models.load_model(source).export(saved, verbose=False)
        source = saved
    command = ["tf2onnx", "--saved-model", str(source), "--output", str(target), "--opset", str(opset)]
    with mock.patch.object(sys, "argv", command):
        tf2onnx.convert.main()


def convert(source: Path, route: str, target: Path, feeds: direct.Arrays, edit: Edit | None = None) -> None:
    first, *steps = route.split("+")
    converter, _, opset = first.partition("@")
    if converter == "onnx":
        shutil.copy(source, target)
    elif converter == "keras":
        model = keras.models.load_model(source)
        model(keras_inputs(model, feeds))  # Keras exports only a model that has been called
        model.export(target, format="onnx", verbose=False, input_signature=[keras_inputs(model, _specs(model))])
    elif converter == "function":
        _by_function(source, target, int(opset or 18))
    else:
        _by_command(source, target, int(opset or 15))
    if edit:
        edit(model := onnx.load(target))
        onnx.save(model, target)
    for step in steps:
        REWRITES[step](target, target)
    onnx.checker.check_model(target, full_check=True)
