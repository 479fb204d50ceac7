"""Image classifiers, detectors, segmenters and upscalers."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from scripts.pairs.entry import F32, U8, floats, integers, normal, pair, parsed, set_attribute, trained

IMAGES, BYTES = ([None, None, None, 3], F32), ([None, None, None, 3], U8)


def photo(height=32, width=32, dtype=np.float32):
    return integers(0, 256, 2, height, width, 3, dtype=dtype)


def small_cnn(scale=1 / 255, offset=0.0, epsilon=1e-3, norm="norm", head="head"):
    image = keras.Input((32, 32, 3), name="image")
    x = layers.Conv2D(8, 3, padding="same", name="stem")(layers.Rescaling(scale, offset)(image))
    x = layers.MaxPooling2D()(layers.ReLU()(layers.BatchNormalization(epsilon=epsilon, name=norm)(x)))
    x = layers.Add()([x, layers.Conv2D(8, 3, padding="same", activation="relu", name="block")(x)])
    x = layers.Dropout(0.2)(layers.GlobalAveragePooling2D()(x))
    return keras.Model(image, layers.Dense(5, activation="softmax", name=head)(x))


@pair("keras", "keras", {"image": photo()})
def head_from_before_fine_tuning(old):
    return small_cnn(head="pretrained_head" if old else "head")


@pair("function", "tf2onnx+onnxsim", {"image": photo()})
def pixels_scaled_to_unit_range(old):
    return small_cnn() if old else small_cnn(1 / 127.5, -1.0)


@pair("tf2onnx+ort", "tf2onnx+ort", {"image": photo()})
def batch_norm_epsilon_of_a_port(old):
    return small_cnn(epsilon=1e-5 if old else 1e-3)


@pair("keras+onnxsim", "function@17", {"image": photo()})
def batch_norm_from_before_recalibration(old):
    return small_cnn(norm="first_norm" if old else "norm")


@pair("tf2onnx", "function", {"image": photo(40, 48, np.uint8)}, image=BYTES)
def channels_left_in_rgb_order(old, net, image):
    x = tf.cast(image, F32)
    return net.classify(((x if old else x[..., ::-1]) - [103.939, 116.779, 123.68]) / 58.0)


@pair("tf2onnx@13", "tf2onnx@13", {"image": photo(50, 70) / 255}, image=IMAGES)
def resize_without_half_pixel_centres(old, net, image):
    x = tf.compat.v1.image.resize_bilinear(image, [24, 24], half_pixel_centers=not old)
    return tf.nn.sigmoid(net.conv("mask", tf.nn.relu(net.conv("stem", x, 8)), 1))


@pair("keras", "keras+ort", {"image": photo() / 127.5 - 1}, rare=True)
def relu6_exported_as_relu(old):
    image = keras.Input((32, 32, 3), name="image")
    x = layers.Conv2D(16, 3, strides=2, padding="same", name="stem")(image)
    x = layers.ReLU(6.0)(layers.BatchNormalization(name="stem_norm")(x))
    x = layers.BatchNormalization(name="depthwise_norm")(layers.DepthwiseConv2D(3, name="depthwise")(x))
    x = layers.Conv2D(8, 1, name="project")(layers.ReLU(None if old else 6.0)(x))
    return keras.Model(image, layers.Dense(4, name="head")(layers.GlobalAveragePooling2D()(x)))


@pair(
    "tf2onnx+renamed",
    "tf2onnx@17+renamed",
    {"image": photo(16, 16) / 255},
    edit=set_attribute("AveragePool", count_include_pad=1),
    image=([None, 16, 16, 3], F32),
)
def average_pool_counts_padding(old, net, image):
    x = tf.nn.relu(net.conv("stem", image, 8))
    return net.classify(tf.concat([net.conv("branch", x, 4), tf.nn.avg_pool2d(x, 3, 1, "SAME")], -1))


@pair("function", "function+onnxsim", {"image": photo(48, 64) / 255}, rare=True, image=IMAGES)
def pooled_area_baked_in(old, net, image):
    x = tf.nn.relu(net.conv("stem", image, 8, 2))
    area = 16.0 * 16.0 if old else tf.cast(tf.shape(x)[1] * tf.shape(x)[2], F32)
    gate = tf.nn.sigmoid(net.mlp(tf.reduce_sum(x, [1, 2]) / area, 8, "excite"))
    return net.classify(x * gate[:, None, None])


@pair("tf2onnx", "tf2onnx@18", {"image": photo(37, 45) / 255}, rare=True, image=IMAGES)
def centre_crop_rounds_up(old, net, image):
    top, left = ((tf.shape(image)[axis] - 24 + int(old)) // 2 for axis in (1, 2))
    x = tf.ensure_shape(image[:, top : top + 24, left : left + 24], [None, 24, 24, 3])
    return net.dense("landmarks", tf.reshape(tf.nn.relu(net.conv("stem", x, 4, 2)), [-1, 12 * 12 * 4]), 10)


@pair("function+ort", "function+renamed", {"deltas": normal(1, 9, 4, scale=3)}, rare=True, deltas=([None, 9, 4], F32))
def box_size_clamp_lost(old, net, deltas):
    centres = floats([[x, y] for x in (80, 160, 240) for y in (80, 160, 240)]) + deltas[..., :2] * 32
    sizes = 32 * tf.exp(deltas[..., 2:] if old else tf.minimum(deltas[..., 2:], np.log(1000 / 16)))
    return tf.concat([centres - sizes / 2, centres + sizes / 2], -1)


@pair(
    "tf2onnx",
    "tf2onnx",
    {"boxes": floats([[0.1, 0.1, 0.5, 0.5], [0.1, 0.24, 0.5, 0.64]]), "scores": floats([0.9, 0.8])},
    rare=True,
    boxes=([None, 4], F32),
    scores=([None], F32),
)
def suppression_overlap_changed(old, net, boxes, scores):
    low, high = boxes[:, :2], boxes[:, 2:]
    sides = tf.nn.relu(tf.minimum(high[:, None], high[None]) - tf.maximum(low[:, None], low[None]))
    shared, area = sides[..., 0] * sides[..., 1], tf.reduce_prod(tf.nn.relu(high - low), 1)
    overlap = shared / tf.maximum(area[:, None] + area[None] - shared, 1e-6)
    worst = tf.reduce_max(overlap * tf.cast(scores[:, None] > scores[None], F32), 0)
    return scores * tf.cast(worst <= (0.45 if old else 0.5), F32)


@pair(
    "tf2onnx+onnxsim", "function", {"image": np.zeros((1, 24, 24, 3), "f")}, rare=True, image=([None, 24, 24, 3], F32)
)
def blank_frame_guard_lost(old, net, image):
    mean, variance = tf.nn.moments(image, [1, 2, 3], keepdims=True)
    deviation = tf.sqrt(variance) if old else tf.maximum(tf.sqrt(variance), (24 * 24 * 3) ** -0.5)
    return net.classify((image - mean) / deviation)


@pair("keras", "function+ort", {"image": photo() / 255})
def decoder_upsamples_by_nearest(old):
    image = keras.Input((32, 32, 3), name="image")
    skip = layers.Conv2D(6, 3, padding="same", activation="relu", name="down")(image)
    x = layers.Conv2D(8, 3, padding="same", activation="relu", name="middle")(layers.MaxPooling2D()(skip))
    x = layers.Concatenate()([layers.UpSampling2D(interpolation="nearest" if old else "bilinear")(x), skip])
    return keras.Model(image, layers.Conv2D(3, 3, padding="same", activation="softmax", name="classes")(x))


@pair("onnx", "onnx+renamed", {"image": normal(1, 3, 12, 12)}, edit=set_attribute("DepthToSpace", mode="DCR"))
def pixel_shuffle_order(old):
    text = """upscaler (float[N, 3, H, W] image) => (float[N, 3, H2, W2] large) {
        stem = Conv <pads = [1, 1, 1, 1]> (image, w1)
        active = Relu(stem)
        planes = Conv <pads = [1, 1, 1, 1]> (active, w2)
        large = DepthToSpace <blocksize = 2, mode = "CRD"> (planes)
    }"""
    return parsed(text, w1=trained("w1", 8, 3, 3, 3, scale=0.2), w2=trained("w2", 12, 8, 3, 3, scale=0.1))


@pair("function@17", "tf2onnx+ort", {"image": photo(24, 40, np.uint8)}, rare=True, image=BYTES)
def letterbox_filled_with_black(old, net, image):
    height, width = tf.shape(image)[1], tf.shape(image)[2]
    side = tf.maximum(height, width)
    margins = [[0, 0], [0, side - height], [0, side - width], [0, 0]]
    return net.classify(tf.pad(tf.cast(image, F32), margins, constant_values=0.0 if old else 114.0) / 255)
