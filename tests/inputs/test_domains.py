import numpy as np
import pytest
import tensorflow as tf

from tests.builders import saved_function
from xrt.cases.domains import Domain
from xrt.cases.generate import NORMAL, Generator
from xrt.core.cases import Port

TABLE = np.random.default_rng(0).standard_normal((37, 4)).astype(np.float32)


def many_inputs(ids, carried, weights, lengths, count, positive, free):
    embedded = tf.gather(TABLE, ids - 1) + tf.one_hot(tf.cast(carried, tf.int32), 4)
    scores = tf.nn.softmax(embedded[..., 0] + (1 - weights) * -1e9) * tf.sequence_mask(
        lengths, tf.shape(ids)[1], tf.float32
    )
    return tf.tile(scores * tf.math.log(positive) + free, [1, count])


@pytest.fixture
def model(tmp_path):
    grid = [None, None]
    integers = {"ids": (grid, "int32"), "lengths": ([None], "int32"), "count": ([], "int32")}
    specs = {name: integers.get(name, grid) for name in many_inputs.__code__.co_varnames[:7]}
    return saved_function(tmp_path / "m", many_inputs, **specs)


def domains(report):
    return {port.name: port.domain.split(" (")[0] for port in report.models[0].inputs}


def test_domains_come_from_the_ops_that_read_each_input(check, model):
    report = check(model, on=["tf:graph"])

    assert report.verdict == "pass"
    assert domains(report) == {
        "ids": "ids 1..37",
        "carried": "ids 0..3",
        "weights": "a mask of 0 and 1",
        "lengths": "sequence lengths",
        "count": "whole numbers 1..6",
        "positive": "positive or any scale",
        "free": "any scale",
    }


def test_options_beat_data_and_data_beats_guessing(check, tmp_path):
    model = saved_function(tmp_path / "m", lambda a, b: a * b, a=[None, 2], b=[None, 2])
    data = {"a": np.float32([[0.25, 0.5]]), "b": np.float32([[-3.5, 7]])}

    assert domains(check(model, inputs=[data], range={"a": (0, 255)}, on=["tf:graph"])) == {
        "a": "0..255",
        "b": "-3.5..7",
    }


def test_a_classifier_that_is_sure_of_noise_is_given_inputs_that_move_it(check, tmp_path):
    table = np.float32(np.random.default_rng(0).choice([-1, 1], 64))

    def sure(ids):  # only a row of few ids has a mean far from zero
        lean = tf.reduce_mean(tf.gather(table - table.mean(), ids), 1, keepdims=True)
        return tf.sigmoid(20 - 25 * tf.abs(lean))

    model = saved_function(tmp_path / "m", sure, ids=([None, 4096], "int32"))

    assert [check(model, seed=seed, on=["ort"]).verdict for seed in range(3)] == ["pass"] * 3


def test_masks_really_mask_and_never_hide_a_whole_row():
    generator = Generator([Port("m", "int32", (None, 9))], {"m": Domain("mask", 0, 1, whole=True)}, seed=0)

    mask = generator.draw({"m": (8, 9)}, NORMAL)["m"]

    assert mask.any(1).all() and mask.all(1).any()
    assert (mask[:, 0] == 0).any() and (mask[:, -1] == 0).any()


def test_a_model_that_rejects_every_guess_is_inconclusive(check, tmp_path):
    model = saved_function(tmp_path / "m", lambda x: tf.strings.to_number(x), x=([None], "string"))

    report = check(model, on=["tf:graph"])

    assert (report.exit_code, report.findings[0].kind) == (3, "precondition") and "--inputs" in report.findings[0].next


def test_a_first_axis_that_is_a_signal_is_made_long_enough(check, tmp_path):
    model = saved_function(tmp_path / "m", lambda x: tf.tanh(tf.reshape(x[:370], (10, 37)) @ TABLE), x=[None])

    assert check(model).verdict == "pass"


def test_nan_on_every_guess_is_inconclusive_and_blames_no_runtime(check, tmp_path):
    model = saved_function(tmp_path / "m", lambda x: tf.nn.relu(tf.sqrt(x - 1e6)), x=[None, 3])

    assert check(model, diagnosis_time=0).verdict == "inconclusive"
