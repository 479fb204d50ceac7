"""Mended ops at the edges of their domains, against TensorFlow's own answer."""

import keras
import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf

from tests.builders import export_of
from tests.export.conftest import normal
from xrt.core.report import Verdict

ROWS = normal(4, 6)
KEYS = 2**40 + np.arange(9).reshape(3, 3)
HOLED = normal(1, 11, 13, 2)
HOLED[0, 4, 5, 1] = np.nan


def scatters(x):
    pairs, cubes = [[0, 1], [2, 2], [0, 1], [0, 1]], [[[1], [1]], [[0], [1]]]
    edits = [tf.tensor_scatter_nd_add, tf.tensor_scatter_nd_sub, tf.tensor_scatter_nd_max, tf.tensor_scatter_nd_min]
    return [
        *(edit(x, pairs, x[:4, 0]) for edit in edits),
        tf.scatter_nd(cubes, tf.reshape(x, [2, 2, 6]), [3, 6]),
        tf.scatter_nd(pairs, x, [3, 3, 6]),
    ]


def segments(x):
    ordered = [tf.math.segment_max, tf.math.segment_min, tf.math.segment_mean, tf.math.segment_prod]
    return [*(op(x, [0, 0, 2, 3]) for op in ordered), tf.math.unsorted_segment_max(x, [2, -1, 2, 0], 4)]


def third_moment(x):
    return tf.reduce_mean((x - tf.reduce_mean(x, -1, keepdims=True)) ** 3, -1)


EDGES = {
    "erfc's tail": (lambda x: tf.math.log(tf.math.erfc(x)), np.linspace(-4, 9, 131, dtype=np.float32)),
    "a float16 erfc": (tf.math.erfc, ROWS.astype(np.float16)),
    "a normal tail": (lambda x: tf.math.log(0.5 * tf.math.erfc(-x * 0.5**0.5)), ROWS * 3),
    "a remainder by infinity": (lambda x: abs(x[1:]) % x[:1], np.array([[np.inf], [2], [-3.5]], np.float32)),
    "a segment of -inf": (lambda x: tf.math.segment_max(x, [0, 0, 1, 3]), np.where(ROWS < 0.5, -np.inf, ROWS)),
    "integer segments": (segments, (ROWS * 9).astype(np.int32)),
    "scatters": (scatters, ROWS),
    "an integer moment": (third_moment, (ROWS * 9).astype(np.int32)),
    "a deep int8 one-hot": (lambda x: tf.one_hot(x, 300), np.array([-128, -3, 0, 5, 127], np.int8)),
    "int64 bins": (
        lambda x: tf.raw_ops.DenseBincount(input=x, size=np.int64(4), weights=np.zeros(0, np.float32)),
        np.array([1, 2**32 + 1, 3, 2**32 + 2]),
    ),
    "a hole in an image": (lambda x: [tf.image.resize(x, (4, 5), m) for m in ("area", "bicubic")], HOLED),
}


@pytest.mark.parametrize("name", EDGES)
def test_a_mended_op_is_right_at_its_edge(name, saved, check):
    function, x = EDGES[name]
    report = check(saved(function, x, ()), inputs=[{"x": x}], only_inputs=True, on=["ort", "tract"], diagnosis_time=0)

    assert report.verdict is Verdict.PASS, [finding.message for finding in report.findings]


@pytest.mark.parametrize("mode", ["int", "multi_hot"])
def test_a_lookup_tells_large_keys_apart(mode, tmp_path, check):
    port = keras.Input((3,), dtype="int64", name="x")
    layer = keras.layers.IntegerLookup(vocabulary=KEYS.ravel()[::2].tolist(), output_mode=mode)
    keras.Model(port, layer(port)).save(tmp_path / "model.keras")

    report = check(tmp_path / "model.keras", inputs=[{"x": KEYS}], only_inputs=True, on=["ort", "tract"])

    assert report.verdict is Verdict.PASS


def test_gelu_keeps_its_short_form(saved, check):
    report = check(saved(keras.activations.gelu, ROWS), inputs=[{"x": ROWS}], only_inputs=True, on=["ort"])

    assert "Exp" not in {node.op_type for node in onnx.load(export_of(report)).graph.node}


SUMS = {
    "segments": lambda x: tf.math.unsorted_segment_sum(x, tf.cast(x[:, 0] < 0, tf.int32), 2),
    "scatter": lambda x: tf.scatter_nd(tf.cast(x[:, :1] < 0, tf.int32), x, [2, 2]),
    "scatter-add": lambda x: tf.tensor_scatter_nd_add(tf.zeros([2, 2]), tf.cast(x[:, :1] < 0, tf.int32), x),
}


@pytest.mark.parametrize("name", SUMS)
def test_threads_lose_no_update_of_a_repeated_index(name, saved, check):
    x = ROWS[:, :2]
    report = check(saved(SUMS[name], x), inputs=[{"x": x}], only_inputs=True, on=["ort", "tract"])
    settings, count = onnxruntime.SessionOptions(), 2_000_000
    settings.intra_op_num_threads = 4
    session = onnxruntime.InferenceSession(export_of(report), settings, providers=["CPUExecutionProvider"])

    assert report.verdict is Verdict.PASS
    for _ in range(4):
        assert session.run(None, {"x": np.ones((count, 2), np.float32)})[0].tolist() == [[count, count], [0, 0]]


def test_a_mel_spectrogram_exports_for_clips_of_any_length(tmp_path, check):
    port = keras.Input((None,), name="x")
    mel = keras.layers.MelSpectrogram(fft_length=64, sequence_stride=32, num_mel_bins=8)
    keras.Model(port, keras.layers.Dense(2)(keras.ops.mean(mel(port), -1))).save(tmp_path / "model.keras")
    options = {"inputs": [{"x": normal(2, 400)}, {"x": normal(1, 333)}], "only_inputs": True, "on": ["ort"]}

    assert check(tmp_path / "model.keras", **options).verdict is Verdict.PASS
    stock = check(tmp_path / "model.keras", stock=True, **options)
    assert stock.verdict is Verdict.FAIL
    assert "RFFT" in stock.findings[0].ops


def test_a_cut_that_xrt_tries_in_vain_is_no_misuse(saved, check):
    def blocked(x):
        doubled = x * 2
        return tf.math.lgamma(doubled) @ ROWS.T, tf.math.digamma(tf.fill(tf.shape(doubled), 2.0) + doubled)

    report = check(saved(blocked, ROWS), on=["ort"])

    assert report.verdict is Verdict.FAIL
    assert "Lgamma" in report.findings[0].ops


def test_the_magnitude_of_a_short_time_transform_takes_any_length(saved, check):
    model = saved(lambda x: tf.abs(tf.signal.stft(x, 12, 5)), normal(2, 50), (0, 1))
    report = check(model, inputs=[{"x": normal(2, 50)}, {"x": normal(1, 77)}], only_inputs=True, on=["ort"])

    assert report.verdict is Verdict.PASS
