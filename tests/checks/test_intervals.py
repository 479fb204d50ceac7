"""Every interval rule is held to what the real kernels give."""

import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper

from xrt.formats.onnx.model import OnnxModel
from xrt.graphs.graph import Graph, Node
from xrt.judge import intervals
from xrt.judge.intervals import UNBOUNDED, Interval

SHAPE = (1, 2, 4, 4)
UNARY = """
    Relu Sigmoid Tanh Erf Atan Exp Softplus Softsign Sqrt Log Selu Elu LeakyRelu HardSigmoid Softmax LogSoftmax Hardmax
    Sin Cos Sign LpNormalization Floor Ceil Round Neg Abs Reciprocal GlobalAveragePool GlobalMaxPool ReduceMean
    ReduceMax ReduceMin ReduceSum ReduceL1 ReduceL2 ReduceSumSquare Transpose Flatten Identity ArgMax ArgMin
"""
ONNX_BODIES = [f"y = {op}(a)" for op in UNARY.split()]
ONNX_BODIES += [f"y = {op}(a, b)" for op in ["Add", "Sub", "Mul", "Div", "Max", "Min", "Sum", "Greater", "Equal"]]
ONNX_BODIES += [
    "y = Mul(a, a)",
    "two = Constant <value = float {2}> ()\n y = Pow(a, two)",
    "y = Concat <axis = 1> (a, b)",
    "c = Less(a, b)\n y = Where(c, a, b)",
    "low = ReduceMin <keepdims = 0> (b)\n y = Clip(a, low)",
    'high = ReduceMax <keepdims = 0> (b)\n y = Clip(a, "", high)',
    "y = AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1], count_include_pad = 1> (a)",
    "y = MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (a)",
    "p = Constant <value = int64[8] {0, 0, 1, 1, 0, 0, 1, 1}> ()\n y = Pad(a, p)",
    's = Constant <value = float[4] {1, 1, 1.5, 1.5}> ()\n y = Resize <mode = "linear"> (a, "", s)',
    "k = Constant <value = int64[1] {2}> ()\n y, i = TopK(a, k)",
    "axis = Constant <value = int64 {3}> ()\n y = CumSum(a, axis)",
    "i = Cast <to = 6> (a)\n y = Cast <to = 1> (i)",
    "h = Cast <to = 10> (a)\n y = Cast <to = 1> (h)",
]
TF_OPS = ["Relu6", "Erfc", "Rsqrt", "Rint", "Square", "Selu", "Elu", "Softplus"]
TF_BINARY = ["AddV2", "RealDiv", "Maximum", "Minimum", "SquaredDifference"]

bounds = st.tuples(*[st.floats(-1000, 1000, width=32) | st.sampled_from([0.0, 1.0, -1.0, 0.5])] * 2).map(
    lambda pair: Interval(*sorted(pair))
)


def draw(interval, seed):
    values = (
        np.random.default_rng(seed).uniform(*interval, SHAPE)
        if interval.low < interval.high
        else np.full(SHAPE, interval.low)
    )
    values.flat[seed : seed + 2] = interval
    return values.astype(np.float32)


def assert_within(values, predicted):
    values = np.asarray(values, np.float64)
    values = values[np.isfinite(values)]
    slack = 1e-5 * max([1.0, *(abs(bound) for bound in predicted if np.isfinite(bound))])
    assert ((values >= predicted.low - slack) & (values <= predicted.high + slack)).all(), predicted


@pytest.fixture(scope="module", params=ONNX_BODIES)
def onnx_case(request, tmp_path_factory):
    graph = onnx.parser.parse_graph(f"g (float[1,2,4,4] a, float[1,2,4,4] b) => (y) {{ {request.param} }}")
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    folder = tmp_path_factory.mktemp("intervals")
    return OnnxModel.lighten(model, folder, folder).graph, session


def predict(graph, a, b):
    return intervals.propagate(graph, {"a": "float32", "b": "float32"}, {"a": a, "b": b})["y"]


@given(a=bounds, b=bounds)
def test_onnx_rules(onnx_case, a, b):
    graph, session = onnx_case

    assert_within(session.run(["y"], {"a": draw(a, 0), "b": draw(b, 1)})[0], predict(graph, a, b))
    assert predict(graph, Interval(1, 2), Interval(3, 4)) != UNBOUNDED


@pytest.mark.parametrize("op", TF_OPS + TF_BINARY)
@given(a=bounds, b=bounds)
def test_tensorflow_rules(op, a, b):
    import inspect

    inputs = ("a", "b")[: 1 + (op in TF_BINARY)]
    graph = Graph((Node("y", op, inputs, ("y",), dtypes=("float32",)),), ("a", "b"), ("y",))
    kernel = getattr(tf.raw_ops, op)

    assert_within(
        kernel(**dict(zip(inspect.signature(kernel).parameters, [draw(a, 0), draw(b, 1)][: len(inputs)]))),
        predict(graph, a, b),
    )


def test_an_unknown_op_gives_no_bound():
    graph = Graph((Node("s", "Sigmoid", ("a",), ("s",)), Node("y", "Mystery", ("s",), ("y",))), ("a",), ("y",))

    assert predict(graph, UNBOUNDED, UNBOUNDED) == UNBOUNDED
