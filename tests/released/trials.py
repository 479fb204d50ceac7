"""Small checks that between them give many sorts of finding. Each returns a model and its options."""

import numpy as np

from tests.builders import saved_function, saved_onnx

ROWS = "g (float[N,4] x) => (float[N,4] y) "
W1, W2, OTHER1, OTHER2 = np.random.default_rng(0).normal(0, 0.5, (4, 4, 4)).astype(np.float32)
GAIN, SHIFT = np.float32([0.5, 1.5, -1, 2]), np.float32([0.1, -0.2, 0.3, 0])
TRIALS = {}


def trial(function):
    TRIALS[function.__name__] = function
    return function


def mlp(path, last="Sigmoid", w1=W1, w2=W2, middle="Relu"):
    body = f"{{ [a] a = MatMul(x, w1)\n [h] h = {middle}(a)\n [z] z = MatMul(h, w2)\n [out] y = {last}(z) }}"
    return saved_onnx(path, ROWS + body, w1=w1, w2=w2)


def against_mlp(folder, **changes):
    return mlp(folder / "source.onnx"), {"onnx": mlp(folder / "export.onnx", **changes)}


def against_tanh(folder, text, **weights):
    source = saved_onnx(folder / "source.onnx", ROWS + "{ y = Tanh(x) }")
    return source, {"onnx": saved_onnx(folder / "export.onnx", text, **weights)}


@trial
def lost_op(folder):
    return against_mlp(folder, last="Identity")


@trial
def other_op(folder):
    return against_mlp(folder, middle="Tanh")


@trial
def wrong_constant(folder):
    text = ROWS + "{ [scale] s = Mul(x, k)\n y = Tanh(s) }"
    source, export = (saved_onnx(folder / f"{k}.onnx", text, k=np.float32(k)) for k in (2, 3))
    return source, {"onnx": export}


@trial
def stale_weights(folder):
    return against_mlp(folder, w1=OTHER1, w2=OTHER2)


@trial
def rounded_weight(folder):
    return against_mlp(folder, w1=W1.astype(np.float16).astype(np.float32))


@trial
def nan_weight(folder):
    return against_tanh(folder, ROWS + "{ y = Mul(x, nans) }", nans=np.float32([1, np.nan, 2, 3]))


@trial
def unknown_op(folder):
    return against_tanh(folder, ROWS + "{ y = Frobnicate(x) }")


@trial
def other_output_type(folder):
    return against_tanh(folder, "g (float[N,4] x) => (double[N,4] y) { t = Tanh(x)\n y = Cast <to = 11> (t) }")


@trial
def fixed_batch(folder):
    return against_tanh(folder, "g (float[1,4] x) => (float[1,4] y) { y = Tanh(x) }")


@trial
def renamed_ports(folder):
    return against_tanh(folder, "g (float[N,4] a) => (float[N,4] b) { b = Tanh(a) }")


@trial
def tract_fault(folder):
    model = saved_onnx(folder / "m.onnx", ROWS + "{ d = Add(x, x)\n [soft] y = Softplus(d) }")
    return model, {"inputs": [{"x": np.float32([[0, 60, 2, 1]])}]}


@trial
def tract_refusal(folder):
    text = "g (float[N,3,3] x) => (float[N] y) { t = Tanh(x)\n [det] d = Det(t)\n y = Neg(d) }"
    return saved_onnx(folder / "m.onnx", text), {}


@trial
def onnxruntime_fusion(folder):
    body = """{ h = MatMul(x, w)
        mean = ReduceMean <axes = [-1]> (h)
        centred = Sub(h, mean)
        raised = Pow(centred, power)
        moment = ReduceMean <axes = [-1]> (raised)
        padded = Add(moment, epsilon)
        root = Sqrt(padded)
        unit = Div(centred, root)
        scaled = Mul(unit, gain)
        shifted = Add(scaled, shift)
        y = Tanh(shifted) }"""
    weights = {"w": W1, "gain": GAIN, "shift": SHIFT, "epsilon": np.float32(1e-5), "power": np.float32(4)}
    return saved_onnx(folder / "m.onnx", ROWS + body, opset=17, **weights), {}


@trial
def broken_expectation(folder):
    return mlp(folder / "m.onnx", "Tanh"), {"expect": {"y": (0, 1)}}


@trial
def no_signal(folder):
    return saved_onnx(folder / "m.onnx", ROWS + "{ y = Mul(x, zero) }", zero=np.float32(0)), {}


@trial
def random_model(folder):
    return saved_onnx(folder / "m.onnx", ROWS + "{ r = RandomUniformLike(x)\n y = Add(x, r) }"), {"on": ["ort"]}


@trial
def tensorflow_source(folder):
    import tensorflow as tf

    source = saved_function(folder / "m", lambda x: {"y": tf.sigmoid(tf.nn.relu(x @ W1) @ W2)}, x=[None, 4])
    return source, {"onnx": mlp(folder / "export.onnx", "Identity")}
