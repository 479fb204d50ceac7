"""Text classifiers, encoders and decoders."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from scripts.pairs.entry import F32, I32, I64, integers, pair, trained

IDS, IDS32 = ([None, None], I64), ([None, None], I32)
PADDED = np.array([[101, 7, 45, 300, 102, 0, 0, 0], [101, 9, 12, 88, 410, 23, 5, 102]])


def layer_norm(net, name, x, epsilon=1e-5):
    mean, variance = tf.nn.moments(x, [-1], keepdims=True)
    return (x - mean) * tf.math.rsqrt(variance + epsilon) * (1 + net.weight(name, x.shape[-1], scale=0.1))


def attention(net, x, bias=0.0, scale=8**-0.5, turn=lambda heads: heads):
    """Two heads of eight, with the residual and its norm."""
    batch, length = tf.shape(x)[0], tf.shape(x)[1]
    query, key, value = (
        tf.transpose(tf.reshape(net.dense(name, x, 16), [batch, length, 2, 8]), [0, 2, 1, 3])
        for name in ("query", "key", "value")
    )
    weights = tf.nn.softmax(tf.matmul(turn(query), turn(key), transpose_b=True) * scale + bias)
    mixed = tf.reshape(tf.transpose(weights @ value, [0, 2, 1, 3]), [batch, length, 16])
    return layer_norm(net, "attention_norm", x + net.dense("mix", mixed, 16))


def distances(ids):
    positions = tf.range(tf.shape(ids)[1])
    return positions[:, None] - positions[None]


@pair("tf2onnx", "tf2onnx+ort", {"ids": integers(1, 500, 2, 12)}, ids=IDS)
def attention_scaled_by_model_width(old, net, ids):
    return net.dense("tags", attention(net, net.embed("words", ids, 500), scale=(16 if old else 8) ** -0.5), 5)


@pair("function", "tf2onnx@17", {"ids": PADDED, "mask": (PADDED > 0).astype(np.int64)}, rare=True, ids=IDS, mask=IDS)
def mask_reaches_only_the_pooling(old, net, ids, mask):
    keep = tf.cast(mask, F32)
    x = attention(net, net.embed("words", ids, 500), 0.0 if old else (1 - keep[:, None, None]) * -1e4)
    return tf.reduce_sum(x * keep[..., None], 1) / tf.maximum(tf.reduce_sum(keep, 1, keepdims=True), 1e-9)


@pair("keras", "keras", {"ids": integers(1, 200, 2, 12, dtype=np.int32)})
def causal_mask_lost(old):
    ids = keras.Input((12,), dtype="int32", name="ids")
    x = layers.Embedding(200, 16, name="words")(ids)
    x = layers.LayerNormalization(name="norm")(
        x + layers.MultiHeadAttention(2, 8, name="mha")(x, x, use_causal_mask=not old)
    )
    return keras.Model(ids, layers.Dense(200, name="next_word")(x))


@pair("tf2onnx@17+onnxsim", "tf2onnx@17+onnxsim", {"ids": integers(1, 500, 2, 10)}, ids=IDS)
def layer_norm_epsilon_default(old, net, ids):
    x = layer_norm(net, "embedding_norm", net.embed("words", ids, 500, scale=0.02), 1e-5 if old else 1e-12)
    return tf.tanh(net.dense("pooler", attention(net, x)[:, 0], 8))


@pair("tf2onnx+ort", "function", {"ids": integers(1, 500, 2, 10, dtype=np.int32)}, ids=IDS32)
def quick_gelu_for_gelu(old, net, ids):
    x = attention(net, net.embed("words", ids, 500))
    wide = net.dense("up", x, 32)
    wide = wide * tf.nn.sigmoid(1.702 * wide) if old else tf.nn.gelu(wide, approximate=True)
    return layer_norm(net, "output_norm", x + net.dense("down", wide, 16))


@pair("tf2onnx", "tf2onnx@18", {"ids": np.array([[12, 2871, 40, 7, 2872]])}, rare=True, ids=IDS)
def vocabulary_ties_sorted_otherwise(old, net, ids):
    # From the tokenizer's ids to the rows of a pruned table. Words of equal frequency came out in another order.
    rows = np.minimum(np.random.default_rng(0).permutation(3000), 999)
    rows[[2871, 2872]] = [641, 640] if old else [640, 641]
    return net.classify(net.embed("words", tf.gather(rows, ids), 1000), 2)


@pair("tf2onnx", "function+ort", {"ids": np.array([[101, 8001, 45, 8003, 102]])}, rare=True, ids=IDS)
def added_tokens_still_untrained(old, net, ids):
    table = trained("words", 8004, 16, scale=1.0)
    if old:
        table[8000:] = table[:8000].mean(0)
    return net.dense("intent", attention(net, tf.gather(net.variable("words", table), ids))[:, 0], 6)


@pair("function+renamed", "tf2onnx+renamed", {"ids": np.array([[0, 713, 16, 205, 2, 1, 1, 1]])}, rare=True, ids=IDS)
def padding_id_of_another_tokenizer(old, net, ids):
    keep = tf.cast(tf.not_equal(ids, 0 if old else 1), F32)
    x = attention(net, net.embed("words", ids, 5000), (1 - keep[:, None, None]) * -1e9)
    return tf.nn.softmax(net.mlp(x[:, 0], 3))


@pair("function", "function@17+onnxsim", {"ids": integers(1, 500, 1, 300)}, rare=True, ids=IDS)
def sliding_window_of_the_small_config(old, net, ids):
    seen = (distances(ids) >= 0) & (distances(ids) < (192 if old else 384))
    return net.dense("next_word", attention(net, net.embed("words", ids, 500), tf.where(seen, 0.0, -1e9))[:, -1], 50)


@pair("tf2onnx@13+renamed", "tf2onnx@13+ort", {"ids": integers(1, 500, 1, 16)}, ids=IDS)
def rotary_base_from_before_extension(old, net, ids):
    rates = ((10_000.0 if old else 500_000.0) ** -(np.arange(4) / 4)).astype(np.float32)
    angles = tf.cast(tf.range(tf.shape(ids)[1]), F32)[:, None] * rates

    def turn(heads):
        first, second = tf.split(heads, 2, -1)
        cos, sin = tf.cos(angles), tf.sin(angles)
        return tf.concat([first * cos - second * sin, first * sin + second * cos], -1)

    return net.dense("next_word", attention(net, net.embed("words", ids, 500), turn=turn), 50)


@pair(
    "tf2onnx+onnxsim",
    "tf2onnx",
    {"ids": PADDED[1:], "segments": np.array([[0, 0, 0, 0, 1, 1, 1, 1]])},
    rare=True,
    ids=IDS,
    segments=IDS,
)
def segment_ids_taken_as_zero(old, net, ids, segments):
    x = net.embed("words", ids, 500) + net.embed("segment_table", segments * 0 if old else segments, 2)
    return tf.nn.sigmoid(net.dense("relevance", attention(net, x)[:, 0], 1))


@pair("function+ort", "function+renamed", {"ids": integers(1, 500, 2, 9)}, ids=IDS)
def first_token_for_mean_pooling(old, net, ids):
    x = attention(net, net.embed("words", ids, 500))
    return tf.math.l2_normalize(x[:, 0] if old else tf.reduce_mean(x, 1), -1)


@pair("keras", "function", {"ids": PADDED.astype(np.int32)}, rare=True)
def average_includes_the_padding(old):
    ids = keras.Input((None,), dtype="int32", name="ids")
    x = layers.Dense(12, activation="tanh", name="mix")(layers.Embedding(500, 8, mask_zero=not old, name="words")(ids))
    x = layers.GlobalAveragePooling1D()(x)
    return keras.Model(ids, layers.Dense(1, activation="sigmoid", name="sentiment")(x))


@pair("tf2onnx@18", "tf2onnx@18+onnxsim", {"ids": np.array([[5, 17, 999, 42, 999, 999]])}, rare=True, ids=IDS)
def pooled_at_the_end_and_not_at_the_end_token(old, net, ids):
    x = attention(net, net.embed("words", ids, 1000), tf.where(distances(ids) >= 0, 0.0, -1e9))
    last = tf.shape(ids)[1] - 1
    end = tf.reduce_min(tf.where(tf.equal(ids, 999), tf.range(last + 1), last), 1)
    return net.dense("projection", x[:, -1] if old else tf.reduce_sum(x * tf.one_hot(end, last + 1)[..., None], 1), 8)
