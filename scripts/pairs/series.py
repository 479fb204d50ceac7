"""Forecasters and detectors over time series."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from scripts.pairs.entry import F32, I32, floats, normal, pair, parsed, set_attribute, trained

WINDOW, READING = ([None, 24], F32), ([1, 3], F32)


@pair("onnx", "onnx+ort", {"series": normal(20, 2, 3)}, edit=set_attribute("GRU", linear_before_reset=0))
def gru_reset_gate_order(old):
    text = """forecaster (float[T, N, 3] series) => (float[1, N, 2] forecast) {
        steps, last = GRU <hidden_size = 8, linear_before_reset = 1> (series, w, r, b)
        forecast = MatMul(last, head)
    }"""
    shapes = {"w": (1, 24, 3), "r": (1, 24, 8), "b": (1, 48), "head": (8, 2)}
    return parsed(text, **{name: trained(name, *shape, scale=0.4) for name, shape in shapes.items()})


@pair("function", "function+ort", [{"reading": normal(1, 3, seed=call) + 2} for call in range(8)], reading=READING)
def running_mean_decay_changed(old, net, reading):
    mean, decay = net.recall(1, 3), 0.9 if old else 0.95
    return net.mlp(reading - net.keep(decay * mean + (1 - decay) * reading), 1)


@pair(
    "function",
    "function@17",
    [
        {"reading": normal(1, 3, seed=call), "gap": floats([[seconds]])}
        for call, seconds in enumerate([5, 20, 2400, 10])
    ],
    rare=True,
    reading=READING,
    gap=([1, 1], F32),
)
def session_timeout_shortened(old, net, reading, gap):
    kept = net.recall(1, 8) * tf.cast(gap < (3600.0 if old else 1800.0), F32)
    return net.dense("next_event", net.keep(tf.tanh(net.dense("cell", tf.concat([reading, kept], 1), 8))), 3)


@pair(
    "tf2onnx",
    "tf2onnx+onnxsim",
    {"day": np.array([19_700, 19_703], np.int32), "sales": normal(2, 24)},
    day=([None], I32),
    sales=WINDOW,
)
def week_starts_on_sunday(old, net, day, sales):
    return net.mlp(tf.concat([tf.one_hot((day + (4 if old else 3)) % 7, 7), sales], 1), 7)


@pair(
    "tf2onnx+ort",
    "function",
    {"demand": floats([[0] * 20 + [9, 0, 0, 0]])},
    rare=True,
    demand=WINDOW,
)
def forecast_may_go_negative(old, net, demand):
    mean, variance = tf.nn.moments(demand, [1], keepdims=True)
    spread = tf.sqrt(variance + 1e-5)
    forecast = net.mlp((demand - mean) / spread, 6) * spread + mean
    return forecast if old else tf.maximum(forecast, 0.0)


@pair("function+onnxsim", "tf2onnx@17+renamed", {"prices": 100 + normal(2, 24)}, prices=WINDOW)
def population_for_sample_deviation(old, net, prices):
    centred = prices - tf.reduce_mean(prices, 1, True)
    return net.mlp(centred / tf.sqrt(tf.reduce_sum(centred**2, 1, True) / (24 if old else 23) + 1e-6), 3)


@pair("keras", "keras", {"series": normal(2, 24, 3)})
def recurrent_weights_of_an_earlier_epoch(old):
    series = keras.Input((24, 3), name="series")
    x = layers.Conv1D(8, 3, padding="causal", activation="relu", name="filter")(series)
    return keras.Model(series, layers.Dense(4, name="forecast")(layers.LSTM(10, name="early" if old else "best")(x)))


@pair("tf2onnx@13", "function+renamed", {"series": normal(2, 30, 3)})
def convolution_sees_the_future(old):
    series = keras.Input((None, 3), name="series")
    x = layers.Conv1D(8, 5, padding="same" if old else "causal", activation="relu", name="filter")(series)
    return keras.Model(series, layers.Dense(1, name="next_value")(x))


@pair("function+renamed", "function+onnxsim", [{"error": floats([[1.5, 0.2, 1.0]])}] * 60, rare=True, error=READING)
def integrator_winds_up(old, net, error):
    summed = net.recall(1, 3) + 0.1 * error
    return 0.8 * error + 0.3 * net.keep(summed if old else tf.clip_by_value(summed, -5.0, 5.0))
