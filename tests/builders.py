"""Build small models for tests."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper


def saved_function(path, function, **specs):
    """Save `function` as a SavedModel. Each spec is a shape (float32), or a (shape, dtype) pair."""
    import tensorflow as tf

    signature = [
        tf.TensorSpec(*(spec if isinstance(spec, tuple) else (spec, "float32")), name=name)
        for name, spec in specs.items()
    ]
    module = tf.Module()
    module.serve = tf.function(function, input_signature=signature, autograph=False)
    tf.saved_model.save(module, str(path), signatures=module.serve)
    return Path(path)


def saved_keras(path, layers, shape, dtype="float32", seed=0):
    """Save a Keras 3 model with the input `x`. `layers` maps that input to the outputs."""
    import keras

    keras.backend.clear_session()
    keras.utils.set_random_seed(seed)
    x = keras.Input(shape, dtype=dtype, name="x")
    model = keras.Model(x, layers(x))
    # Fresh biases and normalisations are zeros and ones, which would hide faults in them.
    rng = np.random.default_rng(seed)
    for weight in model.weights:
        if len(weight.shape) == 1 and "float" in weight.dtype:
            positive = "variance" in weight.name or "gamma" in weight.name
            weight.assign(rng.uniform(0.5, 1.5, weight.shape) if positive else rng.normal(0, 0.2, weight.shape))
    model.save(path)
    return Path(path)


def saved_onnx(path, text, opset=18, **weights):
    """Save a graph written in ONNX's text syntax, with these arrays as initializers."""
    graph = onnx.parser.parse_graph(text)
    graph.initializer.extend(numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items())
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8), path)
    return Path(path)


def export_of(report):
    return Path(report.models[0].folder) / report.export
