"""Import TensorFlow with the chosen plugins and devices, which cannot be changed afterwards."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import sys
from collections.abc import Iterator
from typing import Any, TypedDict

from xrt.core.errors import Stopped
from xrt.sources.tensorflow.plugins import import_tensorflow

# Graphs are many small objects, and Python's default of 700 would collect them far too often.
YOUNG_OBJECTS = 50_000
_failure: list[Stopped] = []


@contextlib.contextmanager
def _keras_deferred() -> Iterator[None]:
    """TensorFlow imports Keras at once if it can, which is slow and which few SavedModels need."""
    import_module = importlib.import_module

    def refuse(name: str, package: str | None = None) -> Any:
        if name.endswith("keras.src.optimizers"):
            raise ImportError(name)
        return import_module(name, package)

    importlib.import_module = refuse
    try:
        yield
    finally:
        importlib.import_module = import_module


def begin(plugins: list[str], accelerators: bool) -> None:
    if _failure:
        raise _failure[0]
    if "tensorflow" in sys.modules:
        return
    # Importing makes millions of objects that live for ever, and each collection would walk them all again.
    gc.disable()
    try:
        with _keras_deferred():
            tf = import_tensorflow(plugins)
    except Exception as error:  # a plugin or a broken install can raise anything, and a second try would half work
        missing = isinstance(error, ModuleNotFoundError) and error.name == "tensorflow"
        _failure.append(Stopped("absent" if missing else "cannot-run", str(error)))
        raise _failure[0] from error
    finally:
        gc.freeze()
        gc.set_threshold(YOUNG_OBJECTS)
        gc.enable()
    from xrt.sources.tensorflow import private

    private.unshare_file_tables()
    private.keep_generated_code_in(os.environ.get("XRT_SCRATCH"))
    if accelerators:
        for device in tf.config.list_physical_devices("GPU"):
            with contextlib.suppress(ValueError, RuntimeError):  # a plugin's device may have no such setting
                tf.config.experimental.set_memory_growth(device, True)  # leave room for onnxruntime
    else:
        tf.config.set_visible_devices([], "GPU")


class About(TypedDict):
    devices: list[str]
    onednn: bool | None
    cuda_build: bool


def about() -> About:
    import tensorflow as tf

    from xrt.sources.tensorflow.private import onednn_enabled

    devices = [device.name.replace("/device:", "") for device in tf.config.list_logical_devices()]
    return {
        "devices": devices,
        "onednn": onednn_enabled(),
        "cuda_build": bool(tf.test.is_built_with_cuda()),
    }
