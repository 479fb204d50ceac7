"""One call for every public function of `keras.ops`, and one use of every public layer that `layer_cases` lacks."""

import inspect
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers, ops

SHAPE = (4, 4)
_NO_TENSOR = "it takes no tensor, so an export holds only its result"
_NO_OP = "it is a helper, and computes nothing"
_FOREIGN = "it wraps another framework's model or a file"
EXCLUDED = {
    **dict.fromkeys("arange bartlett blackman empty eye full geomspace hamming hanning identity".split(), _NO_TENSOR),
    **dict.fromkeys("kaiser logspace ones tri zeros".split(), _NO_TENSOR),
    **dict.fromkeys("convert_to_numpy custom_gradient dtype is_tensor ndim vectorize".split(), _NO_OP),
    **dict.fromkeys(["grad", "jvp"], "it differentiates a function, which is for training"),
    "empty_like": "its values are undefined",
    **dict.fromkeys(["FlaxLayer", "JaxLayer", "TFSMLayer", "TorchModuleWrapper"], _FOREIGN),
    **dict.fromkeys(["InputLayer", "InputSpec", "Layer", "Wrapper"], "it is a base class or a declaration"),
    "MaxNumBoundingBoxes": "it pads the labels of a training set",
}


def other(x: Any) -> Any:
    return x[:, ::-1] * 0.7 + 0.3


def whole(x: Any, high: int = 4) -> Any:
    return ops.cast(ops.clip(ops.abs(x) * 2, 0, high - 1), "int32")


def unit(x: Any) -> Any:
    return ops.tanh(x) * 0.9


def positive(x: Any) -> Any:
    return ops.abs(x) + 1.1


def definite(x: Any) -> Any:
    return ops.matmul(x, ops.swapaxes(x, 1, 2)) / 8 + 2 * np.eye(4, dtype="float32")


def image(x: Any) -> Any:
    return ops.sigmoid(ops.stack([x, other(x), -x], -1))


def _weights(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape).astype("float32")


def _each(names: str, call: Callable[[Any, Any], Any]) -> dict[str, Any]:
    return dict.fromkeys(names.split(), call)


