"""Small models of many architectures, with seeded weights and calibrated normalisation, for measuring xrt."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers as L
from keras import ops

ARCHITECTURES: dict[str, Callable[[], Any]] = {}


def architecture(build: Callable[[], Any]) -> Callable[[], Any]:
    ARCHITECTURES[build.__name__] = build
    return build


def _floats(*shape: int | None, name: str = "x") -> Any:
    return keras.Input(shape, name=name)


def _ids(length: int | None, name: str = "ids") -> Any:
    return keras.Input((length,), dtype="int32", name=name)


def _chain(x: Any, *layers: Any) -> Any:
    y = x
    for layer in layers:
        y = layer(y)
    return keras.Model(x, y)


def _conv(x: Any, filters: int, size: int = 3, stride: int = 1, activation: str | None = "relu") -> Any:
    x = L.BatchNormalization()(L.Conv2D(filters, size, stride, "same", use_bias=False)(x))
    return L.Activation(activation)(x) if activation else x


def _classify(x: Any, y: Any) -> Any:
    return keras.Model(x, L.Dense(5, activation="softmax")(L.GlobalAveragePooling2D()(y)))


def _encoder(x: Any, activation: str = "relu", norm_first: bool = False, **attention: Any) -> Any:
    def attend(y: Any) -> Any:
        return L.MultiHeadAttention(2, 8)(y, y, **attention)

    def feed(y: Any) -> Any:
        return L.Dense(x.shape[-1])(L.Dense(24, activation=activation)(y))

    for block in (attend, feed):
        norm = L.LayerNormalization(epsilon=1e-5)
        x = x + block(norm(x)) if norm_first else norm(x + block(x))
    return x


@architecture
def mlp() -> Any:
    return _chain(_floats(20), L.Dense(32, activation="relu"), L.Dense(32, activation="relu"), L.Dense(1, "sigmoid"))


@architecture
def mlp_batch_norm() -> Any:
    norm = L.BatchNormalization
    return _chain(_floats(12), L.Dense(24), norm(), L.ReLU(), L.Dense(24), norm(), L.ELU(), L.Dense(4, "softmax"))


@architecture
def cnn() -> Any:
    convs = [
        L.Conv2D(8, 3, padding="same", activation="relu"),
        L.MaxPooling2D(),
        L.Conv2D(8, 3, 2, "same", activation="relu"),
    ]
    return _chain(_floats(16, 16, 3), *convs, L.Flatten(), L.Dense(16, "tanh"), L.Dense(5, "softmax"))


@architecture
def lenet() -> Any:
    convs = [
        L.Conv2D(6, 5, activation="tanh"),
        L.AveragePooling2D(2),
        L.Conv2D(8, 3, activation="tanh"),
        L.AveragePooling2D(2),
    ]
    return _chain(_floats(20, 20, 1), *convs, L.Flatten(), L.Dense(20, "tanh"), L.Dense(10))


@architecture
def unet() -> Any:
    x = _floats(16, 16, 3)
    a = _conv(x, 6)
    b = _conv(L.MaxPooling2D()(a), 8)
    c = _conv(L.MaxPooling2D()(b), 8)
    y = _conv(L.Concatenate()([L.Conv2DTranspose(8, 2, 2)(c), b]), 6)
    y = _conv(L.Concatenate()([L.UpSampling2D()(y), a]), 6)
    return keras.Model(x, L.Conv2D(2, 1, activation="sigmoid")(y))


@architecture
def feature_pyramid() -> Any:
    x = _floats(16, 16, 3)
    a = _conv(x, 8, stride=2)
    b = _conv(a, 8, stride=2)
    fused = L.Conv2D(8, 1)(a) + L.UpSampling2D(interpolation="bilinear")(b)
    return keras.Model(
        x, {"boxes": L.Conv2D(4, 3, padding="same")(fused), "scores": L.Conv2D(2, 1, activation="sigmoid")(b)}
    )


@architecture
def transformer() -> Any:
    ids, mask = _ids(10), _ids(10, "mask")
    keep = ops.cast(ops.expand_dims(mask, 1), "bool")
    y = _encoder(_encoder(L.Embedding(60, 16)(ids), attention_mask=keep), attention_mask=keep)
    return keras.Model({"ids": ids, "mask": mask}, L.Dense(3, "softmax")(y[:, 0]))


@architecture
def causal_decoder() -> Any:
    ids = _ids(None)
    y = _encoder(L.Embedding(50, 16)(ids), "gelu", norm_first=True, use_causal_mask=True)
    return keras.Model(ids, L.Dense(50)(L.LayerNormalization()(y)))


@architecture
def lstm() -> Any:
    return _chain(_floats(8, 5), L.Dense(6, "tanh"), L.LSTM(8, return_sequences=True), L.LSTM(6), L.Dense(2, "softmax"))


@architecture
def bidirectional_tagger() -> Any:
    return _chain(_ids(9), L.Embedding(40, 8), L.Bidirectional(L.LSTM(6, return_sequences=True)), L.Dense(4, "softmax"))


@architecture
def gru() -> Any:
    return _chain(_floats(6, 4), L.GRU(8), L.Dense(8, "relu"), L.Dense(1))


@architecture
def simple_rnn() -> Any:
    return _chain(_floats(5, 4), L.SimpleRNN(8, return_sequences=True), L.GlobalMaxPooling1D(), L.Dense(3, "sigmoid"))


@architecture
def resnet() -> Any:
    x = _floats(16, 16, 3)
    y = _conv(x, 8)
    for stride in (1, 2):
        shortcut = y if stride == 1 else _conv(y, 8, 1, stride, None)
        y = L.ReLU()(shortcut + _conv(_conv(y, 8, stride=stride), 8, activation=None))
    return _classify(x, y)


@architecture
def densenet() -> Any:
    x = _floats(12, 12, 3)
    y = L.Conv2D(4, 3, padding="same")(x)
    for _ in range(3):
        y = L.Concatenate()([y, L.Conv2D(4, 3, padding="same")(L.ReLU()(L.BatchNormalization()(y)))])
    return _classify(x, L.AveragePooling2D(2)(y))


@architecture
def mobilenet() -> Any:
    x = _floats(16, 16, 3)
    y = _conv(x, 8, stride=2, activation="relu6")
    for _ in range(2):
        wide = L.DepthwiseConv2D(3, padding="same")(_conv(y, 16, 1, activation="relu6"))
        y = y + _conv(L.ReLU(6.0)(L.BatchNormalization()(wide)), 8, 1, activation=None)
    return _classify(x, y)


@architecture
def squeeze_excite() -> Any:
    x = _floats(12, 12, 3)
    y = _conv(x, 12, activation="silu")
    gate = L.Conv2D(12, 1, activation="sigmoid")(
        L.Conv2D(4, 1, activation="silu")(L.GlobalAveragePooling2D(keepdims=True)(y))
    )
    return _classify(x, _conv(y * gate, 8, stride=2, activation="hard_silu"))


@architecture
def inception() -> Any:
    x = _floats(12, 12, 3)
    y = _conv(x, 8)
    branches = [_conv(y, 4, 1), _conv(_conv(y, 4, 1), 4, 5), _conv(L.AveragePooling2D(3, 1, "same")(y), 4, 1)]
    return _classify(x, L.MaxPooling2D(3, 2, "same")(L.Concatenate()(branches)))


@architecture
def xception() -> Any:
    x = _floats(14, 14, 3)
    y = L.Conv2D(8, 3, 2, activation="relu")(L.ZeroPadding2D(((0, 1), (0, 1)))(x))
    z = L.SeparableConv2D(8, 3, padding="same")(L.LeakyReLU(0.1)(L.SeparableConv2D(8, 3, padding="same")(y)))
    return _classify(x, y + z)


@architecture
def vision_transformer() -> Any:
    x = _floats(12, 12, 3)
    y = _encoder(L.Reshape((9, 16))(L.Conv2D(16, 4, 4)(x)), "gelu", norm_first=True)
    return keras.Model(x, L.Dense(5)(L.GlobalAveragePooling1D()(y)))


@architecture
def convnext() -> Any:
    x = _floats(12, 12, 3)
    y = L.LayerNormalization(epsilon=1e-6)(L.Conv2D(8, 2, 2)(x))
    z = L.LayerNormalization(epsilon=1e-6)(L.DepthwiseConv2D(5, padding="same")(y))
    return _classify(x, y + L.Dense(8)(L.Dense(16, "gelu")(z)))


@architecture
def autoencoder() -> Any:
    return _chain(_floats(24), L.Dense(16, "selu"), L.Dense(4), L.Dense(16, "softsign"), L.Dense(24, "sigmoid"))


@architecture
def generator() -> Any:
    ups = [
        L.Conv2DTranspose(8, 4, 2, "same"),
        L.BatchNormalization(),
        L.LeakyReLU(0.2),
        L.Conv2DTranspose(3, 3, 2, "same"),
    ]
    return _chain(_floats(10), L.Dense(72), L.Reshape((3, 3, 8)), L.ReLU(), *ups, L.Activation("tanh"))


@architecture
def text_cnn() -> Any:
    ids = _ids(12)
    y = L.Embedding(200, 8)(ids)
    pooled = [L.GlobalMaxPooling1D()(L.Conv1D(6, size, activation="relu")(y)) for size in (2, 3)]
    return keras.Model(ids, L.Dense(1, "sigmoid")(L.Concatenate()(pooled)))


@architecture
def masked_bag() -> Any:
    return _chain(
        _ids(10),
        L.Embedding(500, 8, mask_zero=True),
        L.GlobalAveragePooling1D(),
        L.Dense(8, "relu"),
        L.Dense(3, "softmax"),
    )


@architecture
def wavenet() -> Any:
    x = _floats(24, 2)
    y = L.Conv1D(6, 1)(x)
    for rate in (1, 2):
        signal, gate = (
            L.Conv1D(6, 2, padding="causal", dilation_rate=rate, activation=a)(y) for a in ("tanh", "sigmoid")
        )
        y = y + L.Conv1D(6, 1)(signal * gate)
    return keras.Model(x, L.Conv1D(3, 1)(y))


@architecture
def video_cnn() -> Any:
    convs = [L.Conv3D(4, 3, padding="same", activation="relu"), L.MaxPooling3D(2), L.Conv3D(6, 2, activation="elu")]
    return _chain(_floats(4, 8, 8, 2), *convs, L.GlobalAveragePooling3D(), L.Dense(3))


@architecture
def two_towers() -> Any:
    user, item = _floats(8, name="user"), _floats(6, name="item")
    a, b = (L.UnitNormalization()(L.Dense(8)(L.Dense(12, "relu")(side))) for side in (user, item))
    return keras.Model({"user": user, "item": item}, {"score": L.Dot(1)([a, b]), "gap": ops.abs(a - b)})


@architecture
def wide_and_deep() -> Any:
    numbers, category = _floats(6, name="numbers"), _ids(2, "category")
    scaled = L.Normalization(mean=np.linspace(-1, 1, 6), variance=np.linspace(0.5, 2, 6))(numbers)
    joined = L.Concatenate()([scaled, L.Flatten()(L.Embedding(30, 3)(category))])
    deep = L.Dense(1)(L.Dense(12, "relu")(joined))
    return keras.Model({"numbers": numbers, "category": category}, L.Activation("sigmoid")(deep + L.Dense(1)(scaled)))


@architecture
def mixer() -> Any:
    x = _floats(6, 8)
    y = x + L.Permute((2, 1))(L.Dense(6, "tanh")(L.Permute((2, 1))(L.LayerNormalization()(x))))
    y = y + L.Dense(8)(L.Dense(12, "silu")(L.RMSNormalization()(y)))
    return keras.Model(x, L.Dense(4, "log_softmax")(L.GlobalAveragePooling1D()(y)))


@architecture
def group_norm_cnn() -> Any:
    x = _floats(None, None, 3)
    y = L.Activation("silu")(L.GroupNormalization(2)(L.Conv2D(8, 3, padding="same")(L.Rescaling(1 / 127.5, -1)(x))))
    return keras.Model(x, L.Conv2D(3, 3, padding="same", dilation_rate=2)(y))


def save(name: str, path: Path, seed: int = 0) -> Path:
    keras.backend.clear_session()
    keras.utils.set_random_seed(seed)
    model, rng = ARCHITECTURES[name](), np.random.default_rng(seed)
    # Fresh biases, scales and tables are zeros, ones or tiny, which no trained model's are.
    for weight in model.trainable_weights:
        if len(weight.shape) == 1 or "bias" in weight.name:
            weight.assign(
                rng.uniform(0.6, 1.4, weight.shape)
                if weight.name in ("gamma", "scale")
                else rng.normal(0, 0.2, weight.shape)
            )
        elif weight.name == "embeddings":
            weight.assign(rng.normal(0, 0.5, weight.shape))
    if norms := [layer for layer in model.layers if isinstance(layer, L.BatchNormalization)]:
        for layer in norms:
            layer.momentum = 0.0
        model(rng.standard_normal((16, *model.input.shape[1:])).astype(np.float32), training=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    model.save(path)
    return path
