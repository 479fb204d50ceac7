"""One small Keras 3 model for each layer and option that the support table lists. `build(name)` makes one."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers, ops

SEQUENCE = (7, 6)
IMAGE = (9, 10, 4)
VOLUME = (5, 6, 7, 3)
WORDS = ["red", "green", "blue", "Grey,", "black"]
ACTIVATIONS = [
    "relu",
    "relu6",
    "leaky_relu",
    "elu",
    "selu",
    "celu",
    "gelu",
    "silu",
    "mish",
    "sigmoid",
    "hard_sigmoid",
    "hard_silu",
    "tanh",
    "softplus",
    "softsign",
    "softmax",
    "log_softmax",
    "exponential",
    "log_sigmoid",
    "hard_tanh",
    "hard_shrink",
    "soft_shrink",
    "tanh_shrink",
    "squareplus",
    "glu",
    "sparsemax",
    "sparse_plus",
]
CASES: dict[str, tuple[Callable[..., Any], tuple[int, ...], str]] = {}


def add(name: str, make: Callable[..., Any], shape: tuple[int, ...] = SEQUENCE, values: str = "normal") -> None:
    """`make()` returns the layer. `values` names the kind of input that `sample` draws for it."""
    CASES[name] = (make, shape, values)


for a in ACTIVATIONS:
    add("act_" + a, lambda a=a: layers.Activation(a), SEQUENCE, "wide")
add("gelu_approx", lambda: lambda x: ops.gelu(x, approximate=True), SEQUENCE, "wide")
add("ReLU_max_slope_thr", lambda: layers.ReLU(max_value=3.0, negative_slope=0.1, threshold=0.5), SEQUENCE, "wide")
add("PReLU", layers.PReLU)
add("Dense", lambda: layers.Dense(5))
add("EinsumDense", lambda: layers.EinsumDense("abc,cde->abde", (7, 2, 3), bias_axes="de"))
add("LSTM", lambda: layers.LSTM(5))
add("LSTM_seq_state", lambda: layers.LSTM(5, return_sequences=True, return_state=True))
add("LSTM_back", lambda: layers.LSTM(5, go_backwards=True, return_sequences=True))
add("LSTM_unroll", lambda: layers.LSTM(5, unroll=True))
add("LSTM_relu", lambda: layers.LSTM(5, activation="relu", recurrent_activation="hard_sigmoid"))
add("GRU", lambda: layers.GRU(5))
add("GRU_seq", lambda: layers.GRU(5, return_sequences=True))
add("GRU_noreset", lambda: layers.GRU(5, reset_after=False))
add("GRU_back", lambda: layers.GRU(5, go_backwards=True, return_sequences=True))
add("SimpleRNN", lambda: layers.SimpleRNN(5))
add("BiLSTM", lambda: layers.Bidirectional(layers.LSTM(5, return_sequences=True)))
add("BiGRU", lambda: layers.Bidirectional(layers.GRU(5)))
add("ConvLSTM1D", lambda: layers.ConvLSTM1D(3, 3, padding="same"), (4, 6, 2))


def self_attention(**options: Any) -> Callable[[Any], Any]:
    layer = layers.MultiHeadAttention(2, 4)
    return lambda x: layer(x, x, **options)


add("MHA", self_attention)
add("MHA_causal", lambda: self_attention(use_causal_mask=True))
add("GQA", lambda: lambda x: layers.GroupQueryAttention(4, 4, 2)(x, x))
add("Attention", lambda: lambda x: layers.Attention()([x, x]))
add("AdditiveAttention", lambda: lambda x: layers.AdditiveAttention()([x, x]))
add("LayerNorm", layers.LayerNormalization)
add("LayerNorm_offset1000", layers.LayerNormalization, SEQUENCE, "offset")
add("RMSNorm", layers.RMSNormalization)
add("GroupNorm", lambda: layers.GroupNormalization(2), IMAGE)
add("BatchNorm", layers.BatchNormalization, IMAGE)
add("UnitNorm", layers.UnitNormalization)
add("UnitNorm_zero", layers.UnitNormalization, SEQUENCE, "padded")
add("Conv1D_causal", lambda: layers.Conv1D(3, 3, padding="causal", dilation_rate=2))
add("Conv2D_same_s2", lambda: layers.Conv2D(3, 3, 2, "same"), IMAGE)
add("Conv2D_dil", lambda: layers.Conv2D(3, 3, padding="same", dilation_rate=2), IMAGE)
add("Conv2D_groups", lambda: layers.Conv2D(4, 3, groups=2), IMAGE)
add("Conv3D", lambda: layers.Conv3D(3, 3, 2, "same"), VOLUME)
add("Depthwise_m2", lambda: layers.DepthwiseConv2D(3, 2, "same", depth_multiplier=2), IMAGE)
add("Depthwise_dil", lambda: layers.DepthwiseConv2D(3, padding="same", dilation_rate=2), IMAGE)
add("Separable2D", lambda: layers.SeparableConv2D(3, 3, padding="same"), IMAGE)
add("Separable1D", lambda: layers.SeparableConv1D(3, 3, 2, padding="same"))
add("ConvT1D", lambda: layers.Conv1DTranspose(3, 3, 2, "same"))
add("ConvT2D_same", lambda: layers.Conv2DTranspose(3, 3, 2, "same"), IMAGE)
add("ConvT2D_valid", lambda: layers.Conv2DTranspose(3, 3, 2), IMAGE)
add("ConvT2D_k2s3", lambda: layers.Conv2DTranspose(3, 2, 3, "same"), IMAGE)
add("ConvT2D_k1s2_valid", lambda: layers.Conv2DTranspose(3, 1, 2), IMAGE)
add("ConvT2D_dil", lambda: layers.Conv2DTranspose(3, 3, padding="same", dilation_rate=2), IMAGE)
add("ConvT2D_outpad", lambda: layers.Conv2DTranspose(3, 3, 2, "same", output_padding=0), IMAGE)
add("ConvT3D", lambda: layers.Conv3DTranspose(2, 3, 2, "same"), VOLUME)
add("MaxPool_same", lambda: layers.MaxPooling2D(3, 2, "same"), IMAGE)
add("AvgPool_same", lambda: layers.AveragePooling2D(3, 2, "same"), IMAGE)
add("AvgPool1D_same", lambda: layers.AveragePooling1D(4, 3, "same"))
add("AvgPool3D_same", lambda: layers.AveragePooling3D(2, 2, "same"), VOLUME)
add("MaxPool3D", lambda: layers.MaxPooling3D(2, 2, "same"), VOLUME)
add("GAP", layers.GlobalAveragePooling2D, IMAGE)
add("GMP", layers.GlobalMaxPooling2D, IMAGE)
add("Pad_MaxPool", lambda: lambda x: layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x)), IMAGE)
add("Pad_AvgPool", lambda: lambda x: layers.AveragePooling2D(3, 2)(layers.ZeroPadding2D(1)(x)), IMAGE)
for m in ["bilinear", "nearest", "bicubic", "area", "lanczos3"]:
    add("Resize_up_" + m, lambda m=m: layers.Resizing(13, 17, interpolation=m), IMAGE)
    add("Resize_down_" + m, lambda m=m: layers.Resizing(6, 4, interpolation=m), IMAGE)
add("Resize_antialias", lambda: layers.Resizing(4, 4, antialias=True), IMAGE)
for m in ["nearest", "bilinear", "bicubic"]:
    add("UpSampling_" + m, lambda m=m: layers.UpSampling2D(2, interpolation=m), IMAGE)
add("UpSampling1D", layers.UpSampling1D)
add("Cropping", lambda: layers.Cropping2D(((1, 2), (0, 3))), IMAGE)
add("CenterCrop", lambda: layers.CenterCrop(4, 5), IMAGE)
add("Rescaling", lambda: layers.Rescaling(1 / 127.5, -1), IMAGE)
add("Normalization", lambda: layers.Normalization(mean=1.0, variance=4.0, axis=None))
add("RandomFlip", layers.RandomFlip, IMAGE)
add("RandomRotation", lambda: layers.RandomRotation(0.2), IMAGE)
add("Dropout", lambda: layers.Dropout(0.5))
add("Embedding", lambda: layers.Embedding(10, 4), (7,), "ids")
for n, f in {
    "LSTM": lambda: layers.LSTM(5),
    "GRU": lambda: layers.GRU(5),
    "BiLSTM": lambda: layers.Bidirectional(layers.LSTM(5, return_sequences=True)),
    "GAP": layers.GlobalAveragePooling1D,
    "MHA": self_attention,
}.items():
    add("EmbMask_" + n, lambda f=f: lambda x: f()(layers.Embedding(10, 4, mask_zero=True)(x)), (7,), "ids")
add("Masking_LSTM", lambda: lambda x: layers.LSTM(5)(layers.Masking()(x)), SEQUENCE, "padded")
add("TimeDistributed", lambda: layers.TimeDistributed(layers.Dense(3)))
add("TimeDistributed_conv", lambda: layers.TimeDistributed(layers.Conv2D(2, 3)), VOLUME)
add("Permute_Flatten", lambda: lambda x: layers.Flatten()(layers.Permute((2, 1))(x)))
add("Dot_norm", lambda: lambda x: layers.Dot(2, normalize=True)([x, x]))
add("CategoryEncoding", lambda: layers.CategoryEncoding(10, "multi_hot"), (7,), "ids")
add("Discretization", lambda: layers.Discretization([-1.0, 0.0, 1.0]), SEQUENCE, "halves")
add("Hashing", lambda: layers.Hashing(5), (7,), "ids")
add("IntegerLookup", lambda: layers.IntegerLookup(vocabulary=[2, 5, 7]), (7,), "ids")
# The other preprocessing layers. Left out: augmentations, which do nothing at inference, and Equalization, which
# Keras itself cannot put in a functional model.
add("IntegerLookup_multi_hot", lambda: layers.IntegerLookup(vocabulary=[2, 5, 7], output_mode="multi_hot"), (7,), "ids")
add("IntegerLookup_2_oov", lambda: layers.IntegerLookup(vocabulary=[2, 5, 7], num_oov_indices=2), (7,), "ids")
add("HashedCrossing", lambda: lambda x: layers.HashedCrossing(5)((x, x * 2)), (1,), "ids")
add("Hashing_text", lambda: layers.Hashing(5), (7,), "words")
add("StringLookup", lambda: layers.StringLookup(vocabulary=WORDS[:3]), (7,), "words")
add("StringLookup_2_oov", lambda: layers.StringLookup(vocabulary=WORDS[:3], num_oov_indices=2), (7,), "words")
for m, options in {"int": {"output_sequence_length": 6}, "multi_hot": {}, "tf_idf": {"idf_weights": [1, 2, 3]}}.items():
    make = functools.partial(layers.TextVectorization, vocabulary=WORDS[:3], output_mode=m, **options)
    add("TextVectorization_" + m, make, (1,), "sentences")
add("MelSpectrogram", lambda: layers.MelSpectrogram(64, 32, num_mel_bins=8), (256,))
add("STFTSpectrogram", lambda: layers.STFTSpectrogram(frame_length=64, frame_step=32, window=None), (256, 1))
add("AutoContrast", layers.AutoContrast, (8, 8, 3), "pixels")
add("CLAHE", lambda: layers.ContrastLimitedAdaptiveHistogramEqualization(tile_grid_size=(2, 2)), (8, 8, 3), "pixels")
for n, f in {
    "round": ops.round,
    "mod": lambda x: ops.mod(x, 2.0),
    "floordiv": lambda x: ops.floor_divide(x, 2.0),
    "imod": lambda x: ops.mod(ops.cast(x, "int32"), 3),
    "ifloordiv": lambda x: ops.floor_divide(ops.cast(x, "int32"), 3),
    "argmax_tie": lambda x: ops.argmax(ops.round(x / 3), -1),
    "topk_tie": lambda x: ops.top_k(ops.round(x / 3), 3),
    "cumsum": lambda x: ops.cumsum(x, 1),
    "sign": ops.sign,
    "sort": ops.sort,
    "atan2": lambda x: ops.arctan2(x, ops.flip(x, 1)),
    "divnonan": lambda x: ops.divide_no_nan(x, ops.flip(x, 1)),
    "logsumexp": lambda x: ops.logsumexp(x * 50, -1),
}.items():
    add("op_" + n, lambda f=f: f, SEQUENCE, "halves")


def sample(shape: tuple[int, ...], values: str, rng: np.random.Generator) -> np.ndarray:
    """Three rows. Padding comes at the end, at the start and in the middle, and halves give ties."""
    if values in ("words", "sentences"):
        words = rng.choice(WORDS, (3, *shape, 4 if values == "sentences" else 1))
        return np.array([" ".join(text) for text in words.reshape(-1, words.shape[-1])], object).reshape(3, *shape)
    if values == "pixels":
        return rng.integers(20, 230, (3, *shape)).astype(np.float32)
    x = rng.integers(1, 10, (3, *shape), np.int32) if values == "ids" else rng.standard_normal((3, *shape), np.float32)
    if values in ("ids", "padded"):
        x[0, 4:] = x[1, :2] = x[2, 3:4] = 0
    if values == "halves":
        return np.round(x * 4) / 2
    return {"wide": x * 4, "offset": x + 1000}.get(values, x)


def build(name: str) -> tuple[keras.Model, np.ndarray]:
    """The model, with a dynamic batch and the input `x`, and a sample of that input."""
    make, shape, values = CASES[name]
    keras.backend.clear_session()
    rng = np.random.default_rng(0)
    data = sample(shape, values, rng)
    x = keras.Input(shape, dtype="string" if data.dtype == object else data.dtype.name, name="x")
    model = keras.Model(x, make()(x))
    for weight in model.weights:
        if "float" in weight.dtype:
            positive = "variance" in weight.name
            weight.assign(rng.uniform(0.5, 2, weight.shape) if positive else rng.normal(0, 0.4, weight.shape))
    return model, data


def parts(name: str) -> list[keras.Layer]:
    """The layers that a case uses."""
    found = build(name)[0].layers
    return [inner for layer in found for inner in (layer, getattr(layer, "layer", layer))]
