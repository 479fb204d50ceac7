import importlib
from collections import Counter

import numpy as np
import onnx
import pytest
import tensorflow as tf

from tests.builders import export_of
from tests.export.conftest import normal
from xrt.core.report import Verdict

BOTH_KERAS = pytest.mark.parametrize("package", ["keras", "tf_keras"])


def save(package, tmp_path, layers, **port):
    keras = importlib.import_module(package)
    keras.utils.set_random_seed(0)
    x = keras.Input(name="x", **port)
    model = keras.Model(x, tf.nest.flatten(layers(keras.layers, x)))
    rng = np.random.default_rng(0)
    model.set_weights([rng.normal(0, 0.4, weight.shape) for weight in model.get_weights()])
    path = tmp_path / ("model.keras" if package == "keras" else "model.h5")
    model.save(path)
    return path


def loops_in(report):
    ops = Counter(node.op_type for node in onnx.load(export_of(report)).graph.node)
    return {op: ops[op] for op in ("LSTM", "GRU", "RNN", "Scan", "Loop") if ops[op]}


def padded(batch, length):
    x = normal(batch, length, 4)
    x[0, :2] = x[1, 2] = x[-1, -1] = 0
    return x


@BOTH_KERAS
def test_plain_cells_become_onnx_cells_of_any_batch_and_length(package, tmp_path, check):
    def layers(kinds, x):
        # As many units as features, so that the kernels cannot be told apart by their shapes.
        return [
            kinds.LSTM(4, return_sequences=True, return_state=True)(x),
            kinds.Bidirectional(kinds.GRU(4, return_sequences=True))(x),
            kinds.GRU(3, reset_after=False, use_bias=False)(x),
            kinds.SimpleRNN(3, go_backwards=True)(x),
        ]

    model = save(package, tmp_path, layers, shape=(None, 4))
    report = check(model, inputs=[{"x": padded(3, 5)}, {"x": padded(2, 7)}], only_inputs=True, on=["ort", "tract"])

    assert report.verdict is Verdict.PASS
    assert loops_in(report) == {"LSTM": 1, "GRU": 3, "RNN": 1}


@BOTH_KERAS
def test_other_cells_fail_stock_and_become_scans(package, tmp_path, both):
    def layers(kinds, x):
        return [
            kinds.GRU(3, return_sequences=True)(kinds.Masking()(x)),
            kinds.LSTM(3, activation="relu")(x),
            kinds.ConvLSTM1D(2, 3, padding="same", return_sequences=True)(kinds.Reshape((5, 4, 1))(x)),
        ]

    stock, mended = both(save(package, tmp_path, layers, shape=(5, 4)), {"x": padded(3, 5)})

    assert (stock.verdict, mended.verdict) == (Verdict.FAIL, Verdict.PASS)
    assert "recurrent" in mended.mendings
    assert loops_in(mended) == {"Scan": 3}


def test_a_cell_with_keras_weights_and_another_formula_is_not_taken_for_a_gru(tmp_path, check):
    model = save("keras", tmp_path, lambda kinds, x: kinds.GRU(3, activation="sigmoid")(x), shape=(5, 4))
    report = check(model, inputs=[{"x": padded(3, 5)}], only_inputs=True, on=["ort"])

    assert (report.verdict, loops_in(report)) == (Verdict.PASS, {"Scan": 1})


def test_only_loops_that_count_become_scans(saved, check):
    def loops(x):
        mapped = tf.map_fn(lambda row: row * tf.reduce_sum(x), x)
        return [mapped, tf.while_loop(lambda v: tf.reduce_max(v) > 1, lambda v: [v / 2], [x])]

    x = normal(3, 4) * 9
    report = check(saved(loops, x), inputs=[{"x": x}], only_inputs=True, on=["ort"])

    assert (report.verdict, loops_in(report)) == (Verdict.PASS, {"Scan": 1, "Loop": 1})


@BOTH_KERAS
def test_a_stateful_layer_gets_state_ports(package, tmp_path, both):
    model = save(package, tmp_path, lambda kinds, x: kinds.LSTM(3, stateful=True)(x), batch_shape=(2, 5, 4))
    stock, mended = both(model, {"x": normal(2, 5, 4)})

    assert (stock.verdict, mended.verdict) == (Verdict.FAIL, Verdict.PASS)
    assert "state" in mended.mendings
    ports = [(state.input, state.output) for state in mended.models[0].state]
    assert ports == [("state_0_in", "state_0_out"), ("state_1_in", "state_1_out")]


def test_a_counter_is_carried_between_calls(tmp_path, check):
    import onnxruntime

    module = tf.Module()
    module.calls = tf.Variable(0.0)
    serve = tf.function(
        lambda x: {"y": x * module.calls.assign_add(1.0)}, input_signature=[tf.TensorSpec([2], name="x")]
    )
    tf.saved_model.save(module, str(tmp_path / "model"), signatures=serve)
    report = check(tmp_path / "model")
    session = onnxruntime.InferenceSession(export_of(report), providers=["CPUExecutionProvider"])
    y, after = session.run(["y", "state_0_out"], {"x": np.ones(2, np.float32), "state_0_in": np.array(4, np.float32)})

    assert (report.verdict, report.mendings) == (Verdict.PASS, ("state",))
    assert (y.tolist(), after) == ([5, 5], 5)
