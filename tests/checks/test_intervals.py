"""Every interval rule is held to the real kernels, over its attributes, opsets and types, with no tolerance."""

import inspect
import zlib

import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf
from onnxruntime.capi import onnxruntime_pybind11_state as ort_state
from tensorflow.python.framework import op_def_registry

from tests.checks import kernels
from tests.checks.kernels import DATA, SCALAR, SHAPE, choose, draw
from xrt.formats.onnx.model import OnnxModel
from xrt.graphs.graph import Constant, Graph, Node
from xrt.judge import interval_rules as rules
from xrt.judge import intervals
from xrt.judge.intervals import UNBOUNDED, Interval

OPS = sorted({*rules.CHOICES, *rules.ARITHMETIC})
SCHEMAS = {
    op: {
        (schema := onnx.defs.get_schema(op, opset)).since_version: (schema, opset)
        for opset in reversed(rules.OPSETS)
        if onnx.defs.has(op, opset)
    }
    for op in OPS
}
ONNX_OPS = [op for op in OPS if SCHEMAS[op]]
TF_OPS = [op for op in OPS if op_def_registry.get(op) and op not in ("Where", "TopK")]
REFUSALS = (ort_state.Fail, ort_state.InvalidArgument, ort_state.InvalidGraph, ort_state.NotImplemented)
REFUSALS += (ort_state.RuntimeException,)
LOGICAL = {"And", "Or", "Not", "Xor", "Any", "All", "LogicalAnd", "LogicalOr", "LogicalNot"}


def seeded(name):
    return np.random.default_rng(zlib.crc32(name.encode()))


def some_dtype(rng, op, *more):
    if op in LOGICAL or op == "ComplexAbs":
        return "bool" if op in LOGICAL else "complex64"
    # Dividing the least integer by -1, or any by 0, stops the process.
    whole = [] if op == "Div" else ["int32", "uint8"]
    return str(rng.choice(["float32"] * 5 + ["float16", "float64", *whole, *more]))


def session_of(model):
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level, settings.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(model.SerializeToString(), settings, providers=["CPUExecutionProvider"])


def assert_within(values, bounds, context):
    values = np.asarray(values).real.astype(np.float64)
    outside = values[(values < bounds.rounded.low) | (values > bounds.rounded.high)]
    assert not outside.size, f"{outside[0]} is outside {tuple(bounds.rounded)}: {context}"


def hold(model, shapes, dtype, rng, folder, draws=4):
    """Whether any output had a bound to keep."""
    session, graph = session_of(model), OnnxModel(model, folder).graph
    bounded = False
    for _ in range(draws):
        drawn = {name: draw(rng, dtype, shape) for name, shape in shapes.items()}
        domains = {name: domain for name, (domain, _) in drawn.items()}
        bounds = intervals.analyse(graph, dict.fromkeys(shapes, dtype), domains)
        for name, values in zip(graph.outputs, session.run(None, {name: a for name, (_, a) in drawn.items()})):
            assert_within(values, bounds[name], (name, domains, onnx.printer.to_text(model)))
            bounded |= bounds[name].stated != UNBOUNDED
            if np.isnan(values).any():
                break  # ranges say nothing of what follows a NaN
    return bounded


def test_every_rule_belongs_to_a_real_op():
    assert {*ONNX_OPS, *TF_OPS} == set(OPS)


@pytest.mark.parametrize("op", ONNX_OPS)
def test_onnx_rules(op, tmp_path):
    rng = seeded(op)
    for version, (schema, opset) in SCHEMAS[op].items():
        bounded, attributes = 0, set()
        for _ in range(3000):
            dtype = some_dtype(rng, op)
            model, shapes = kernels.onnx_call(rng, schema, opset, dtype)
            try:
                bounded += hold(model, shapes, dtype, rng, tmp_path)
            except REFUSALS:
                continue
            attributes.update(attribute.name for attribute in model.graph.node[0].attribute)
            if bounded >= 8 + 8 * len(schema.attributes) and attributes == set(schema.attributes):
                break
        else:
            pytest.fail(f"{op} {version} gave {bounded} bounds, and ran with {attributes} alone")


def tensorflow_call(rng, op, dtype):
    """The arguments of one call, its node, and the range of each operand."""
    definition = op_def_registry.get(op)
    attrs = {
        a.name: choose(rng, kernels.TF_ATTRIBUTES, a.name, op)
        for a in definition.attr
        if (a.type != "type" or a.name == "DstT") and a.name != "N"
        if not a.HasField("default_value") or rng.random() < 0.6
    }
    arguments, domains, constants, inputs = dict(attrs), {}, {}, []
    for formal, keyword in zip(definition.input_arg, inspect.signature(getattr(tf.raw_ops, op)).parameters):
        values = []
        for _ in range(2 if formal.number_attr else 1):
            name, value = f"in{len(inputs)}", choose(rng, kernels.TF_OPERANDS, formal.name, op)
            if value is DATA or value is SCALAR:
                shape = () if value is SCALAR else (1, *SHAPE) if "3D" in op else (8, 16) if "Softmax" in op else SHAPE
                domains[name], value = draw(rng, dtype, shape)
                value = tf.constant(value)
            else:
                constants[name] = Constant(np.asarray(value).dtype.name, np.shape(value), np.asarray(value))
            values.append(value)
            inputs.append(name)
        arguments[keyword] = values if formal.number_attr else values[0]
    return arguments, attrs, tuple(inputs), domains, constants


