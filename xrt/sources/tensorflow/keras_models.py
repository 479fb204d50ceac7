"""Load Keras 2 and Keras 3 files, and describe how to call a Keras model."""

from __future__ import annotations

import builtins
import contextlib
import importlib
import inspect
import re
import tempfile
import zipfile
from typing import Any

import numpy as np
import tensorflow as tf

from xrt.core.errors import UsageError
from xrt.sources.tensorflow import archives
from xrt.sources.tensorflow.private import keras_input_name, keras_inputs, keras_layers, set_keras_policy

_USE_A_BUILDER = "Write a function that imports your code and returns the model, and check file.py:function."


def _keras(major: int) -> Any:
    for name in ("tf_keras", "keras") if major < 3 else ("keras",):
        try:
            module = importlib.import_module(name)
        except ImportError:
            continue
        if module.__version__.startswith("3") == (major >= 3):
            return module
    package = "tf-keras" if major < 3 else "keras 3"
    raise UsageError(f"This is a Keras {major} file, and {package} is not installed.", f"Install {package}.")


def load_file(path: str, major: int, modules: list[str], trust: bool) -> Any:
    """The coordinator has already refused a file that stores code, unless `trust` is set."""
    keras = _keras(major)
    for name in modules:
        try:
            importlib.import_module(name)
        except ImportError as error:
            raise UsageError(
                f"{path} needs the module {name}, which cannot be imported ({error}).",
                "Install it, or pass --python with an environment that has it.",
            ) from error
    if trust:  # a stored lambda loses its globals, and these are the ones people use
        for alias, module in {"tf": tf, "np": np, "keras": keras, "K": keras.backend}.items():
            setattr(builtins, alias, module)
    loader = keras.models.load_model
    extra = {"safe_mode": not trust} if "safe_mode" in inspect.signature(loader).parameters else {}
    try:
        return loader(path, compile=False, **extra)
    except (TypeError, ValueError) as error:
        if zipfile.is_zipfile(path):
            with tempfile.TemporaryDirectory() as folder, contextlib.suppress(TypeError, ValueError):
                return loader(archives.for_inference(path, folder), compile=False, **extra)
        unknown = re.search(r"(?:Could not locate \w+|Unknown [\w ]+:) '?([\w>.]+)", str(error))
        if unknown is None:
            raise
        raise UsageError(
            f"{path} uses {unknown[1].rstrip('.')}, whose code is not in the file.", _USE_A_BUILDER
        ) from error


def compute_in_float32(model: Any) -> None:
    """A mixed policy keeps the weights in float32, so nothing is lost."""
    for layer in keras_layers(model):
        if layer.dtype_policy.name.startswith("mixed_"):
            set_keras_policy(layer, "float32")


def is_model(candidate: Any) -> bool:
    return any(c.__name__ == "Model" and "keras" in c.__module__ for c in type(candidate).__mro__)


def is_keras3(model: Any) -> bool:
    return any(c.__name__ == "Operation" for c in type(model).__mro__)


def layer_names(model: Any) -> list[str]:
    return [name for layer in getattr(model, "layers", ()) for name in [layer.name, *layer_names(layer)]]


def input_specs(model: Any) -> Any:
    """The model's inputs as named TensorSpecs, in the structure it is called with, or None if it does not say."""
    if (structure := keras_inputs(model)) is not None:
        if isinstance(structure, list) and len(structure) == 1:
            structure = structure[0]
        if isinstance(structure, dict) and not any(tf.nest.is_nested(value) for value in structure.values()):
            return {key: tf.TensorSpec(t.shape, t.dtype, key) for key, t in structure.items()}
        return tf.nest.map_structure(lambda t: tf.TensorSpec(t.shape, t.dtype, keras_input_name(t)), structure)
    if not is_keras3(model):
        return model.save_spec()[0][0] if model.save_spec() else None
    # A subclassed model remembers the shape of its first call, batch included, and no dtype.
    shape = (model.get_build_config() or {}).get("input_shape")
    if shape and all(isinstance(size, (int, type(None))) for size in shape):
        return tf.TensorSpec([None, *shape[1:]], tf.float32, "input")
    return None


def output_layers(model: Any) -> list[str]:
    return list(getattr(model, "output_names", None) or ())
