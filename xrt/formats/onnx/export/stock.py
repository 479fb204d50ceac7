"""Export exactly as the `tf2onnx.convert` command does, by running that command's own `main`."""

from __future__ import annotations

import dataclasses
import os
import sys
import zipfile
from typing import Any

import onnx
import tensorflow as tf

from xrt.formats.onnx.export import attach, weights
from xrt.formats.onnx.export.private import ZIPPED_MODEL, numpy_product
from xrt.formats.onnx.walk import all_tensors
from xrt.sources.tensorflow import keras_models, sources
from xrt.sources.tensorflow.frozen import Emitted, Frozen, Port, as_function
from xrt.sources.tensorflow.spec import SourceSpec


def arguments(spec: SourceSpec, folder: str) -> list[str]:
    """The command's arguments for this source. What is no SavedModel or frozen graph yet is saved as one."""
    source = sources.get(spec)
    frozen = source.frozen
    large = ["--large_model"] if sum(v.nbytes for v in frozen.constants.values()) > attach.EXTERNAL_ABOVE_BYTES else []
    if spec.form == "saved-model" and source.signature:
        return ["--saved-model", spec.path, "--signature_def", source.signature, *large]
    if source.call is None:
        found = _as_saved_model(frozen, folder) if large else _as_graph_def(frozen, folder)
        for side, ports in (("inputs", frozen.inputs), ("outputs", frozen.outputs)):
            found += [f"--rename-{side}", ",".join(port.name for port in ports)]
        return found + large
    path = os.path.join(folder, "saved_model")
    call, root = source.call, source.root
    specs = [tf.TensorSpec(port.shape, port.dtype, port.name) for port in frozen.inputs]
    names = [port.name.replace(":", "_") for port in frozen.outputs]
    holder = tf.Module()
    holder.variables_ = list(source.function.variables)
    # Tables and assets are saved through their owner. Keras 3 layers hold theirs as plain attributes.
    holder.owned = _trackables(root) if keras_models.is_keras3(root) else [root]
    serve = tf.function(lambda *values: dict(zip(names, call(*values))), input_signature=specs, autograph=False)
    source.reset()
    tf.saved_model.save(holder, path, signatures=serve)
    return ["--saved-model", path, "--signature_def", "serving_default", *large]


def _as_graph_def(frozen: Frozen, folder: str) -> list[str]:
    emitted, path = Emitted(frozen), os.path.join(folder, "frozen.pb")
    with open(path, "wb") as file:
        file.write(emitted.graph_def.SerializeToString())
    inputs, outputs = (",".join(emitted.tensor[p.name] for p in ports) for ports in (frozen.inputs, frozen.outputs))
    return ["--graphdef", path, "--inputs", inputs, "--outputs", outputs]


def _as_saved_model(frozen: Frozen, folder: str) -> list[str]:
    """A GraphDef holds 2 GB at most, so the weights become variables again. Ports are named to sort in order."""
    holder, path = tf.Module(), os.path.join(folder, "saved_model")
    names = sorted(weights.large(frozen))
    holder.weights = [tf.Variable(frozen.constants[name]) for name in names]
    opened = dataclasses.replace(frozen, inputs=frozen.inputs + list(map(Port.of, names, holder.weights))).pruned()
    function = as_function(opened, [port.name for port in frozen.outputs])

    def serve(*values: Any) -> dict[str, Any]:
        results = function(*values, *(weight.read_value() for weight in holder.weights))
        return {f"out{index:04}": result for index, result in enumerate(results)}

    specs = [tf.TensorSpec(port.shape, port.dtype, f"in{index:04}") for index, port in enumerate(frozen.inputs)]
    tf.saved_model.save(holder, path, signatures=tf.function(serve, input_signature=specs, autograph=False))
    return ["--saved-model", path, "--signature_def", "serving_default"]


def _trackables(layer: Any) -> list[Any]:
    tables = [layer.lookup_table] if getattr(layer, "lookup_table", None) is not None else []
    inner = [value for value in vars(layer).values() if keras_models.is_keras3(value)] + list(
        getattr(layer, "layers", ())
    )
    return tables + [table for child in {id(c): c for c in inner}.values() for table in _trackables(child)]


def convert(arguments: list[str], opset: int, path: str) -> None:
    from tf2onnx import convert as command

    before, sys.argv = sys.argv, ["tf2onnx.convert", *arguments, "--opset", str(opset), "--output", path]
    try:
        with numpy_product():
            command.main()
    finally:
        sys.argv = before
    if "--large_model" in arguments:
        _unzip(path)


def _unzip(path: str) -> None:
    """The command writes a large model as a zip, with a file for each weight. Here they share `<path>.data`."""
    with zipfile.ZipFile(path) as archive, open(path + ".data", "wb") as data:
        model = onnx.load_model_from_string(archive.read(ZIPPED_MODEL))
        for tensor in all_tensors(model):
            if tensor.external_data:
                attach.store(tensor, archive.read(tensor.external_data[0].value), data)
    onnx.save(model, path, "protobuf")
