"""What tf2onnx's rules and the mendings made is tested against the TensorFlow ops, on free operands."""

import os
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.builders import export_of, saved_function, saved_keras
from xrt.core.report import Severity, Verdict

ROWS = ([None, 4], "float32")
needs_two_cores = pytest.mark.skipif(
    len(os.sched_getaffinity(0)) < 2 if sys.platform == "linux" else False, reason="threads must meet"
)


def complaints(report):
    return [(finding.code, finding.why) for finding in report.findings if finding.severity is not Severity.NOTE]


def test_a_rule_that_is_wrong_only_on_rare_operands_fails_with_a_witness(tmp_path, check):
    """Below opset 12, tf2onnx takes the maximum of integers in float32."""
    model = saved_function(tmp_path / "model", lambda x: tf.maximum(x // 2, 3) % 7, x=([None, 4], "int64"))
    data = [{"x": np.arange(12).reshape(3, 4)}]

    wrong, healthy = (check(model, opset=opset, inputs=data, strict=True, on=["ort"]) for opset in (11, 18))

    assert (wrong.verdict, wrong.findings[0].culprit, wrong.findings[0].case) == (Verdict.FAIL, "export", "witness 1")
    assert "Maximum" in wrong.findings[0].ops
    assert wrong.models[0].accounted.unexplained
    assert (healthy.verdict, complaints(healthy)) == (Verdict.PASS, [])
    assert healthy.models[0].accounted.tested


HEALTHY = {
    "a guard after the node that keeps the name": lambda x: tf.math.divide_no_nan(x, x[::-1]) + 1,
    "an operand that must be sorted": lambda x: tf.searchsorted(tf.sort(x), -x),
    "an index that cannot be negative": lambda x: tf.one_hot(tf.argmax(x, -1), 4) * x,
    "a loop that ends on a condition": lambda x: tf.while_loop(lambda v: tf.norm(v) > 1, lambda v: [v / 2], [x])[0],
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_right_rule_raises_no_alarm(name, tmp_path, check):
    data = [{"x": np.random.default_rng(0).standard_normal((3, 4), np.float32)}]
    report = check(saved_function(tmp_path / "model", HEALTHY[name], x=ROWS), inputs=data, on=["ort"])

    assert (report.verdict, complaints(report)) == (Verdict.PASS, [])
    assert report.models[0].accounted.tested


def test_renamings_are_skipped_and_like_layers_count_as_tested(tmp_path, check):
    def stack(activation):
        def layers(x):
            for _ in range(3):
                x = keras.layers.Conv1D(4, 1, activation=activation)(x)
            return x

        path = saved_keras(tmp_path / f"{activation}.keras", layers, (5, 4))
        return check(path, on=["ort"]).models[0].accounted

    assert stack("tanh").tested == 0
    assert stack("softplus").tested >= 9


def test_an_op_that_reads_the_state_is_tested(tmp_path, check):
    module = tf.Module()
    module.total = tf.Variable(tf.ones([2, 4]))

    def step(x):
        return tf.nn.softplus(module.total.assign_add(x))

    module.serve = tf.function(step, input_signature=[tf.TensorSpec([2, 4], name="x")], autograph=False)
    tf.saved_model.save(module, str(tmp_path / "model"), signatures=module.serve)

    report = check(tmp_path / "model", on=["ort"])

    assert (report.verdict, complaints(report)) == (Verdict.PASS, [])
    assert report.models[0].accounted.tested >= 3


def summed(x, ids):
    return tf.tensor_scatter_nd_add(tf.zeros([8]), ids, x)


@needs_two_cores
def test_a_race_fails_a_stock_or_an_old_export_and_not_a_fresh_one(tmp_path, check):
    model = saved_function(tmp_path / "model", summed, x=[None], ids=([None, 1], "int64"))
    options = {"inputs": [{"x": np.ones(5, np.float32), "ids": np.array([[0], [3], [0], [7], [1]])}], "on": ["ort"]}

    stock = check(model, stock=True, **options)
    old, fresh = check(model, onnx=export_of(stock), **options), check(model, **options)

    for report in (stock, old):
        finding = report.findings[0]
        assert (report.verdict, finding.code, finding.culprit) == (Verdict.FAIL, "race", "onnxruntime")
        assert "ScatterND" in finding.ops
    assert (fresh.verdict, complaints(fresh)) == (Verdict.PASS, [])
