"""The part of a stock export that needs the source's own environment, which may have neither tf2onnx nor onnx."""

from __future__ import annotations

import dataclasses
import os
import sys
from typing import Any

import tensorflow as tf

from xrt.formats.onnx.export import weights
from xrt.sources.tensorflow import keras_models, private, sources
from xrt.sources.tensorflow.frozen import Emitted, Frozen, Port, as_function
from xrt.sources.tensorflow.spec import SourceSpec


def arguments(spec: SourceSpec, folder: str) -> list[str]:
    """The command's arguments for this source. What is no SavedModel or frozen graph yet is saved as one."""
    source = sources.get(spec)
    frozen = source.frozen
    large = ["--large_model"] if sum(v.nbytes for v in frozen.constants.values()) > weights.EXTERNAL_ABOVE_BYTES else []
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


def run_command(arguments: list[str], opset: int, path: str) -> None:
    from tf2onnx import convert as command

    before, sys.argv = sys.argv, ["tf2onnx.convert", *arguments, "--opset", str(opset), "--output", path]
    try:
        command.main()
    finally:
        sys.argv = before


def after_graph_passes(arguments: list[str], path: str) -> list[str]:
    """Freeze and optimise as the command would, which is all that a plugin can touch. Returns the new arguments."""
    given, graph_def = dict(zip(arguments[::2], arguments[1::2])), tf.compat.v1.GraphDef()
    if "--graphdef" in given:
        with open(given.pop("--graphdef"), "rb") as file:
            graph_def.ParseFromString(file.read())
    else:
        root = tf.saved_model.load(given["--saved-model"])
        function = root.signatures[given["--signature_def"]]
        frozen = private.with_constants(function)
        graph_def = frozen.graph.as_graph_def(add_shapes=True)
        sides = {
            "--inputs": [tensor.name for tensor in frozen.inputs],
            "--outputs": [tensor.name for tensor in frozen.outputs],
            "--rename-inputs": sorted(function.structured_input_signature[1]),
            "--rename-outputs": sorted(function.structured_outputs),
        }
        given = {flag: ",".join(names) for flag, names in sides.items()}
    kept = f"{given['--inputs']},{given['--outputs']}".split(",")
    with open(path, "wb") as file:
        file.write(private.optimised(graph_def, kept, ["constfold", "function", "dependency"]).SerializeToString())
    return ["--graphdef", path, *(word for pair in given.items() for word in pair)]