@pytest.mark.parametrize("op", TF_OPS)
def test_tensorflow_rules(op):
    rng, bounded = seeded(op), 0
    for _ in range(3000):
        dtype = some_dtype(rng, op, "complex64")
        arguments, attrs, inputs, domains, constants = tensorflow_call(rng, op, dtype)
        try:
            results = tf.nest.flatten(getattr(tf.raw_ops, op)(**arguments))
        except (tf.errors.OpError, ValueError, TypeError):
            continue
        outputs = tuple(f"out{index}" for index in range(len(results)))
        node = Node("n", op, inputs, outputs, attrs, dtypes=tuple(result.dtype.name for result in results))
        domains = dict.fromkeys(domains, UNBOUNDED) if dtype == "complex64" else domains
        bounds = intervals.analyse(Graph((node,), (), outputs, constants), dict.fromkeys(domains, dtype), domains)
        for name, result in zip(outputs, results):
            assert_within(result.numpy(), bounds[name], (dtype, attrs, domains))
        if (bounded := bounded + (bounds["out0"].stated != UNBOUNDED)) == 40:
            return
    pytest.fail(f"{op} gave only {bounded} bounds")


UNARY = "Relu Sigmoid Tanh Erf Exp Log Sqrt Softplus Softsign Elu Softmax Floor Ceil Round Neg Abs Reciprocal Sign"


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_rounding_overflow_and_underflow_are_carried_along_chains(dtype, tmp_path):
    rng, kind = seeded(dtype), dtype.removesuffix("32")
    for _ in range(150):
        names, lines = ["a", "b"], []
        for index in range(6):
            op = rng.choice([*UNARY.split(), *["Add", "Sub", "Mul", "Div", "Max", "Min"] * 2])
            operands = names[-1] if op in UNARY.split() else f"{names[-1]}, {rng.choice(names)}"
            names.append(f"t{index}")
            lines.append(f"{names[-1]} = {op}({operands})")
        body = f"g ({kind}[64] a, {kind}[64] b) => ({', '.join(names[2:])}) {{ {' '.join(lines)} }}"
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> {body}')
        hold(model, {"a": (64,), "b": (64,)}, dtype, rng, tmp_path)


def range_of(body, opset=18, dtype="float"):
    text = f'<ir_version: 10, opset_import: ["": {opset}, "other": 1]> g ({dtype}[N,4] x) => (y) {{ {body} }}'
    model = OnnxModel(onnx.parser.parse_model(text), None)
    return intervals.propagate(model.graph, {port.name: port.dtype for port in model.inputs})["y"]


@pytest.mark.parametrize(
    ("body", "opset"),
    [
        ("s = Sigmoid(x) y = Mystery(s)", 18),
        ("y = other.Sigmoid(x)", 18),
        ("y = Sigmoid <mystery = 1> (x)", 18),
        ("y = Sigmoid(x)", rules.OPSETS.stop),
        ("y = Sigmoid(x)", rules.OPSETS.start - 1),
        ("i = NonZero(x) y = Mul(i, i)", 18),
    ],
)
def test_what_is_not_covered_gives_no_bound(body, opset):
    assert range_of(body, opset) == UNBOUNDED
    assert range_of("y = Sigmoid(x)") == (0, 1)


@pytest.mark.parametrize(
    ("op", "empty"), [("ReduceMax", (-np.inf, 2)), ("ReduceMin", (1, np.inf)), ("ReduceMean", (0, 2))]
)
def test_a_reduction_of_a_selection_may_have_nothing_to_reduce(op, empty):
    start = "s = Sigmoid(x) one = Exp(z) t = Add(s, one) c = Less(x, z) f = Reshape(c, flat) kept = Compress(t, f)"
    text = f"""<ir_version: 10, opset_import: ["": 18]> g (float[N] x) => (y, all)
        <float z = {{0}}, int64[1] flat = {{-1}}> {{ {start} y = {op}(kept) all = {op}(t) }}"""
    model = onnx.parser.parse_model(text)
    bounds = intervals.analyse(OnnxModel(model, None).graph, {"x": "float32"})

    assert (bounds["y"].stated, bounds["all"].stated) == (empty, (1, 2))
    assert_within(session_of(model).run(["y"], {"x": np.float32([1, 2])})[0], bounds["y"], "onnxruntime")
    assert_within(getattr(tf, f"reduce_{op[6:].lower()}")(np.float32([])), bounds["y"], "TensorFlow")


def test_a_stated_range_leaves_out_only_slight_rounding():
    graph = Graph((Node("s", "Sigmoid", ("x",), ("s",), opset=18), Node("y", "Log", ("s",), ("y",), opset=18)), (), ())
    ranges = intervals.propagate(graph, {"x": "float32"}, {"x": Interval(-20, 0)})

    assert ranges["s"] == pytest.approx((2.06e-9, 0.5), 0.01) and ranges["y"].low == -np.inf
