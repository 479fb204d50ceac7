"""The check that a careful user writes by hand: the tf2onnx command, one random batch and `allclose`.

It is the yardstick of scripts/speed.py. Usage: python -m scripts.baseline SAVED_MODEL
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import tensorflow as tf
import tract

BATCH = 4


def run_tract(path: str, feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
    model = tract.onnx().load(path)
    arrays = [feeds[model.input_name(index)] for index in range(model.input_count())]
    for index, array in enumerate(arrays):
        model.set_input_fact(index, ",".join([*map(str, array.shape), f"{array.dtype.kind}{array.itemsize * 8}"]))
    for index in range(model.output_count()):
        model.set_output_fact(index, None)
    return [result.to_numpy() for result in model.into_model().into_runnable().run(arrays)]


def main(saved_model: str, path: str) -> int:
    command = [sys.executable, "-m", "tf2onnx.convert", "--saved-model", saved_model, "--output", path]
    subprocess.run(command, check=True, capture_output=True)
    onnx.checker.check_model(path, full_check=True)

    loaded = tf.saved_model.load(saved_model)
    serve, rng, feeds = loaded.signatures["serving_default"], np.random.default_rng(0), {}
    for name, spec in serve.structured_input_signature[1].items():
        shape = [size or (32 if axis else BATCH) for axis, size in enumerate(spec.shape)]
        values = rng.random(shape) if spec.dtype.is_floating else rng.integers(0, 2, shape)
        feeds[name] = values.astype(spec.dtype.as_numpy_dtype)
    expected = serve(**feeds)

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    results = [session.run(None, feeds)]
    del session
    results.append(run_tract(path, feeds))
    names = [value.name for value in onnx.load(path).graph.output]
    close = [np.allclose(got, expected[name], 1e-4, 1e-5) for result in results for name, got in zip(names, result)]
    return int(not all(close))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(sys.argv[1], str(Path(scratch) / "model.onnx")))
