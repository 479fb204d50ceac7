"""Small trials for `xrt doctor`. Being listed proves nothing, so each library and device is made to do some work."""

from __future__ import annotations

import importlib
import os
import tempfile
from typing import Any

import numpy as np

from xrt.core.errors import Stopped
from xrt.core.tensors import Array
from xrt.extend import Format, LoadRequest
from xrt.workers.adapters import Loaded

# Wide enough for TF32 and half precision. A dropped or wrong op is off by far more.
_TOLERANCE = 0.02


def version_of(name: str) -> str | None:
    try:
        module = importlib.import_module(name)
    except Exception as error:  # a broken install can raise anything
        # An adapter is there without its library, which it imports by name.
        missing = isinstance(error, ModuleNotFoundError) and error.name in (name, *name.split("."))
        raise Stopped("absent" if missing else "cannot-run", str(error)) from error
    return getattr(module, "__version__", None)


def _network() -> tuple[Array, Array, Array, Array]:
    """An input, a kernel, a bias, and the sigmoid of their ReLU."""
    rng = np.random.default_rng(0)
    x, kernel, bias = (rng.normal(size=shape).astype(np.float32) for shape in ((4, 8), (8, 8), (8,)))
    return x, kernel, bias, 1 / (1 + np.exp(-np.maximum(x @ kernel + bias, 0)))


def try_device(adapter: str, format: Format, device: str | None) -> None:
    """Raises `Stopped` unless the device starts, takes some of a small network and gets it right."""
    import onnx

    x, kernel, bias, expected = _network()
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]> trial (float[4, 8] x) => (float[4, 8] y)'
        "{ dense = Gemm(x, kernel, bias) positive = Relu(dense) y = Sigmoid(positive) }"
    )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(*pair) for pair in ((kernel, "kernel"), (bias, "bias")))
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, path := os.path.join(folder, "trial.onnx"))
        session = Loaded(adapter, format, LoadRequest(path, device=device, inputs=("x",), outputs=("y",)))
        result = session.run({"x": x}, ["y"])["y"]
    if not np.allclose(result, expected, rtol=0, atol=_TOLERANCE):
        raise Stopped("cannot-run", "it starts, and a small dense network comes out wrong")
    if device and (placement := session.placement()) and not placement.placed:
        raise Stopped("absent", "it starts, and leaves every op of a small dense network to another provider")


def wrong_modes() -> list[str]:
    """The modes in which this process's TensorFlow, placing ops as it likes, gets a small network wrong."""
    import tensorflow as tf

    x, kernel, bias, expected = _network()

    def network(x: Any) -> Any:
        return tf.sigmoid(tf.nn.relu(tf.nn.bias_add(tf.matmul(x, kernel), bias)))

    modes = {"eager": network, "graph": tf.function(network, autograph=False)}
    return [name for name, run in modes.items() if not np.allclose(run(tf.constant(x)), expected, 0, _TOLERANCE)]