_IDS, _LENGTHS = np.array([0, 0, 2, 1]), lambda x, n: ops.full_like(whole(x[:, 0, 0]), n)
_SQUARE = np.array([[0, 0], [3, 0], [0, 3], [3, 3]], "float32")
# How to call `f` on `x`, where its signature does not say.
CALLS: dict[str, Callable[[Any, Any], Any]] = {
    **_each("arccos arcsin arctanh erfinv", lambda f, x: f(unit(x))),
    **_each("arccosh lgamma log log10 log1p log2 rsqrt sqrt reciprocal", lambda f, x: f(positive(x))),
    **_each("float_power gammainc power", lambda f, x: f(positive(x), positive(other(x)))),
    **_each("bitwise_invert bitwise_not", lambda f, x: f(whole(x, 99))),
    **_each("bitwise_and bitwise_or bitwise_xor", lambda f, x: f(whole(9 * x, 99), whole(9 * other(x), 99))),
    **_each(
        "bitwise_left_shift bitwise_right_shift left_shift right_shift",
        lambda f, x: f(whole(9 * x, 99), whole(other(x))),
    ),
    **_each("logical_and logical_or logical_xor", lambda f, x: f(x > 0, other(x) > 0)),
    **_each("equal not_equal isclose", lambda f, x: f(whole(x), whole(other(x)))),
    **_each("all any", lambda f, x: f(x > (-1 if f is ops.all else 1), -1)),
    **_each("count_nonzero", lambda f, x: f(x > 0, -1)),
    **_each("logical_not", lambda f, x: f(x > 0)),
    **_each(
        "isfinite isinf isnan isneginf isposinf",
        lambda f, x: f(ops.where(x > 1, np.nan, ops.where(x < -1, -np.inf, ops.where(x > 0.5, np.inf, x)))),
    ),
    **_each("isreal ones_like zeros_like imag", lambda f, x: x + ops.cast(f(x), "float32")),
    **_each("size", lambda f, x: x + ops.cast(f(x), "float32")),
    **_each("cholesky cholesky_inverse det eigh inv logdet slogdet pinv qr svd", lambda f, x: f(definite(x))),
    **_each("solve solve_triangular", lambda f, x: f(definite(x), x)),
    **_each("column_stack concatenate dstack hstack stack vstack", lambda f, x: f([x, other(x)])),
    **_each("array_split split", lambda f, x: f(x, 2, 1)),
    **_each("dsplit hsplit", lambda f, x: f(x, 2)),
    **_each("fft fft2 ifft2 irfft", lambda f, x: f((x, other(x)))),
    **_each("adaptive_average_pool adaptive_max_pool average_pool max_pool", lambda f, x: f(image(x), 2)),
    **_each("conv depthwise_conv", lambda f, x: f(image(x), _weights(2, 2, 3, 2))),
    **_each("binary_crossentropy categorical_crossentropy", lambda f, x: f(ops.softmax(other(x)), ops.softmax(x))),
    **_each("nanpercentile percentile", lambda f, x: f(x, 30, -1)),
    **_each("nanquantile quantile", lambda f, x: f(x, 0.3, -1)),
    **_each("segment_max segment_min segment_prod segment_sum", lambda f, x: f(ops.transpose(x, (1, 0, 2)), _IDS, 3)),
    **_each("corrcoef cov diag", lambda f, x: f(x[0])),
    **_each("vander diagflat", lambda f, x: f(x[0, 0])),
    **_each("correlate outer", lambda f, x: f(x[0, 0], x[0, 1])),
    **_each("dot inner", lambda f, x: f(x, _weights(4, 4))),
    **_each("map vectorized_map", lambda f, x: f(ops.tanh, x)),
    **_each("argpartition", lambda f, x: ops.sort(f(x, 1)[..., :2])),
    **_each("expand_dims repeat top_k", lambda f, x: f(x, 2)),
    **_each("one_hot", lambda f, x: f(whole(x), 4)),
    **_each("cast saturate_cast", lambda f, x: f(x * 30, "int8" if f is ops.saturate_cast else "int32")),
    **_each("moveaxis swapaxes", lambda f, x: f(x, 1, 2)),
    **_each("diagonal trace", lambda f, x: f(x, 0, 1, 2)),
    **_each("unstack", lambda f, x: f(x, axis=1)),
    # Keras cannot trace these on a batch of unknown size.
    **_each("gcd lcm", lambda f, x: f(whole(9 * x[0], 99), whole(9 * other(x)[0], 99))),
    "lu_factor": lambda f, x: f(definite(x)[0]),
    "norm": lambda f, x: f(x, axis=-1),
    "unfold": lambda f, x: f(image(x)[0][None], 2),
    "isin": lambda f, x: f(whole(x[0]), np.array([1, 3], "int32")),
    "histogram": lambda f, x: f(x[0, 0], 4, (-2.0, 2.0)),
    "allclose": lambda f, x: f(x[0, 0, 0], 0.0, atol=0.7),
    "associative_scan": lambda f, x: f(ops.add, x, axis=1),
    "batch_normalization": lambda f, x: f(x, _weights(4), _weights(4) ** 2, -1),
    "bincount": lambda f, x: f(whole(x[:, 0]), minlength=4),
    "broadcast_to": lambda f, x: f(x[0], (2, 4, 4)),
    "clip": lambda f, x: f(x, -0.5, 1),
    "cond": lambda f, x: f(x[0, 0, 0] > 0, lambda: x + 1, lambda: x * 2),
    "conv_transpose": lambda f, x: f(image(x), _weights(2, 2, 2, 3), 2),
    "cross": lambda f, x: f(x[..., :3], x[..., 1:]),
    "ctc_decode": lambda f, x: f(x, _LENGTHS(x, 4)),
    "ctc_loss": lambda f, x: f(whole(x[:, 0, :2], 3) + 1, x, _LENGTHS(x, 2), _LENGTHS(x, 4)),
    "depth_to_space": lambda f, x: f(x[:, None], 2),
    "digitize": lambda f, x: f(x, np.array([-1, 0, 1], "float32")),
    "dot_product_attention": lambda f, x: f(image(x), image(-x), image(x)),
    "eig": lambda f, x: ops.sort(ops.real(f(definite(x))[0])),
    "einsum": lambda f, x: f("bij,bkj->bik", x, other(x)),
    "extract_sequences": lambda f, x: f(x, 2, 1),
    "fold": lambda f, x: f(x, (3, 3), 2),
    "fori_loop": lambda f, x: f(0, 3, lambda _, h: ops.tanh(h) + 1, x),
    "full_like": lambda f, x: x + f(x, 2),
    "get_item": lambda f, x: f(x, (slice(None), 1)),
    "in_top_k": lambda f, x: f(whole(x[:, 0, 0]), x[:, 1], 2),
    "istft": lambda f, x: f((x[..., :3], x[..., 1:]), 4, 2, 4),
    "kron": lambda f, x: f(x[0], _weights(2, 2)),
    "ldexp": lambda f, x: f(x, whole(other(x))),
    "linspace": lambda f, x: f(x, other(x), 5),
    "lstsq": lambda f, x: f(definite(x)[0], x[0]),
    "matrix_power": lambda f, x: f(x, 3),
    "matrix_rank": lambda f, x: f(ops.relu(x)),
    "meshgrid": lambda f, x: f(x[0, 0], x[0, 1]),
    "moments": lambda f, x: f(x, [1]),
    "multi_hot": lambda f, x: f(whole(x[:, 0]), 4),
    "nonzero": lambda f, x: f(x > 0),
    "pad": lambda f, x: f(x, [(0, 0), (1, 2), (0, 1)]),
    "psnr": lambda f, x: f(image(x), image(-x), 1.0),
    "rearrange": lambda f, x: f(x[0], "a b -> (b a)"),
    "reshape": lambda f, x: f(x, (-1, 16)),
    "roll": lambda f, x: f(x, 1, 1),
    "rot90": lambda f, x: f(x, axes=(1, 2)),
    "scan": lambda f, x: f(lambda h, t: (ops.tanh(h + t),) * 2, x[:, 0], ops.transpose(x, (1, 0, 2))),
    "scatter": lambda f, x: f([[0], [2], [5], [1]], x[0], (6, 4)),
    "scatter_update": lambda f, x: f(x[0], [[0], [2]], x[0, :2] * 3),
    "searchsorted": lambda f, x: f(np.array([-1, 0, 1], "float32"), x[0, 0]),
    "select": lambda f, x: f([x > 1, x < 0], [x * 2, x * 3]),
    "separable_conv": lambda f, x: f(image(x), _weights(2, 2, 3, 1), _weights(1, 1, 3, 2)),
    "shape": lambda f, x: x + ops.cast(f(x)[0], "float32"),
    "slice": lambda f, x: f(x, (0, 1, 1), (1, 2, 2)),
    "slice_update": lambda f, x: f(x, (0, 1, 1), x[:, :2, :2] * 3),
    "space_to_depth": lambda f, x: f(image(x), 2),
    "sparse_categorical_crossentropy": lambda f, x: f(whole(x[..., 0]), ops.softmax(x)),
    "squeeze": lambda f, x: f(x[:, :1], 1),
    "stft": lambda f, x: f(ops.reshape(x, (-1, 16)), 8, 4, 8),
    "switch": lambda f, x: f(whole(x[0, 0, 0], 2), [ops.tanh, ops.exp], x),
    "take": lambda f, x: f(x, [2, 0], 1),
    "take_along_axis": lambda f, x: f(x, whole(other(x)), 2),
    "tensordot": lambda f, x: f(x, _weights(4, 4, 2)),
    "threshold": lambda f, x: f(x, 0.5, -1.0),
    "tile": lambda f, x: f(x, (1, 2, 1)),
    "unique": lambda f, x: f(whole(x[0, 0])),
    "unravel_index": lambda f, x: f(whole(3 * x[:, 0, 0], 12), (3, 4)),
    "view": lambda f, x: f(x, "float32"),
    "view_as_complex": lambda f, x: ops.abs(f(x[..., :2])),
    "view_as_real": lambda f, x: f(ops.view_as_complex(x[..., :2])),
    "polar": lambda f, x: ops.view_as_real(f(positive(x), x)),
    "vsplit": lambda f, x: f(x[0], 2),
    "where": lambda f, x: f(x > 0, x, other(x)),
    "while_loop": lambda f, x: f(lambda i, _: i < 3, lambda i, h: (i + 1, ops.tanh(h) + 1), (0, x))[1],
    **_each(
        "image.gaussian_blur image.hsv_to_rgb image.rgb_to_grayscale image.rgb_to_hsv image.sobel_edges",
        lambda f, x: f(image(x)),
    ),
    "image.affine_transform": lambda f, x: f(image(x)[0], np.array([1, 0.1, 0, 0, 1, 0.3, 0, 0], "float32")),
    "image.crop_images": lambda f, x: f(image(x), 1, 1, target_height=2, target_width=2),
    "image.elastic_transform": lambda f, x: f(image(x)[0], seed=1),
    "image.extract_patches": lambda f, x: f(image(x), 2),
    "image.extract_patches_3d": lambda f, x: f(image(x)[..., None], 2),
    "image.map_coordinates": lambda f, x: f(x[0], np.array([[0.5, 1.2], [2.5, 0.1]], "float32"), 1),
    "image.pad_images": lambda f, x: f(image(x), 1, 1, target_height=6, target_width=7),
    "image.perspective_transform": lambda f, x: f(image(x)[0], _SQUARE, _SQUARE * 0.9 + 0.1),
    "image.reconstruct_patches": lambda f, x: f(ops.image.extract_patches(image(x), 2), 2, (4, 4)),
    "image.resize": lambda f, x: f(image(x), (6, 7)),
    "image.scale_and_translate": lambda f, x: f(
        x[0], (6, 6), np.float32([1.5, 1.5]), np.float32([0, 0]), (0, 1), "linear"
    ),
    "image.ssim": lambda f, x: f(image(x), image(-x), filter_size=3),
}


