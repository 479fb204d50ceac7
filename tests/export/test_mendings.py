"""Each mending has a model that stock tf2onnx fails and that passes once mended."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.conftest import ROOT
from tests.export.conftest import normal
from xrt.core.report import Verdict
from xrt.formats.onnx.export.mendings import MENDINGS

ROWS = normal(3, 4, 6)
# Ties, zeros of both signs and exact multiples.
HALVES = np.round(ROWS * 4) / 2
INTEGERS = (ROWS * 5).astype(np.int32)
IMAGES = normal(2, 9, 10, 4)
KERNEL = normal(3, 3, 4, 2)
ANY_SIZE = (0, 1, 2)


def divisions(x):
    whole = tf.cast(x * 2, tf.int32)
    return [
        whole // 3,
        whole // -3,
        whole % 3,
        whole % -3,
        x % -1.5,
        tf.truncatediv(x, 2.0),
        keras.ops.floor_divide(x, 2.0),
    ]


def formulas(x):
    small = [tf.math.expm1(x), tf.math.expm1(x * 1e-6), tf.math.log1p(abs(x)), tf.math.log1p(x * 1e-6)]
    return [
        *small,
        tf.math.xlogy(x, abs(x)),
        tf.math.reduce_euclidean_norm(x, 1),
        tf.linalg.cross(x[..., :3], x[..., 3:]),
    ]


def filters(x):
    smooth = [
        tf.image.resize(x, (4, 13), method, antialias=True) for method in ("bilinear", "lanczos3", "mitchellcubic")
    ]
    return [*smooth, tf.image.resize(x, (6, 4), "area"), tf.image.resize(x, (13, 4), "bicubic")]


def fourth_moment(x):
    centred = x - tf.reduce_mean(x, -1, keepdims=True)
    return centred / tf.sqrt(tf.reduce_mean(centred**4.0, -1, keepdims=True) + 1e-5) * ROWS[0, 0] + ROWS[0, 1]


def systems(x):
    a = x[..., :4] / 4 + np.float32([[0, 3, 0, 0], [3, 0, 0, 0], [0, 0, -3, 0], [0, 0, 0, 3]])  # needs pivoting
    definite = tf.matmul(a, a, transpose_b=True)
    solved = [tf.linalg.solve(a, x, adjoint=True), tf.linalg.triangular_solve(definite, x, lower=False)]
    return [tf.linalg.inv(a), *solved, tf.linalg.cholesky(definite), *tf.linalg.slogdet(a)]


def warps(x):
    transform = np.float32([[0.9, 0.21, -1.3, -0.17, 1.1, 0.6, 0.011, 0]])
    given = {"images": x, "transforms": transform, "output_shape": [7, 11], "fill_value": 0.5}
    modes = [("BILINEAR", "CONSTANT"), ("NEAREST", "CONSTANT"), ("BILINEAR", "NEAREST")]
    return [tf.raw_ops.ImageProjectiveTransformV3(**given, interpolation=how, fill_mode=fill) for how, fill in modes]


def bookkeeping(x):
    targets = tf.cast(x[:, 1, 0] > 0, tf.int32) * 3
    return [tf.linspace(x[:, :1], x, 3), tf.math.in_top_k(targets, tf.cast(x[:, 0], tf.float32), 2)]


def planes(x):
    z = tf.signal.fft2d(tf.complex(x, x[:, ::-1]))
    return [tf.math.real(z), tf.math.imag(tf.signal.ifft2d(z * z))]


def segments(x):
    return [
        tf.math.unsorted_segment_sum(x, [2, -1, 2], 4),
        tf.math.segment_mean(x, [0, 0, 2]),
        tf.math.segment_max(x, [0, 0, 2]),
    ]


def cross_entropies(x):
    return [tf.nn.log_softmax(x * 60), tf.nn.sparse_softmax_cross_entropy_with_logits(tf.argmin(x, -1), x * 60)]


def dilated(x):
    causal = tf.nn.convolution(tf.pad(x[:, 0], [[0, 0], [4, 0], [0, 0]]), KERNEL[0], dilations=2)
    same = tf.nn.convolution(x, KERNEL[:2], padding="SAME", dilations=[3, 2])
    return [causal, same, tf.nn.depthwise_conv2d(x, KERNEL, [1] * 4, "SAME", dilations=[2, 2])]


def spectra(x):
    z = tf.signal.rfft(x, [8])
    masked = z * tf.cast(tf.sigmoid(tf.abs(z)), z.dtype) * tf.exp(tf.complex(0.0, x[..., :5])) / (z[..., :1] + 9 - 2j)
    whole = tf.signal.fft(tf.complex(x, x[..., ::-1]))
    back = tf.signal.ifft(tf.concat([tf.math.conj(whole), tf.square(whole)], -1))
    inverses = [tf.signal.irfft(masked, [length]) for length in (8, 7, 4)]
    return [*inverses, tf.math.angle(z[..., 1:4]), tf.math.real(back), tf.math.imag(back)]


def updates(x):
    start = tf.cast(x[0, 0, 0] * 20, tf.int32)
    return [keras.ops.slice_update(x, [0, each, 1], -x[:, :2, :3]) for each in (start, -start, 1)]


def wide_strides(x):
    kernel = tf.transpose(KERNEL[:1, :1], [0, 1, 3, 2])
    return tf.nn.conv2d_transpose(x, kernel, [2, 27, 30, 2], 3, "VALID")


# The mending, a function, its input and, where it is not the batch alone, the dynamic axes.
def mfcc(x):
    power = tf.raw_ops.AudioSpectrogram(input=x, window_size=48, stride=20, magnitude_squared=True)
    return [
        power,
        tf.raw_ops.Mfcc(spectrogram=power, sample_rate=8000, filterbank_channel_count=8, dct_coefficient_count=5),
    ]


def fake_quantised(x):
    ends = -np.abs(ROWS[0]).max(0), np.abs(ROWS[0]).max(0)
    weight = tf.quantization.fake_quant_with_min_max_vars_per_channel(ROWS[0], *ends, narrow_range=True)
    return tf.quantization.fake_quant_with_min_max_args(x, -1.1, 2.0, num_bits=4, narrow_range=True) * weight


def crossed(x):
    first, second = (tf.raw_ops.Bucketize(input=x[:, i, :1], boundaries=[-1.0, 0.0, 0.5]) for i in (0, 1))
    return [keras.layers.HashedCrossing(7)((first, second)), keras.layers.Hashing(5, salt=3)(first)]


FUNCTIONS = [
    ("linear-systems", systems, ROWS),
    ("diagonals", lambda x: [tf.linalg.diag_part(x, k=-1), tf.linalg.diag(x[:, 0], k=2, padding_value=7)], ROWS),
    ("colours", lambda x: [tf.image.rgb_to_hsv(x[..., :3]), tf.image.hsv_to_rgb(x[..., 1:])], abs(np.tanh(IMAGES))),
    ("warp", warps, IMAGES),
    ("bookkeeping", bookkeeping, ROWS),
    ("fourier", planes, ROWS),
    ("atan2", lambda x: tf.atan2(x, x[:1] - 1), HALVES),
    ("audio", mfcc, normal(300, 2)),
    ("fake-quant", fake_quantised, ROWS),
    ("hashing", crossed, ROWS),
    ("bincount", lambda x: tf.math.bincount(abs(x[:, 0]), minlength=5, maxlength=5, axis=-1), INTEGERS),
    (
        "buckets",
        lambda x: [tf.raw_ops.Bucketize(input=x, boundaries=[-1, 0, 1]), tf.searchsorted(tf.sort(x), -x)],
        HALVES,
    ),
    ("conv-transpose", wide_strides, IMAGES, ()),
    ("cumprod", lambda x: [tf.math.cumprod(x, 2), tf.math.cumprod(x, 1, exclusive=True, reverse=True)], ROWS),
    ("dilated-same", lambda x: tf.nn.conv2d(x, KERNEL, 1, "SAME", dilations=2), IMAGES, ANY_SIZE),
    ("dilation", dilated, IMAGES, ANY_SIZE),
    ("division", divisions, HALVES),
    ("elementary", formulas, HALVES),
    ("epsilon", lambda x: tf.math.log(1.0 - x + 1e-9), np.minimum(HALVES, 1)),
    ("erfc", keras.activations.gelu, ROWS),
    ("fourier", lambda x: [*keras.ops.rfft(x), *keras.ops.rfft(x, 4), *keras.ops.rfft(x[0, 0], 9)], ROWS),
    ("fourier", spectra, ROWS, (0, 1)),
    ("integer-order", lambda x: [x < x[:1], x > x[:1], x < 2**24 + 1], INTEGERS + 2**24),
    ("log-softmax", cross_entropies, ROWS),
    ("log-types", lambda x: tf.math.log(x * x + 1), ROWS.astype(np.float16)),
    ("moments", fourth_moment, ROWS),
    ("nms-limits", lambda x: tf.image.non_max_suppression(x[0, :, :4], x[0, :, 4], 3), ROWS),
    ("one-hot", lambda x: [tf.one_hot(x, 5), tf.one_hot(x, 5, 2.0, -1.0, axis=1)], INTEGERS),
    ("patches", lambda x: tf.image.extract_patches(x, [1, 3, 2, 1], [1, 2, 2, 1], [1] * 4, "SAME"), IMAGES),
    ("resize-filters", filters, IMAGES, ANY_SIZE),
    ("resize-integers", lambda x: tf.image.resize(x, (18, 20)), (abs(IMAGES) * 50).astype(np.uint8)),
    (
        "resize-sizes",
        lambda x: [tf.image.resize(x, (224, 3), m) for m in ("bilinear", "nearest")],
        normal(1, 375, 5, 1),
    ),
    ("reverse", lambda x: tf.reverse(x, [1, -1]), ROWS),
    ("roll", lambda x: tf.roll(x, [-1, 8], [1, 2]), ROWS),
    ("saturation", lambda x: tf.image.adjust_saturation(x, 1.7), abs(IMAGES[..., :3])),
    ("scatter-sum", lambda x: tf.scatter_nd([[0], [2], [0]], x, [4, 4, 6]), ROWS, ()),
    ("segments", segments, ROWS, ()),
    ("sign-bit", lambda x: keras.ops.argmax(x, -1), np.minimum(HALVES, 0) * np.sign(ROWS[::-1])),
    ("slice-update", updates, ROWS, ()),
    ("softplus", lambda x: tf.nn.softplus(x * 90), ROWS),
    ("symmetric-pad", lambda x: tf.pad(x, [[0, 0], [2, 1], [0, 3]], "SYMMETRIC"), ROWS),
    ("where", lambda x: [tf.where(x > 0, tf.math.log(x), 0.0), tf.compat.v1.where(x[:, 0, 0] > 0, x, -x)], ROWS),
]
LAYERS = [
    ("compiled-calls", lambda: keras.layers.Conv2D(4, 3, groups=2), IMAGES),
    ("groups-3d", lambda: keras.layers.Conv3D(4, 2, groups=2), normal(2, 3, 3, 3, 4)),
    ("idle-stride", lambda: keras.layers.SeparableConv1D(3, 3, 2, padding="same"), ROWS),
    ("lookup", lambda: keras.layers.IntegerLookup(vocabulary=[7, -2, 3, 0, 5]), INTEGERS),
]
SYMBOLIC = [
    ("einsum", lambda x: tf.einsum("bhik,bhjk->bhij", x, x + 1), IMAGES),
    ("symbolic-sizes", lambda x: tf.tensordot(x, ROWS[0].T, 1), ROWS),
]


def by_name(cases):
    return pytest.mark.parametrize("case", cases, ids=[case[0] for case in cases])


def assert_mended(name, stock, mended):
    assert (stock.verdict, stock.mendings) == (Verdict.FAIL, ())
    assert mended.verdict is Verdict.PASS, [finding.message for finding in mended.findings]
    assert name in mended.mendings


@by_name(FUNCTIONS)
def test_op_fails_stock_and_passes_mended(case, saved, both):
    name, function, x, *dynamic = case

    assert_mended(name, *both(saved(function, x, *dynamic), {"x": x}))


@by_name(LAYERS)
def test_layer_fails_stock_and_passes_mended(case, both, tmp_path):
    name, make, x = case
    port = keras.Input(x.shape[1:], dtype=x.dtype.name, name="x")
    keras.Model(port, make()(port)).save(tmp_path / "model.keras")

    assert_mended(name, *both(tmp_path / "model.keras", {"x": x}))


@by_name(SYMBOLIC)
def test_tract_needs_concrete_shapes_only_for_the_stock_file(case, saved, both):
    name, function, x = case
    stock, mended = both(saved(function, x), {"x": x}, on=["tract"])

    assert "concrete" in stock.runs[-1].detail
    assert "concrete" not in (mended.runs[-1].detail or "")
    assert mended.verdict is Verdict.PASS
    assert name in mended.mendings


def test_keras2_layer_norm_runs_in_tract(both, tmp_path):
    import tf_keras

    port = tf_keras.Input(ROWS.shape[1:], name="x")
    layer = tf_keras.layers.LayerNormalization(gamma_initializer="normal", beta_initializer="normal")
    tf_keras.Model(port, layer(port)).save(tmp_path / "model.h5")

    assert_mended("layer-norm", *both(tmp_path / "model.h5", {"x": ROWS}))


def test_ops_that_stock_gets_right_are_not_listed_as_mended(saved, check):
    def healthy(x):
        doubled = [tf.image.resize(x, (18, 20), method) for method in ("bilinear", "nearest")]
        return [*doubled, tf.floor(x) // 2.0, tf.where(tf.math.is_nan(x), 0.0, x), tf.nn.conv2d(x, KERNEL, 2, "SAME")]

    report = check(saved(healthy, IMAGES), inputs=[{"x": IMAGES}], only_inputs=True, on=["ort"])

    assert (report.verdict, report.mendings) == (Verdict.PASS, ())


def test_mendings_reach_into_branches(saved, check):
    model = saved(lambda x: tf.cond(x[0, 0, 0] > 0, lambda: tf.math.erfc(x), lambda: tf.math.expm1(x)), ROWS)
    report = check(model, inputs=[{"x": ROWS}, {"x": -ROWS}], only_inputs=True, on=["ort"])

    assert report.verdict is Verdict.PASS
    assert {"erfc", "elementary"} <= set(report.mendings)


def test_every_mending_is_tested_and_documented():
    names = {mending.name for mending in MENDINGS}
    elsewhere = {"audio", "fake-quant", "hashing", "layer-norm", "recurrent", "state"}
    page = (ROOT / "docs" / "mendings.md").read_text()

    assert {case[0] for case in FUNCTIONS + LAYERS + SYMBOLIC} | elsewhere == names
    assert set(re.findall(r"^\| `([a-z0-9-]+)` \|", page, re.MULTILINE)) == names


def test_mendings_reach_into_a_tensorflow_1_loop(tmp_path, check):
    v1 = tf.compat.v1
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph:
            start = (0, v1.placeholder("float32", [2, 4], "x"))
            tf.identity(v1.while_loop(lambda i, _: i < 3, lambda i, x: (i + 1, tf.math.erfc(x)), start)[1], "y")
    finally:
        v1.enable_control_flow_v2()
    (tmp_path / "model.pb").write_bytes(graph.as_graph_def().SerializeToString())

    report = check(tmp_path / "model.pb", inputs=[{"x": normal(2, 4)}], only_inputs=True, on=["tf:graph", "ort"])

    assert (report.verdict, report.mendings) == (Verdict.PASS, ("erfc", "where"))
