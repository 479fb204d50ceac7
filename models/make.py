"""Make the example models in this folder: python models/make.py"""

import shutil
import tempfile
from pathlib import Path

import keras
import numpy as np
import onnx
from keras import layers

import xrt

HERE = Path(__file__).parent
rng = np.random.default_rng(0)


def sigmoid_mlp() -> None:
    """Tells whether a point lies inside a sphere."""
    x = keras.Input((8,), name="x")
    y = layers.BatchNormalization(name="bn")(layers.Dense(32, "relu", name="d1")(x))
    model = keras.Model(x, layers.Dense(1, "sigmoid", name="out")(layers.Dense(16, "relu", name="d2")(y)), name="mlp")
    points = rng.standard_normal((2048, 8)).astype(np.float32)
    model.compile("adam", "binary_crossentropy")
    model.fit(points, (points**2).sum(1) < 7.3, epochs=12, verbose=0)
    shutil.rmtree(HERE / "sigmoid_mlp", ignore_errors=True)
    model.export(HERE / "sigmoid_mlp", verbose=False)


def cnn() -> None:
    """Tells which quarter of an image is brightest."""
    stack = [keras.Input((16, 16, 3), name="image"), layers.Rescaling(1 / 255)]
    for filters in (6, 8):
        stack += [layers.Conv2D(filters, 3, 2, "same"), layers.BatchNormalization(momentum=0.9), layers.ReLU()]
    model = keras.Sequential([*stack, layers.Flatten(), layers.Dense(4, "softmax")], name="cnn")
    quarters = rng.uniform(0, 200, (1024, 2, 2))
    images = quarters.repeat(8, 1).repeat(8, 2)[..., None] + rng.uniform(0, 55, (1024, 16, 16, 3))
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(images, quarters.reshape(-1, 4).argmax(1), epochs=6, verbose=0)
    keras.Model(model.inputs[0], model.outputs[0], name="cnn").save(HERE / "cnn.keras")


def masked_transformer() -> None:
    """Tells whether most of a padded sequence's tokens are from the upper half of the vocabulary."""
    ids, mask = (keras.Input((None,), dtype="int32", name=name) for name in ("ids", "mask"))
    keep = keras.ops.cast(mask, "bool")
    x = layers.Embedding(100, 16)(ids)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 8)(x, x, attention_mask=keep[:, None, :]))
    x = layers.LayerNormalization()(x + layers.Dense(16)(layers.Dense(32, "gelu")(x)))
    label = layers.Dense(2, "softmax")(layers.GlobalAveragePooling1D()(x, mask=keep))
    model = keras.Model({"ids": ids, "mask": mask}, label, name="transformer")
    tokens, kept = rng.integers(0, 100, (1024, 12)), np.arange(12) < rng.integers(3, 13, (1024, 1))
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(
        {"ids": tokens, "mask": kept.astype(int)}, ((tokens >= 50) & kept).sum(1) * 2 > kept.sum(1), epochs=6, verbose=0
    )
    keras.Model(model.input, model.output, name="transformer").save(HERE / "masked_transformer.keras")


def broken_export() -> None:
    """The export of sigmoid_mlp, without its last op."""
    with tempfile.TemporaryDirectory() as scratch:
        xrt.export(HERE / "sigmoid_mlp", out=scratch)
        model = onnx.load(Path(scratch) / "model.onnx")
    sigmoid = next(node for node in model.graph.node if node.op_type == "Sigmoid")
    next(node for node in model.graph.node if node.output[0] == sigmoid.input[0]).output[0] = sigmoid.output[0]
    model.graph.node.remove(sigmoid)
    onnx.save(model, HERE / "sigmoid_mlp_broken.onnx")


if __name__ == "__main__":
    keras.utils.set_random_seed(0)
    for make in (sigmoid_mlp, cnn, masked_transformer, broken_export):
        make()
