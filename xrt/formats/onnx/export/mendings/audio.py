"""TensorFlow 1's audio front end."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from xrt.formats.onnx.export.mending import Mending
from xrt.formats.onnx.export.splice import Site, replacing

_LOG_FLOOR = 1e-12


def _spectrogram(site: Site, samples: Any) -> Any:
    """A periodic Hann window and the transform, at the next power of two, as one strided convolution."""
    window = site.attr("window_size")
    length, places = 2 ** (window - 1).bit_length(), np.arange(window)
    angles = np.outer(places, np.arange(length // 2 + 1)) % length * (2 * np.pi / length)
    hann = (0.5 - 0.5 * np.cos(2 * np.pi * places / window))[:, None]
    kernel = np.concatenate([hann * np.cos(angles), hann * np.sin(angles)], 1)[:, None].astype(np.float32)
    # One window of padding gives one frame too many, which is dropped, so that a shorter clip gives none.
    stride, channels = site.attr("stride"), tf.transpose(samples)[..., None]
    extra = -(-window // stride)
    parts = tf.nn.conv1d(tf.pad(channels, [[0, 0], [0, extra * stride], [0, 0]]), kernel, stride, "VALID")[:, :-extra]
    power = tf.add_n([tf.square(part) for part in tf.split(parts, 2, -1)])
    return power if site.attr("magnitude_squared") else tf.sqrt(power)


def _mel(hertz: Any) -> Any:
    return 1127 * np.log1p(hertz / 700)


def _mfcc(site: Site, power: Any, _: Any) -> Any:
    bins, count, rate = power.shape[-1], site.attr("filterbank_channel_count"), np.asarray(site.value(1))
    low, high, step = site.attr("lower_frequency_limit"), site.attr("upper_frequency_limit"), 0.5 * rate / (bins - 1)
    edges, places = np.linspace(_mel(low), _mel(high), count + 2), np.arange(bins)
    bank = np.stack([np.interp(_mel(places * step), edges, unit) for unit in np.eye(count + 2)[1:-1]], 1)
    bank[(places < int(1.5 + low / step)) | (places > int(high / step))] = 0
    angles = np.outer(np.arange(count) + 0.5, np.arange(site.attr("dct_coefficient_count"))) * (np.pi / count)
    logs = tf.math.log(tf.maximum(tf.raw_ops.BatchMatMulV2(x=tf.sqrt(power), y=np.float32(bank)), _LOG_FLOOR))
    return tf.raw_ops.BatchMatMulV2(x=logs, y=np.float32(np.sqrt(2 / count) * np.cos(angles)))


def _write(site: Site, *operands: Any) -> Any:
    return (_mfcc if site.step.op == "Mfcc" else _spectrogram)(site, *operands)


def _is_known(site: Site) -> bool:
    return site.step.op != "Mfcc" or (site.value(1) is not None and bool(site.shape().rank and site.shape()[-1]))


MENDING = Mending(
    "audio",
    "tf2onnx has no rule for AudioSpectrogram or Mfcc, so they are written as a convolution and two products.",
    replacing(["AudioSpectrogram", "Mfcc"], _write, _is_known),
    since=10,
)
