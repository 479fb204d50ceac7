"""Healthy files in other forms: every node is identical or tested, and nothing is left to warn of."""

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.accounting.conftest import engine, graph_file
from xrt.judge.accounting.operands import Limits

F, I = np.float32, np.int64  # noqa: E741
CONSTANTS = {"axis": I([1]), "zero": F(0), "two": F(2), "half": F(0.5), "six": F(6), "eps": F(1e-5), "rows": I(100)}
NET = """c = Conv <pads = [1, 1]> (wave, kernel) r = Relu(c) t = Transpose <perm = [0, 2, 1]> (r)
    m = ReduceMean(t, last) d = Sub(t, m) s = Pow(d, two) v = ReduceMean(s, last) e = Add(v, eps) q = Sqrt(e)
    n = Div(d, q) g = Mul(n, bias) o = Add(g, bias) h = MatMul(o, w) z = Mul(h, half) y = Softmax(z)"""


def test_what_cannot_matter_is_identical_without_a_run(hold):
    runs = []

    def counting(model, trials, fetches, carry=None):
        runs.extend(trials)
        return engine(model, trials, fetches)

    found = hold(
        "h = MatMul(x, w) s = Add(h, bias) y = Softmax(s)",
        "u = Transpose(w) v = Transpose(u) dead = Relu(x) p = MatMul(x, v) i = Identity(p) q = Add(bias, i)"
        " y = Softmax <axis = -1> (q)",
        runs=counting,
    )

    assert (len(found.identical), found.tested, found.unexplained) == (7, (), ())
    assert runs == [{}]  # the constant arithmetic


def test_a_function_is_the_nodes_in_it(hold, tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 18, "own" : 1]>
        g (float[N,4] x) => (float[N,4] y) { y = own.Swish(x) }
        <domain: "own", opset_import: ["" : 18]> Swish (a) => (b) { s = Sigmoid(a) b = Mul(a, s) }""")
    onnx.save(model, tmp_path / "function.onnx")

    found = hold("s = Sigmoid(x) y = Mul(s, x)", tmp_path / "function.onnx")

    assert (len(found.identical), found.tested, found.unexplained) == (2, (), ())


def test_an_op_that_an_opset_redefined_is_not_identical(hold, tmp_path):
    old, new = (graph_file(tmp_path / f"{n}.onnx", "y = Softmax <axis = 1> (wave)", n) for n in (11, 13))

    assert hold(new, old).places[0].witness


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("y = Div(x, two)", "y = Mul(x, half)"),
        ("y = Clip(x, zero, six)", "r = Relu(x) y = Min(r, six)"),
        ("h = MatMul(x, w) y = Add(h, bias)", "y = Gemm(x, w, bias)"),
        ("p = Greater(x, zero) h = Mul(x, half) y = Where(p, x, h)", "h = Mul(x, half) y = Max(x, h)"),
        ("r = Relu(wave) y = Neg(r)", "t = Transpose(wave) r = Relu(t) n = Neg(r) y = Transpose(n)"),
        ("y = Gather(table, ids)", "s = Cast <to = 6> (ids) y = Gather(table, s)"),
        # These differ on free operands: the first only outside a sigmoid's range, the second until a softmax.
        ("s = Sigmoid(x) a = Abs(s) y = Neg(a)", "s = Sigmoid(x) y = Neg(s)"),
        ("a = Add(x, two) y = Softmax(a)", "a = Add(x, half) y = Softmax(a)"),
        ("m = Mod(ids, rows) y = Gather(table, m)", "m = Mod <fmod = 1> (ids, rows) y = Gather(table, m)"),
    ],
)
def test_another_form_of_the_same_is_tested(hold, ours, theirs):
    found = hold(ours, theirs, **CONSTANTS)

    assert (found.places, found.unexplained) == ((), ()) and found.tested


def test_a_stated_range_rules_a_difference_out(hold):
    pair = "y = Min(x, a)", "y = Min(x, b)"

    assert not hold(*pair, limits={"x": Limits(0, 255)}, a=F(900), b=F(700)).places
    assert hold(*pair, limits={"x": Limits(0, 800)}, a=F(900), b=F(700)).places[0].witness


def test_so_does_a_source_that_refuses_the_witnesses(hold):
    pair = "y = Gather(table, ids)", "a = Abs(ids) y = Gather(table, a)"

    assert not hold(*pair, accepts=lambda calls: calls[0]["ids"].min() >= 0).places
    assert hold(*pair).places[0].witness


@pytest.mark.parametrize("eps", [1e-5, 1e-6])
def test_a_file_that_onnxruntime_fused(hold, tmp_path, eps):
    constants = {**CONSTANTS, "last": I([-1])}
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    plain = graph_file(tmp_path / "plain.onnx", NET, **{**constants, "eps": F(eps)})
    onnxruntime.InferenceSession(plain, options, providers=["CPUExecutionProvider"])

    found = hold(NET, tmp_path / "fused.onnx", **constants)

    assert "com.microsoft" in {node.domain for node in onnx.load(tmp_path / "fused.onnx").graph.node}
    assert found.tested
    assert [place.description.nodes[0].op for place in found.places] == ["LayerNormalization"] * (eps != 1e-5)
