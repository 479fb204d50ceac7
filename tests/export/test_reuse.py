"""A conversion is given new weights only where converting again would give the same file."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from xrt.formats.onnx.export import attach, reuse
from xrt.formats.onnx.export.build import build
from xrt.formats.onnx.export.mendings import MENDINGS
from xrt.judge.accounting import converter
from xrt.sources.tensorflow.freeze import freeze_function
from xrt.sources.tensorflow.frozen import Port


def trained(seed, shape, *stack):
    keras.backend.clear_session()
    model, rng = (
        keras.Sequential([keras.Input(shape, name="x"), *(make() for make in stack)]),
        np.random.default_rng(seed),
    )
    for weight in model.trainable_weights + [w for w in model.weights if "moving" in w.name]:
        weight.assign(
            rng.uniform(0.5, 1.5, weight.shape) if "variance" in weight.name else rng.normal(0, 0.3, weight.shape)
        )
    return model


def converted(function, shape, reusable=True):
    traced = tf.function(function).get_concrete_function(tf.TensorSpec([None, *shape], tf.float32, "x"))
    frozen = freeze_function(traced, [Port.of("x", traced.inputs[0])], [Port.of("y", traced.outputs[0])])
    return build(frozen.pruned(), 18, MENDINGS, reusable)


def content(result):
    """Each node with its weights, without the names that the converter numbers."""
    held = {name: (value.shape, value.tobytes()) for name, value in result.constants.items()}
    nodes = result.model.graph.node
    return sorted(repr((n.op_type, [held.get(name) for name in n.input], attach.attributes(n))) for n in nodes)


@pytest.fixture(autouse=True)
def forgetful():
    reuse._earlier.clear()


STACKS = {
    "dense": ((8,), [lambda: layers.Dense(200, "tanh"), lambda: layers.Dense(1)], True),
    "square kernels": ((4, 4, 4), [lambda: layers.Conv2D(4, 3)], True),
    "batch norm": ((6, 6, 16), [lambda: layers.Conv2D(16, 3), layers.BatchNormalization], True),
    "lstm": ((5, 4), [lambda: layers.LSTM(6)], True),
    "a kernel that the converter scales": (
        (6, 6, 3),
        [lambda: layers.Conv2D(4, 3, use_bias=False), layers.BatchNormalization],
        False,
    ),
}


@pytest.mark.parametrize("name", STACKS)
def test_new_weights_give_what_a_new_conversion_gives(name):
    shape, stack, reused = STACKS[name]
    first, model = converted(trained(0, shape, *stack), shape), trained(1, shape, *stack)

    second = converted(model, shape)

    assert (second.token == first.token) == reused
    assert content(second) == content(converted(model, shape, reusable=False)) != content(first)


A, B = np.random.default_rng(0).standard_normal((2, 12)).astype(np.float32)
# A function of `x`, a variable and a number; then two states of those that must each be converted.
CHANGES = {
    "a bias that was zero": (lambda x, v, n: x + v, (0 * A, 0), (A, 0)),
    "a scale that becomes one": (lambda x, v, n: x * v, (A, 0), (0 * A + 1, 0)),
    "a setting": (lambda x, v, n: x * v + n, (A, 0.123), (A, 0.456)),
    "an attribute": (lambda x, v, n: tf.nn.leaky_relu(x * v, n), (A, 0.123), (B, 0.456)),
    "a weight that becomes an attribute": (lambda x, v, n: tf.maximum(v * x, x), (0.123, 0), (0.456, 0)),
    "a weight that is also folded": (lambda x, v, n: tf.tanh(x + v + B) * v, (A, 0), (2 * A, 0)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_what_the_converter_may_treat_otherwise_is_converted_again(name):
    function, *states = CHANGES[name]
    tokens = []
    for weight, number in states:
        variable = tf.Variable(weight, name="v")
        tokens.append(converted(lambda x, v=variable, n=number: function(x, v, n), [12]).token)

    assert tokens[0] != tokens[1]


def test_tested_regions_are_kept_with_their_conversion(check, tmp_path, monkeypatch):
    tested, regions = [], converter._regions
    monkeypatch.setattr(converter, "_regions", lambda *given: tested.append(1) or regions(*given))

    def tests(seed, **options):
        trained(seed, (7,), lambda: layers.Dense(9, "gelu"), lambda: layers.Dense(3)).save(tmp_path / "m.keras")
        tested.clear()
        report = check(tmp_path / "m.keras", **options)
        assert report.verdict == "pass" and report.models[0].accounted.tested
        return bool(tested)

    assert [tests(0), tests(1), tests(2, range={"x": (0, 1)}), tests(3, trust=True)] == [True, False, True, True]
