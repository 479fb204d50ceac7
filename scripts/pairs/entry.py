"""The form of an entry, and the parts that entries are written with."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import onnx
import tensorflow as tf

F32, F64, I16, I32, I64, U8 = tf.float32, tf.float64, tf.int16, tf.int32, tf.int64, tf.uint8
Edit = Callable[[onnx.ModelProto], None]


@dataclass(frozen=True)
class Pair:
    """A model in two versions, or in one version with a bad edit of its file.

    With `specs`, `model(old, net, *inputs)` is traced into a SavedModel. Without, `model(old)` returns a Keras or ONNX
    model. `wrong` and `twin` are routes to a file: a converter, its opset, and rewrites, as in `tf2onnx@13+onnxsim`.
    The converters are the `tf2onnx` command, its `function` API, Keras's own export (`keras`) and none (`onnx`).
    `rare` says that ordinary inputs may hide the fault. A stateful model's witness is a list of calls.
    """

    model: Callable[..., Any]
    wrong: str
    twin: str
    witness: dict[str, np.ndarray] | list[dict[str, np.ndarray]]
    rare: bool
    edit: Edit | None
    specs: dict[str, tuple[list[int | None], tf.DType]]


PAIRS: dict[str, Pair] = {}


def pair(wrong: str, twin: str, witness: Any, *, rare: bool = False, edit: Edit | None = None, **specs: Any) -> Any:
    def register(model: Callable[..., Any]) -> None:
        PAIRS[model.__name__] = Pair(model, wrong, twin, witness, rare, edit, specs)

    return register


def normal(*shape: int, seed: int = 0, scale: float = 1.0) -> np.ndarray:
    return (np.random.default_rng([seed, *shape]).normal(size=shape) * scale).astype(np.float32)


def integers(low: int, high: int, *shape: int, dtype: Any = np.int64) -> np.ndarray:
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def floats(rows: Any) -> np.ndarray:
    return np.array(rows, np.float32)


def trained(name: str, *shape: int, scale: float | None = None) -> np.ndarray:
    """Stands in for a trained weight. It depends on name and shape alone, so both versions of a model share it."""
    return normal(*shape, seed=zlib.crc32(name.encode()), scale=scale or np.prod(shape[:-1]) ** -0.5)


class Net(tf.Module):
    """Layers whose variables are made on first use."""

    def __init__(self) -> None:
        super().__init__()
        self.made: dict[str, tf.Variable] = {}

    def variable(self, name: str, value: np.ndarray) -> tf.Variable:
        if name not in self.made:
            with tf.init_scope():
                self.made[name] = tf.Variable(value, name=name)
        return self.made[name]

    def weight(self, name: str, *shape: int, scale: float | None = None) -> tf.Variable:
        return self.variable(name, trained(name, *shape, scale=scale))

    def recall(self, *shape: int) -> tf.Tensor:
        """What the last call kept."""
        return self.variable("state", np.zeros(shape, np.float32)).read_value()

    def keep(self, value: tf.Tensor) -> tf.Tensor:
        self.made["state"].assign(value)
        return value

    def dense(self, name: str, x: tf.Tensor, units: int) -> tf.Tensor:
        kernel, bias = self.weight(f"{name}/kernel", x.shape[-1], units), self.weight(f"{name}/bias", units, scale=0.1)
        with tf.name_scope(name):
            return x @ kernel + bias

    def mlp(self, x: tf.Tensor, units: int, name: str = "head") -> tf.Tensor:
        return self.dense(f"{name}_out", tf.nn.relu(self.dense(f"{name}_hidden", x, 16)), units)

    def conv(self, name: str, x: tf.Tensor, filters: int, stride: int = 1, **options: Any) -> tf.Tensor:
        kernel = self.weight(f"{name}/kernel", *[3] * (x.shape.rank - 2), x.shape[-1], filters)
        bias = self.weight(f"{name}/bias", filters, scale=0.1)
        with tf.name_scope(name):
            return tf.nn.convolution(x, kernel, stride, **{"padding": "SAME", **options}) + bias

    def classify(self, x: tf.Tensor, classes: int = 5) -> tf.Tensor:
        """Two convolutions over an image or a sequence, pooling and a softmax."""
        x = tf.nn.relu(self.conv("conv2", tf.nn.relu(self.conv("conv1", x, 8)), 12))
        return tf.nn.softmax(self.dense("logits", tf.reduce_mean(x, list(range(1, x.shape.rank - 1))), classes))

    def embed(self, name: str, ids: tf.Tensor, rows: int, width: int = 16, scale: float = 1.0) -> tf.Tensor:
        return tf.gather(self.weight(name, rows, width, scale=scale), ids)


class Threaded(Net):
    """A net whose state is passed in and out, as one rewrites it by hand for a converter that drops variables."""

    # Kept off the instance, where saving would try to track the tensors.
    ends: ClassVar[dict[str, tf.Tensor]] = {}

    def recall(self, *shape: int) -> tf.Tensor:
        return self.ends["in"]

    def keep(self, value: tf.Tensor) -> tf.Tensor:
        self.ends["out"] = value
        return value


def set_attribute(op: str, **values: Any) -> Edit:
    """An edit of the first node of this op."""

    def edit(model: onnx.ModelProto) -> None:
        node = next(node for node in model.graph.node if node.op_type == op)
        kept = [attribute for attribute in node.attribute if attribute.name not in values]
        del node.attribute[:]
        node.attribute.extend([*kept, *(onnx.helper.make_attribute(*item) for item in values.items())])

    return edit


def parsed(text: str, **weights: np.ndarray) -> onnx.ModelProto:
    model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 17, "ai.onnx.ml": 3]>' + text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in weights.items())
    for node in model.graph.node:
        node.name = f"/{node.output[0]}/{node.op_type}"
    return model
