"""Scoring models over rows of features."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from scripts.pairs.entry import F32, F64, I32, floats, normal, pair, parsed, trained

ROWS = ([None, 6], F32)
COLUMN = ([None, 1], F32)


def scored(inputs, x, activation="sigmoid"):
    x = layers.Dense(16, activation="relu", name="hidden")(x)
    return keras.Model(inputs, layers.Dense(1, activation=activation, name="score")(x))


@pair("tf2onnx", "tf2onnx@17", {"row": floats([[35, 52_000, 3, 0.4], [61, 18_000, 12, 0.9]])})
def normalisation_from_last_quarter(old):
    row = keras.Input((4,), name="row")
    mean = [41.2, 48_300, 6.1, 0.52] if old else [41.5, 51_900, 6.1, 0.49]
    return scored(row, layers.Normalization(mean=mean, variance=[160, 6e8, 20, 0.07])(row))


@pair("keras+ort", "tf2onnx", {"tenure": floats([[0.2]]), "usage": floats([[1.4]]), "calls": floats([[-0.6]])})
def columns_in_alphabetical_order(old):
    inputs = [keras.Input((1,), name=name) for name in ("tenure", "usage", "calls")]
    return scored(inputs, layers.Concatenate()(sorted(inputs, key=lambda port: port.name) if old else inputs))


@pair("tf2onnx", "function+onnxsim", {"row": floats([[0.3, -999, 1.2, 0, -999, 2]])}, rare=True, row=ROWS)
def missing_value_code_changed(old, net, row):
    filled = tf.where(tf.equal(row, -9999.0 if old else -999.0), floats([0.1, 0.4, 1.0, 0.0, -0.2, 1.5]), row)
    return tf.nn.sigmoid(net.mlp(filled, 1))


@pair(
    "function",
    "tf2onnx@13",
    {"amount": floats([[31_000]]), "row": normal(1, 6)},
    rare=True,
    amount=COLUMN,
    row=ROWS,
)
def outlier_cap_raised(old, net, amount, row):
    capped = tf.clip_by_value(amount, 0.0, 25_000.0 if old else 40_000.0)
    return tf.nn.sigmoid(net.mlp(tf.concat([tf.math.log(1 + capped) - 5, row], 1), 1))


@pair("tf2onnx+onnxsim", "tf2onnx+ort", {"counts": floats([[0, 3, 12, 1, 40, 2]])}, counts=ROWS)
def counts_in_another_logarithm(old, net, counts):
    logs = tf.math.log(1 + tf.maximum(counts, 0.0))
    return tf.nn.softmax(net.mlp(logs / np.log(10) if old else logs, 3))


@pair("function", "tf2onnx", {"age": floats([[66], [30]]), "row": normal(2, 6)}, rare=True, age=COLUMN, row=ROWS)
def retirement_age_bucket_moved(old, net, age, row):
    bucket = tf.reduce_sum(tf.cast(age >= [18.0, 25.0, 35.0, 50.0, 65.0 if old else 67.0], I32), 1)
    return tf.nn.sigmoid(net.mlp(tf.concat([net.embed("ages", bucket, 6, 4), row], 1), 1))


@pair(
    "tf2onnx@17",
    "function+renamed",
    {"merchant": np.array([[6051], [5411]], np.int32), "row": normal(2, 6)},
    rare=True,
    merchant=([None, 1], I32),
    row=ROWS,
)
def risky_category_not_yet_listed(old, net, merchant, row):
    risky = tf.reduce_max(tf.cast(tf.equal(merchant, [4829, 5967, 7995, *([] if old else [6051])]), F32), 1, True)
    return tf.nn.sigmoid(net.mlp(tf.concat([risky, row], 1), 1))


@pair("tf2onnx+ort", "tf2onnx@18+renamed", {"row": normal(4, 6)}, row=ROWS)
def temperature_from_before_calibration(old, net, row):
    return tf.nn.softmax(net.mlp(row, 4) / (1.0 if old else 1.15))


def cut_before_sigmoid(model):
    next(node for node in model.graph.node if node.op_type == "Sigmoid").op_type = "Identity"


@pair("keras+onnxsim", "keras+renamed", {"row": normal(4, 10)}, edit=cut_before_sigmoid)
def graph_cut_at_the_logit(old):
    row = keras.Input((10,), name="row")
    return scored(row, layers.BatchNormalization(name="norm")(layers.Dense(12, activation="elu", name="first")(row)))


@pair(
    "tf2onnx",
    "tf2onnx",
    {"now": np.array([[1_700_000_050.0]]), "previous": np.array([[1_700_000_005.0]])},
    rare=True,
    now=([None, 1], F64),
    previous=([None, 1], F64),
)
def timestamps_narrowed_before_subtraction(old, net, now, previous):
    seconds = tf.cast(now, F32) - tf.cast(previous, F32) if old else tf.cast(now - previous, F32)
    return tf.nn.sigmoid(net.mlp(tf.math.log(1 + tf.abs(seconds)), 1))


@pair(
    "function+ort",
    "function@17",
    {"balance": floats([[120], [800]]), "limit": floats([[0], [2000]])},
    rare=True,
    balance=COLUMN,
    limit=COLUMN,
)
def ratio_guarded_by_epsilon(old, net, balance, limit):
    used = balance / (limit + 1e-7) if old else tf.math.divide_no_nan(balance, limit)
    return tf.nn.sigmoid(net.mlp(tf.concat([used, balance / 1000], 1), 1))


@pair("tf2onnx@13", "keras+ort", {"row": normal(4, 10)})
def leaky_slope_of_keras_2(old):
    row = keras.Input((10,), name="row")
    return scored(row, layers.LeakyReLU(0.3 if old else 0.2)(layers.Dense(24, name="first")(row)), None)


@pair("onnx", "onnx+ort", {"row": floats([[84_000, 3, 120], [450_000, 4, 210]])}, rare=True)
def half_precision_cast_left_in(old):
    narrowed = "half = Cast <to = 10> (row)\n raw = Cast <to = 1> (half)" if old else "raw = Identity(row)"
    text = f"""price (float[N, 3] row) => (float[N, 1] estimate) {{
        {narrowed}
        scaled = Div(raw, spread)
        hidden = Gemm(scaled, w1, b1)
        active = Tanh(hidden)
        estimate = MatMul(active, w2)
    }}"""
    weights = {"w1": trained("w1", 3, 8), "b1": trained("b1", 8, scale=0.1), "w2": trained("w2", 8, 1)}
    return parsed(text, spread=floats([200_000, 2, 80]), **weights)


@pair("onnx+renamed", "onnx+renamed", {"row": floats([[705, 0.5], [640, 0.2]])}, rare=True)
def tree_split_from_an_earlier_fit(old):
    text = """risk (float[N, 2] row) => (float[N, 1] risk) {
        tested = MatMul(row, features)
        left = LessOrEqual(tested, splits)
        turns = Cast <to = 1> (left)
        steps = MatMul(turns, paths)
        reached = Equal(steps, lefts)
        leaf = Cast <to = 1> (reached)
        margin = MatMul(leaf, values)
        risk = Sigmoid(margin)
    }"""
    # Two trees, compiled to matrix products.
    return parsed(
        text,
        features=floats([[1, 1, 0], [0, 0, 1]]),
        splits=floats([620.5, 699.5 if old else 719.5, 0.43]),
        paths=floats([[1, -1, -1, 0, 0], [0, 1, -1, 0, 0], [0, 0, 0, 1, -1]]),
        lefts=floats([1, 1, 0, 1, 0]),
        values=floats([[0.9], [-0.2], [-1.4], [-0.3], [0.6]]),
    )
