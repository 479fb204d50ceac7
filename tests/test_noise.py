"""Healthy models that break simpler pass rules, each beside a twin with a small real fault."""

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from keras import layers
from onnx import numpy_helper

from tests.builders import export_of, saved_function, saved_keras, saved_onnx
from xrt.judge import noise
from xrt.workers.jitter import Jitter

rng = np.random.default_rng(0)


def normal(*shape, scale=1.0):
    return (rng.standard_normal(shape) * scale).astype(np.float32)


W, V, BIG = normal(8, 16), normal(16, 1), normal(8, 4096)


def distances(x):
    squares = tf.reduce_sum(x * x, 1, keepdims=True)
    return squares - 2 * tf.matmul(x, x, transpose_b=True) + tf.transpose(squares)


def near_tie(x):
    scores = tf.concat([x, x], 1) @ np.stack([W[:2].ravel()[:16], np.roll(W[:2].ravel()[:16], 8)], 1)
    return {"label": tf.argmax(scores, 1), "scores": scores}


# Each is a function, its input's shape, the user's data, and whether it may be too noisy to prove anything.
HEALTHY = {
    "sigmoid tail": (tf.sigmoid, [None, 5], np.float32([[-17.5, -19, -14, 0, 3]]), False),
    "rare events": (lambda x: tf.sigmoid(tf.tanh(x @ W) @ V * 0.3 - 12), [None, 8], None, True),
    "gelu at 100x": (lambda x: tf.nn.gelu(x @ W), [None, 8], normal(16, 8, scale=100), False),
    "confident softmax": (lambda x: tf.nn.softmax(x @ W * 20), [None, 8], normal(64, 8), False),
    "pixel scaling": (lambda x: x / 255 * 2 - 1, [None, 256], np.arange(256, dtype=np.float32)[None], False),
    "pairwise distances": (distances, [16, 32], normal(16, 32) + 3, False),
    "bilinear 300 to 227": (lambda x: tf.image.resize(x, (227, 227)), [1, 300, 300, 1], None, False),
    "long sum": (lambda x: tf.reduce_sum(x, 1), [None, 65536], rng.random((3, 65536), np.float32), True),
    "mean of a constant image": (
        lambda x: tf.reduce_mean(x, (1, 2)),
        [None, 224, 224, 1],
        np.full((2, 224, 224, 1), 0.7, np.float32),
        True,
    ),
    "saturated sigmoids": (lambda x: tf.reduce_sum(tf.sigmoid(x @ BIG - 25), 1) + x[:, 0], [None, 8], None, False),
    "exp": (tf.exp, [2], np.float32([25.05214, 27.186777]), False),
    "argmax near a tie": (near_tie, [32, 8], None, False),
    "unsorted top-k": (lambda x: tf.math.top_k(x, 5, sorted=False).values, [16], None, False),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_model_passes(check, tmp_path, name):
    function, shape, data, may_be_wide = HEALTHY[name]

    report = check(saved_function(tmp_path / "m", function, x=shape), inputs=[] if data is None else [{"x": data}])

    assert report.verdict in ("pass", "inconclusive")[: 1 + may_be_wide], report.models[0].headline
    assert all(run.agrees for run in report.runs)


def test_exp_passes_on_two_fixed_values_though_a_step_there_is_65536(check, tmp_path):
    report = check(saved_function(tmp_path / "m", tf.exp, x=[2]), value={"x": (25.05214, 27.186777)})

    assert (report.verdict, report.models[0].cases) == ("pass", ("--value",))


@pytest.mark.parametrize("layer", [layers.LSTM, layers.GRU])
def test_recurrent_layers_pass_on_huge_inputs(check, tmp_path, layer):
    model = saved_keras(tmp_path / "m.keras", lambda x: layer(6)(x), (5, 4))

    assert check(model, inputs=[{"x": normal(8, 5, 4, scale=100)}]).verdict == "pass"


def altered(report, path, change):
    model = onnx.load(export_of(report))
    tensor = max(model.graph.initializer, key=lambda tensor: np.prod(tensor.dims))
    tensor.CopyFrom(numpy_helper.from_array(change(numpy_helper.to_array(tensor).copy()), tensor.name))
    onnx.save(model, path)
    return path


def test_mixed_precision_is_not_failed_and_a_five_percent_error_is(check, tmp_path):
    def mixed(x):
        return layers.Dense(4, dtype="float32")(layers.Dense(16, "relu", dtype="mixed_float16")(x))

    model = saved_keras(tmp_path / "m.keras", mixed, (8,))
    healthy = check(model)

    assert healthy.verdict != "fail" and all(run.agrees for run in healthy.runs)
    assert (
        check(
            model, onnx=altered(healthy, tmp_path / "off.onnx", lambda w: w * w.dtype.type(1.05)), diagnosis_time=0
        ).verdict
        == "fail"
    )


def test_a_zeroed_small_column_is_not_hidden_by_large_ones(check, tmp_path):
    model = saved_function(tmp_path / "m", lambda x: x @ (W[:, :4] * np.float32([1e6, 1e6, 1e6, 1e-3])), x=[None, 8])
    healthy = check(model)

    broken = check(
        model, onnx=altered(healthy, tmp_path / "off.onnx", lambda w: w * np.float32([1, 1, 1, 0])), diagnosis_time=0
    )

    assert healthy.verdict == "pass"
    assert [run.agrees for run in broken.runs] == [True, False, False]


def test_a_one_sided_bias_is_acquitted_only_by_replaying_each_op(check, tmp_path):
    model = saved_function(tmp_path / "m", lambda x: tf.reduce_sum(tf.sigmoid(tf.tile(x, (1, 8192))), 1), x=[None, 1])

    report = check(
        model, inputs=[{"x": np.float32([[-30], [-25], [0.5], [-1]])}], only_inputs=True, on=["ort", "tract"]
    )

    assert report.verdict == "pass"
    assert [(f.kind, f.severity, f.targets) for f in report.findings] == [("precision", "note", ("tract",))]


def test_a_model_that_ignores_its_inputs_is_inconclusive(check, tmp_path):
    def faded(x):
        for _ in range(3):
            x = layers.Dense(
                8, "relu", use_bias=False, kernel_initializer=keras.initializers.RandomNormal(stddev=1e-6)
            )(x)
        return layers.Dense(10, "softmax", use_bias=False)(x)

    report = check(saved_keras(tmp_path / "m.keras", faded, (8,)))

    assert (report.exit_code, report.findings[0].kind) == (3, "no-signal")
    # Some CPUs round the last rows of a batch another way.
    assert any(said in report.models[0].headline for said in ("is 0.1 for every input", "barely depends on the inputs"))


def test_an_allowance_that_swamps_the_signal_is_inconclusive(check, tmp_path):
    report = check(saved_function(tmp_path / "m", lambda x: tf.tanh(x @ W) + 1e6, x=[None, 8]))

    assert (report.verdict, report.findings[0].kind) == ("inconclusive", "no-signal")


def test_a_random_model_is_inconclusive_and_says_why(check, tmp_path):
    report = check(saved_function(tmp_path / "m", lambda x: tf.nn.dropout(x, 0.5, seed=3), x=[2, 32]))

    assert (report.verdict, report.findings[0].kind, report.findings[0].ops) == (
        "inconclusive",
        "nondeterministic",
        ("RandomUniform",),
    )


def test_keras_2_layer_norm_passes_in_every_mode(check, tmp_path):
    import tf_keras

    x = tf_keras.Input((6, 32), name="x")
    tf_keras.Model(x, tf_keras.layers.LayerNormalization()(tf_keras.layers.Dense(32)(x))).save(tmp_path / "m.h5")

    report = check(tmp_path / "m.h5", on=["all"])

    assert (report.verdict, len(report.runs)) == ("pass", 9)


def test_a_layer_that_only_xla_can_run_has_its_noise_measured(cli, tmp_path):
    (tmp_path / "m.py").write_text(
        "import keras\n"
        "def build():\n"
        "    first = dict(data_format='channels_first')\n"
        "    layers = [keras.layers.Conv2D(4, 3, **first), keras.layers.MaxPooling2D(**first)]\n"
        "    return keras.Sequential([keras.Input((3, 8, 8)), *layers])\n"
    )

    done = cli("check", "m.py:build", env={"TF_ENABLE_ONEDNN_OPTS": "0"})

    assert done.returncode == 0 and "1 of 1 weighted layers" in done.stdout, done.stdout


def test_noise_that_cannot_be_measured_convicts_only_a_gross_error(check, tmp_path):
    module = tf.Module()
    module.twins = [tf.Variable(W), tf.Variable(W)]

    @tf.function(input_signature=[tf.TensorSpec([None, 8], name="x")])
    def brittle(x):  # any move of the twins puts the index out of range
        index = tf.cast(1e12 * tf.reduce_max(tf.abs(module.twins[0] - module.twins[1])), tf.int32)
        return x @ W * tf.gather([1.0], index)

    tf.saved_model.save(module, tmp_path / "m", signatures=brittle)

    def against(scale):
        text = "g (float[N,8] x) => (float[N,16] output_0) { p = MatMul(x, w)\n output_0 = Mul(p, k) }"
        file = saved_onnx(tmp_path / "m.onnx", text, w=W, k=np.float32(scale))
        return check(tmp_path / "m", onnx=file, on=["ort"], diagnosis_time=0)

    slight = against(1.00001)
    assert slight.verdict == "inconclusive" and "cannot tell whether that is rounding" in slight.models[0].headline
    assert against(1.1).verdict == "fail"


def test_an_output_whose_length_depends_on_the_values_has_a_signal(check, tmp_path):
    def kept(values):
        return lambda x: tf.boolean_mask(values(x), (x @ W)[:, 0] > 0)

    def verdict(name, values):
        return check(saved_function(tmp_path / name, kept(values), x=[None, 8])).verdict

    assert verdict("live", lambda x: x @ W) == "pass"
    assert verdict("dead", lambda x: tf.nn.relu(x @ W - 1e9) + W[0]) == "inconclusive"


def test_boxes_that_tie_are_excused_and_a_wrong_overlap_limit_is_not(check, tmp_path):
    def detector(name, overlap):
        def detect(x):  # on a large scale, many scores are exactly 1
            boxes, scores = tf.sigmoid(x[:, :, None, :4]), tf.sigmoid(x[:, :, 4:])
            return tuple(tf.image.combined_non_max_suppression(boxes, scores, 3, 5, overlap, 0.3))

        return saved_function(tmp_path / name, detect, x=[None, 20, 8])

    healthy = check(detector("m", 0.4))
    other = check(detector("other", 0.5), onnx=export_of(healthy), diagnosis_time=0)

    assert (healthy.verdict, other.verdict) == ("pass", "fail")
    assert any(output.unjudged for run in healthy.runs for output in run.outputs)


def test_a_long_sum_of_equal_terms_is_allowed_its_drift_and_one_of_unlike_terms_is_not():
    def allowed(terms):
        mean = terms.mean(keepdims=True, dtype=np.float64).astype(np.float32)
        moved = Jitter(0, 1, every_op=True).result("Mean", [terms], mean)
        return noise.FULL_PRECISION.second * abs(moved - mean).item() / mean.item()

    equal, unlike = np.full(10**6, 0.1, np.float32), np.random.default_rng(0).random(10**6, np.float32)
    drift = abs(np.cumsum(equal)[-1] / 1e5 - 1)

    assert allowed(unlike) < drift < allowed(equal)