def functions() -> dict[str, Any]:
    """By name. `keras.ops.nn`, `numpy` and `linalg` repeat those of `keras.ops`."""
    found = {name: value for name, value in vars(ops).items() if inspect.isfunction(value)}
    return found | {f"image.{name}": value for name, value in vars(ops.image).items() if inspect.isfunction(value)}


def call(name: str, x: Any) -> Any:
    function = functions()[name]
    needed = [p for p in inspect.signature(function).parameters.values() if p.default is p.empty]
    return CALLS[name](function, x) if name in CALLS else function(*[x, other(x)][: len(needed)])


def layer_classes() -> dict[str, type]:
    """Each class once, by its own name."""
    return {value.__name__: value for value in vars(layers).values() if inspect.isclass(value)}


# The arguments of the layers that need some, and how to use those that take more than one image.
_ARGUMENTS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("AlphaDropout", "GaussianDropout", "GaussianNoise", "RandomBrightness", "RandomContrast"), (0.2,)),
    **dict.fromkeys(
        ("RandomColorDegeneration", "RandomSaturation", "RandomSharpness", "RandomZoom", "RandomHue"), (0.2,)
    ),
    **dict.fromkeys(("RandomTranslation",), (0.2, 0.2)),
    **dict.fromkeys(("CenterCrop", "RandomCrop", "Resizing"), (2, 3)),
    **dict.fromkeys(("RandomPosterization", "TernaryDense"), (4,)),
    "Activation": ("tanh",),
}
_USES: dict[str, Callable[[Any, Any], Any]] = {
    **_each("Add Average Concatenate Maximum Minimum Multiply Subtract", lambda kind, x: kind()([x, other(x)])),
    **_each("AdditiveAttention Attention", lambda kind, x: kind()([x, other(x)])),
    **_each("GRUCell LSTMCell SimpleRNNCell", lambda kind, x: layers.RNN(kind(3))(x)),
    "StackedRNNCells": lambda kind, x: layers.RNN(kind([layers.LSTMCell(3), layers.GRUCell(2)]))(x),
    "RNN": lambda kind, x: kind(layers.GRUCell(3), return_sequences=True)(x),
    "Lambda": lambda kind, x: kind(ops.tanh)(x),
    "Pipeline": lambda kind, x: kind([layers.Rescaling(2.0), layers.CenterCrop(2, 2)])(image(x)),
    "RepeatVector": lambda kind, x: kind(2)(x[:, 0]),
    "Reshape": lambda kind, x: kind((2, 8))(x),
    "ReversibleEmbedding": lambda kind, x: (table := kind(4, 3))(table(whole(x)), reverse=True),
    "SpectralNormalization": lambda kind, x: kind(layers.Dense(3))(x),
    "Equalization": lambda kind, x: kind()(255 * image(x)),
}


def use(name: str, x: Any) -> Any:
    kind = layer_classes()[name]
    if name in _USES:
        return _USES[name](kind, x)
    rank = next((int(digit) for digit in "123" if f"{digit}D" in name), 2)
    x = {1: x, 2: image(x), 3: image(x)[..., None]}[rank]
    if "Conv" in name:
        return kind(*(2, 2)[: 1 if "Depthwise" in name else 2])(x[:, None] if "LSTM" in name else x)
    sized = (2,) * ("Pooling" in name and "Global" not in name) + (0.2,) * name.startswith("SpatialDropout")
    return kind(*_ARGUMENTS.get(name, sized or ((1,) if name.startswith("Cropping") else ())))(x)


def build(name: str) -> Callable[[Any], Any]:
    """A function of a batch of `SHAPE`, for `ops.NAME` or `layers.NAME`."""
    group, _, own = name.partition(".")
    if group == "ops":
        return lambda x: call(own, x)
    keras.utils.set_random_seed(0)
    return keras.Model(x := keras.Input(SHAPE), use(own, x))
