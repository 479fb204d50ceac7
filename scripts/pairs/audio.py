"""Audio front ends, keyword spotters and streaming models."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from scripts.pairs.entry import F32, I16, normal, pair

WAVE = ([None, None], F32)
SPEECH = normal(1, 1600, scale=0.1)
SPEECH_THEN_SILENCE = np.concatenate([SPEECH[:, :800], np.zeros((1, 800), np.float32)], 1)
FRAME, HOP = 128, 64


def power(wave, periodic=True):
    """A spectrogram as a strided convolution, the usual way to make one that exports."""
    window = np.hanning(FRAME + 1)[:-1] if periodic else np.hanning(FRAME)
    basis = np.fft.rfft(np.eye(FRAME)) * window[:, None]
    kernel = np.concatenate([basis.real, basis.imag], 1)[:, None].astype(np.float32)
    real, imaginary = tf.split(tf.nn.conv1d(wave[..., None], kernel, HOP, "VALID"), 2, -1)
    return real * real + imaginary * imaginary


def mel(spectrum, top=7600.0):
    with tf.init_scope():
        bank = tf.signal.linear_to_mel_weight_matrix(12, FRAME // 2 + 1, 16_000, 125.0, top).numpy()
    return spectrum @ bank


@pair("tf2onnx", "function", {"wave": SPEECH_THEN_SILENCE}, rare=True, wave=WAVE)
def log_floor_changed(old, net, wave):
    return net.classify(tf.math.log(tf.maximum(mel(power(wave)), 1e-10 if old else 1e-7)) / 5)


@pair("function", "tf2onnx+onnxsim", {"wave": SPEECH}, wave=WAVE)
def symmetric_window(old, net, wave):
    return net.mlp(tf.math.log(mel(power(wave, periodic=not old)) + 1e-6), 8)


@pair("tf2onnx+ort", "function+ort", {"pcm": (SPEECH * 32768).astype(np.int16)}, pcm=([None, None], I16))
def pre_emphasis_changed(old, net, pcm):
    wave = tf.cast(pcm, F32) / 32768
    wave = wave[:, 1:] - (0.95 if old else 0.97) * wave[:, :-1]
    return net.mlp(tf.math.log(mel(power(wave)) + 1e-6), 8)


@pair("tf2onnx@13", "tf2onnx@17", {"wave": SPEECH}, wave=WAVE)
def mel_bank_reaches_nyquist(old, net, wave):
    return net.classify(tf.math.log(mel(power(wave), 8000.0 if old else 7600.0) + 1e-3))


@pair("function+onnxsim", "tf2onnx+renamed", {"wave": SPEECH_THEN_SILENCE * 3}, rare=True, wave=WAVE)
def dynamic_range_limit_lost(old, net, wave):
    level = tf.math.log(tf.maximum(mel(power(wave)), 1e-10)) / np.log(10)
    level = level if old else tf.maximum(level, tf.reduce_max(level, [1, 2], keepdims=True) - 8)
    return net.classify((level + 4) / 4)


@pair("tf2onnx+renamed", "tf2onnx", {"wave": SPEECH}, wave=WAVE)
def frames_centred_with_zeros(old, net, wave):
    wave = tf.pad(wave, [[0, 0], [HOP, HOP]], "CONSTANT" if old else "REFLECT")
    return tf.nn.sigmoid(net.mlp(tf.math.log(mel(power(wave)) + 1e-4), 1))


@pair("keras", "keras+onnxsim", {"features": normal(2, 40, 6)})
def dilation_of_the_last_block(old):
    x = features = keras.Input((None, 6), name="features")
    for index, rate in enumerate([1, 2, 2 if old else 4]):
        x = layers.Conv1D(8, 3, padding="causal", dilation_rate=rate, activation="relu", name=f"block{index}")(x)
    return keras.Model(features, layers.Dense(4, activation="softmax", name="keyword")(x))


@pair(
    "tf2onnx",
    "function",
    [{"chunk": normal(1, 8, 6, seed=call)} for call in range(3)],
    rare=True,
    chunk=([1, 8, 6], F32),
)
def stream_keeps_the_wrong_frames(old, net, chunk):
    frames = tf.concat([net.recall(1, 2, 6), chunk], 1)
    net.keep(chunk[:, :2] if old else chunk[:, -2:])
    return tf.nn.sigmoid(net.dense("voice", tf.nn.relu(net.conv("filter", frames, 8, padding="VALID")), 1))


@pair("tf2onnx@18", "function@17", {"wave": normal(1, 40_000, scale=0.1)}, rare=True, wave=WAVE)
def clips_cut_at_two_seconds(old, net, wave):
    frames = net.mlp(tf.math.log(mel(power(wave[:, : 16_000 * (2 if old else 5)])) + 1e-4), 8)
    return tf.concat([tf.reduce_mean(frames, 1), tf.reduce_max(frames, 1)], -1)


@pair("tf2onnx", "tf2onnx+ort", {"stereo": normal(1, 800, 2, scale=0.1)}, stereo=([None, None, 2], F32))
def left_channel_for_the_mix(old, net, stereo):
    return net.classify(tf.math.log(mel(power(stereo[..., 0] if old else tf.reduce_mean(stereo, -1))) + 1e-4))
