"""Run a source model with no help from xrt."""

from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from scripts import direct


def keras_inputs(model: keras.Model, feeds: dict[str, Any]) -> Any:
    return keras.tree.map_structure(lambda port: feeds[port.name], model.input)


def runner(path: Path) -> direct.Runner:
    """Outputs are named as in a SavedModel, and a SavedModel's variables carry over from call to call."""
    if path.suffix == ".onnx":
        return direct.in_onnxruntime(path)
    loaded = keras.models.load_model(path) if path.suffix == ".keras" else tf.saved_model.load(str(path))

    def run(feeds: direct.Arrays) -> direct.Arrays:
        if path.suffix == ".keras":
            outputs = loaded(keras_inputs(loaded, feeds))
        else:
            outputs = loaded.signatures["serving_default"](**tf.nest.map_structure(tf.constant, feeds))
        if not isinstance(outputs, dict):
            outputs = {f"output_{index}": value for index, value in enumerate(tf.nest.flatten(outputs))}
        return {name: np.asarray(value) for name, value in outputs.items()}

    return run
