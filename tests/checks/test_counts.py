"""Every count in a message is held to one made directly from the same evidence."""

import re

import numpy as np
import pytest

from tests.builders import export_of, saved_function, saved_keras, saved_onnx
from xrt.graphs.graph import Graph, Node
from xrt.judge import weights
from xrt.judge.decisions import Flips, flips
from xrt.judge.invariants import Invariant

RNG = np.random.default_rng(0)
TABLE = RNG.normal(size=(258, 40)).astype(np.float32)


def detail(ours, theirs, reader):
    file = Graph((Node("n", reader, ("x", "v"), ("y",)),), ("x",), ("y",))
    (found,) = weights.compare(Graph((), (), ()), {"w": ours}, file, {"v": theirs}).differences
    return found.detail


def test_a_shifted_table_is_altered_wherever_it_differs():
    shifted = np.concatenate([TABLE[1:], np.zeros((1, 40), np.float32)])

    assert (shifted != TABLE).sum() == 10_320
    assert detail(TABLE, shifted, "Gather") == (
        "altered in 10,320 of 10,320 elements (all but 40 of its values are still there)"
    )


def test_reordered_gates_are_altered_only_where_a_value_changed():
    gates = np.roll(TABLE, 10, 1).T.copy()
    gates[3, :7] = 9.5

    assert detail(TABLE, gates, "LSTM") == "altered in 7 of 10,320 elements"


def test_an_infinity_on_both_sides_is_not_altered():
    ours = np.where(TABLE > 3, np.inf, TABLE)
    theirs = ours.copy()
    theirs[0, :3] = 0

    assert detail(ours, theirs, "Gather") == "zeroed in 3 of 10,320 elements"


@pytest.mark.parametrize(("activation", "same"), [("Relu", True), ("Tanh", False)])
def test_a_stale_export_names_the_matrices_it_counts(check, tmp_path, activation, same):
    def save(name, op):
        shapes = {"w1": (8, 16), "b1": (16,), "w2": (16, 5)}
        body = f"g (float[N,8] x) => (float[N,5] y) {{ h = Gemm(x, w1, b1) a = {op}(h) y = MatMul(a, w2) }}"
        arrays = {key: RNG.normal(size=shape).astype(np.float32) for key, shape in shapes.items()}
        return saved_onnx(tmp_path / name, body, **arrays | {"b1": np.float32(np.arange(16) + arrays["b1"] / 9)})

    report = check(save("a.onnx", "Relu"), onnx=save("b.onnx", activation), on=["ort"])

    message = next(finding.message for finding in report.findings if "stale" in finding.message)
    assert re.search(r"all 2 weight matrices differ \(w. and w.\)", message)
    assert ("the same layers" in message) == same


def test_a_retrained_keras_model_has_the_same_layers(check, tmp_path):
    from keras import layers

    def net(x):
        x = layers.BatchNormalization()(layers.Conv2D(8, 3, 2, "same")(x))
        x = layers.MaxPooling2D()(layers.Conv2D(6, 3, activation="leaky_relu")(layers.ReLU()(x)))
        return layers.Dense(5, "softmax")(layers.Dense(7, "tanh")(layers.GlobalAveragePooling2D()(x)))

    old, new = (saved_keras(tmp_path / f"{seed}.keras", net, (16, 16, 3), seed=seed) for seed in (1, 2))
    report = check(new, onnx=export_of(check(old, on=["ort"])), on=["ort"])

    assert "it has the same layers, but all 4 weight matrices differ" in report.findings[0].message


def test_a_recommender_decides_by_its_items(check, tmp_path):
    body = "g (float[N,8] x) => (float[N,3] best, int64[N,3] items) { s = MatMul(x, w) best, items = TopK(s, k) }"
    table = RNG.normal(size=(8, 50)).astype(np.float32)
    right, wrong = (
        saved_onnx(tmp_path / name, body, w=w, k=np.int64([3]))
        for name, w in (("a.onnx", table), ("b.onnx", np.roll(table, 1, 1)))
    )
    x = RNG.normal(size=(20, 8)).astype(np.float32)

    report = check(right, onnx=wrong, on=["ort"], inputs=[{"x": x}], only_inputs=True)

    assert any((finding.effect or "").startswith("20 of 20 decisions flip;") for finding in report.findings)


SCORES = np.float32([[0.1, 0.9], [0.7, 0.3], [0.4, 0.6]])
TURNED = np.float32([[0.9, 0.1], [0.7, 0.3], [np.nan, np.nan]])
SUM, UNIT = Invariant("y", "sum"), Invariant("y", "range", low=0, high=1)


@pytest.mark.parametrize(
    ("actual", "expected", "facts", "count"),
    [
        ({"y": TURNED}, {"y": SCORES}, [SUM, UNIT], Flips(2, 3, False)),
        ({"y": TURNED}, {"y": SCORES}, [UNIT], Flips(2, 3, True)),
        ({"y": TURNED[:, :1]}, {"y": SCORES[:, :1]}, [UNIT], Flips(2, 3, False)),
        ({"y": TURNED}, {"y": SCORES}, [Invariant("y", "norm")], None),
        ({"y": SCORES}, {"y": np.sort(SCORES)[:, ::-1]}, [], None),
        ({"y": TURNED, "n": np.int64([0, 5, 0])}, {"y": SCORES, "n": np.int64([1, 0, 0])}, [SUM], Flips(3, 3, False)),
        ({"n": np.int64([4])}, {"n": np.int64([4, 7])}, [], Flips(2, 2, False)),
    ],
)
def test_decisions(actual, expected, facts, count):
    assert flips([(actual, expected)], facts) == count


def test_layers_are_counted_by_their_weights_however_they_are_nested(check, tmp_path):
    import tensorflow as tf

    kernels = RNG.normal(size=(5, 4, 4)).astype(np.float32)

    def encoder(x):
        with tf.name_scope("model"), tf.name_scope("encoder"):
            for kernel in kernels[:4]:
                x = tf.tanh(x @ kernel)
            silent = tf.nn.relu(tf.tanh(x @ kernels[4]) - 2)
            return x @ tf.transpose(x) @ x + silent

    coverage = check(saved_function(tmp_path / "m", encoder, x=[3, 4]), on=["tf:graph"]).models[0].coverage

    assert coverage.counts["weighted layers"] == (4, 5)
    assert "encoder/matmul_4 (it never reached an output)" in coverage.untested[0]


def test_a_recurrent_layer_is_one_layer(check, tmp_path):
    from keras import layers

    model = saved_keras(tmp_path / "m.keras", lambda x: layers.Dense(2)(layers.LSTM(3)(x)), (None, 4))

    assert check(model, on=["tf:graph"]).models[0].coverage.counts["weighted layers"] == (2, 2)
