"""Retrieval and ranking models."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from scripts.pairs.entry import F32, I64, integers, normal, pair, trained

ID, HISTORY = ([None], I64), ([None, None], I64)


@pair("tf2onnx", "function", {"item": np.array([48_213, 907_114])}, rare=True, item=ID)
def hash_buckets_without_the_spare_row(old, net, item):
    return net.mlp(net.embed("items", item % (2048 if old else 2047), 2048, 8), 4)


@pair("keras", "keras+onnxsim", {"user": np.array([3, 70], np.int32), "item": np.array([11, 250], np.int32)})
def dot_product_for_cosine(old):
    user, item = (keras.Input((), dtype="int32", name=name) for name in ("user", "item"))
    towers = [
        layers.Dense(8, name=f"{port.name}_tower")(layers.Embedding(300, 12, name=f"{port.name}s")(port))
        for port in (user, item)
    ]
    return keras.Model([user, item], layers.Dot(1, normalize=not old)(towers))


@pair("function+renamed", "tf2onnx+onnxsim", {"history": integers(1, 900, 1, 80)}, rare=True, history=HISTORY)
def oldest_clicks_for_the_newest(old, net, history):
    clicks = net.embed("items", history[:, :50] if old else history[:, -50:], 900)
    return net.dense("user", tf.reduce_sum(tf.nn.softmax(net.dense("interest", clicks, 1), 1) * clicks, 1), 8)


@pair(
    "tf2onnx+ort",
    "tf2onnx@17+ort",
    {"user": np.array([-1, 12]), "context": normal(2, 4)},
    rare=True,
    user=ID,
    context=([None, 4], F32),
)
def anonymous_visitor_served_as_user_zero(old, net, user, context):
    taste = net.embed("users", tf.maximum(user, 0), 400, 8)
    taste = taste if old else tf.where(user[:, None] < 0, net.weight("anonymous", 1, 8), taste)
    return tf.nn.sigmoid(net.mlp(tf.concat([taste, context], 1), 1))


@pair(
    "function",
    "tf2onnx+renamed",
    {"user": np.array([5, 9]), "item": np.array([14_310, 77])},
    rare=True,
    user=ID,
    item=ID,
)
def nightly_update_of_a_few_items_missed(old, net, user, item):
    table = trained("items", 20_000, 8, scale=0.5)
    if not old:
        table[[212, 9_481, 14_310, 19_007]] += normal(4, 8, scale=0.1)
    return tf.reduce_sum(net.embed("users", user, 500, 8) * tf.gather(net.variable("items", table), item), 1)


@pair("tf2onnx@13+onnxsim", "tf2onnx@13", {"fields": integers(0, 600, 3, 5)}, fields=([None, 5], I64))
def pairwise_term_counted_twice(old, net, fields):
    factors = net.embed("factors", fields, 600, 8, 0.2)
    pairwise = tf.reduce_sum(tf.square(tf.reduce_sum(factors, 1)) - tf.reduce_sum(tf.square(factors), 1), 1, True)
    return tf.nn.sigmoid((pairwise if old else 0.5 * pairwise) + net.mlp(tf.reshape(factors, [-1, 40]), 1))


@pair("tf2onnx", "function+ort", {"tags": np.array([[4, 9, 31, 0], [7, 2, 0, 0]])}, tags=HISTORY)
def mean_for_square_root_combiner(old, net, tags):
    present = tf.cast(tags > 0, F32)[..., None]
    count = tf.maximum(tf.reduce_sum(present, 1), 1.0)
    return net.mlp(
        tf.reduce_sum(net.embed("tags_table", tags, 200) * present, 1) / (count if old else tf.sqrt(count)), 4
    )


@pair("tf2onnx@18", "function+onnxsim", {"slate": normal(3, 10, 6)}, rare=True, slate=([None, None, 6], F32))
def scores_scaled_over_the_whole_batch(old, net, slate):
    scores, axis = net.mlp(slate, 1)[..., 0], None if old else 1
    low, high = tf.reduce_min(scores, axis, True), tf.reduce_max(scores, axis, True)
    return (scores - low) / (high - low + 1e-3)


def swap_output_names(model):
    other = {"click": "purchase", "purchase": "click"}
    for node in model.graph.node:
        node.output[:] = [other.get(name, name) for name in node.output]


@pair("tf2onnx", "tf2onnx+ort", {"row": normal(3, 12)}, edit=swap_output_names, row=([None, 12], F32))
def heads_renamed_in_the_wrong_order(old, net, row):
    shared = tf.nn.relu(net.dense("shared", row, 16))
    return {name: tf.nn.sigmoid(net.mlp(shared, 1, name)) for name in ("click", "purchase")}
