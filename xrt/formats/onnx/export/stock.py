"""Export exactly as the `tf2onnx.convert` command does, by running that command's own `main`."""

from __future__ import annotations

import os
import sys
from typing import Any

import tensorflow as tf

from xrt.sources.tensorflow import keras_models, sources
from xrt.sources.tensorflow.frozen import Emitted
from xrt.sources.tensorflow.spec import SourceSpec


def arguments(spec: SourceSpec, folder: str) -> list[str]:
    """The command's arguments for this source. What is no SavedModel or frozen graph yet is saved as one."""
    source = sources.get(spec)
    frozen = source.frozen
    if spec.form == "saved-model" and source.signature:
        return ["--saved-model", spec.path, "--signature_def", source.signature]
    if source.call is None:
        emitted = Emitted(frozen)
        path = os.path.join(folder, "frozen.pb")
        with open(path, "wb") as file:
            file.write(emitted.graph_def.SerializeToString())
        found = ["--graphdef", path]
        for side, ports in (("inputs", frozen.inputs), ("outputs", frozen.outputs)):
            found += [f"--{side}", ",".join(emitted.tensor[port.name] for port in ports)]
            found += [f"--rename-{side}", ",".join(port.name for port in ports)]
        return found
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
        command.main()
    finally:
        sys.argv = before
