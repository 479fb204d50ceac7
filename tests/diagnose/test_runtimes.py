"""Real faults of onnxruntime, tract, Grappler and XLA. A test here fails when a new release mends its fault."""

import numpy as np
import pytest

from tests.builders import saved_function, saved_onnx
from tests.diagnose.test_exports import run_repro

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def moment_norm(path, power):
    text = """g (float[N,4] x) => (float[N,4] y) {
        h = MatMul(x, w)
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
    weights = {"w": normal(4, 4), "gain": normal(4), "shift": normal(4), "epsilon": np.float32(1e-5)}
    return saved_onnx(path, text, opset=17, power=np.float32(power), **weights)


def test_a_fusion_that_vanishes_when_tapped_is_put_down_to_its_pass(check, tmp_path):
    report = check(moment_norm(tmp_path / "m.onnx", 4))

    finding = report.findings[0]
    assert (report.verdict, finding.culprit, finding.ops[0]) == ("fail", "onnxruntime", "LayerNormalization")
    assert "h" not in finding.nodes and "y" not in finding.nodes
    assert "disabled_optimizers=['LayerNormFusion" in finding.next and "--on tract" in finding.next
    assert run_repro(report) == 1
    assert check(moment_norm(tmp_path / "twin.onnx", 2)).verdict == "pass"


def test_an_ignored_attribute_is_proved_by_deleting_it(check, tmp_path):
    def lstm(path, activation):
        text = f"""g (float[5,1,3] x) => (float[5,1,1,4] y) {{
            y = LSTM <hidden_size = 4, activations = ["Sigmoid", "{activation}", "{activation}"]> (x, w, r) }}"""
        return saved_onnx(path, text, w=normal(1, 16, 3) / 2, r=normal(1, 16, 4) / 4)

    finding = check(lstm(tmp_path / "m.onnx", "Relu")).findings[0]

    assert (finding.culprit, finding.ops) == ("tract", ("LSTM",)) and "ignores the activations attribute" in finding.why
    assert check(lstm(tmp_path / "twin.onnx", "Tanh")).verdict == "pass"


def test_two_faults_of_one_runtime_on_the_users_inputs(check, tmp_path):
    text = "g (float[N,3] x) => (float[N,3] a, float[N,3] b) { d = Add(x, x)\n a = Softplus(d)\n b = LogSoftmax(d) }"

    report = check(saved_onnx(tmp_path / "m.onnx", text), inputs=[{"x": np.float32([[0, 60, 2]])}])

    located = [(f.culprit, f.severity, f.ops) for f in report.findings if f.kind == "mismatch"]
    assert sorted(located) == [("tract", "error", ("LogSoftmax",)), ("tract", "error", ("Softplus",))]


def test_a_refusal_names_the_node(check, tmp_path):
    text = "g (float[N,3,3] x) => (float[N] y) { t = Tanh(x)\n d = Det(t)\n y = Neg(d) }"

    report = check(saved_onnx(tmp_path / "m.onnx", text))

    assert (report.findings[0].kind, report.findings[0].culprit, report.findings[0].nodes) == (
        "cannot-run",
        "tract",
        ("d",),
    )
    assert [run.status for run in report.runs] == ["ok", "cannot-run"] and run_repro(report) == 1


def test_a_file_that_nothing_can_run_is_not_the_runtimes_fault(check, tmp_path):
    signature = "g (float[N,4] x) => (float[N,4] y) "
    source = saved_onnx(tmp_path / "a.onnx", signature + "{ y = Gather <axis = 1> (x, i) }", i=np.int64([3, 2, 1, 0]))
    broken = saved_onnx(tmp_path / "b.onnx", signature + "{ y = Gather <axis = 1> (x, i) }", i=np.int64([9, 2, 1, 0]))

    report = check(source, onnx=broken)

    assert {(finding.culprit, finding.nodes) for finding in report.findings if finding.targets[:1] == ("ort",)} == {
        ("export", ("y",))
    }
    assert {finding.culprit for finding in report.findings} == {"export"}


def test_an_opset_that_is_too_new_is_named(check, tmp_path):
    import onnx

    text = "g (float[N,4] x) => (float[N,4] y) { y = Tanh(x) }"
    source, newer = (
        saved_onnx(tmp_path / "a.onnx", text),
        saved_onnx(tmp_path / "b.onnx", text, opset=onnx.defs.onnx_opset_version()),
    )

    finding = check(source, onnx=newer, on=["ort"]).findings[0]

    assert finding.kind == "cannot-run" and "does not support the file's opset" in finding.message


def test_grappler_is_blamed_though_every_target_agrees_with_it(check, tmp_path):
    import tensorflow as tf

    model = saved_function(tmp_path / "m", lambda x: -tf.math.log(1.0 - x + 1e-9), x=[None, 3])

    report = check(model, stock=True, inputs=[{"x": np.float32([[1, 0.5, 0]])}])

    finding = report.findings[0]
    assert (finding.culprit, finding.targets) == ("tensorflow", ("tf:graph", "ort", "tract"))
    assert "AddV2" in finding.ops and "'constant_folding': False" in finding.next and finding.repro


def test_xla_is_blamed_at_its_op(check, tmp_path):
    import tensorflow as tf

    model = saved_function(tmp_path / "m", lambda x: tf.tanh(tf.boolean_mask(x * 2, x > 0)[-1]), x=[8])

    report = check(model, on=["tf:graph", "tf:xla"])

    finding = report.findings[0]
    assert (finding.culprit, finding.targets, finding.ops[-1]) == ("tensorflow", ("tf:xla",), "StridedSlice")
    assert finding.repro and report.runs[0].agrees


def test_a_target_that_never_finishes_is_a_time_out_and_the_others_still_run(check, tmp_path):
    signature = "g (float[2] x) => (float[2] y) "
    source = saved_onnx(tmp_path / "a.onnx", signature + "{ y = Tanh(x) }")
    body = "b (int64 i, bool c, float[2] v) => (bool go, float[2] w) { go = Identity(c)\n w = Tanh(v) }"
    endless = saved_onnx(
        tmp_path / "b.onnx",
        signature + f"{{ y = Loop <body = {body}> (n, yes, x) }}",
        n=np.int64(2**62),
        yes=np.bool_(True),
    )

    report = check(source, onnx=endless, on=["ort"], timeout=5)

    assert (report.exit_code, report.runs[0].status) == (3, "timeout")


@pytest.mark.parametrize(
    ("body", "kind", "said"),
    [
        ("y = Frobnicate(x)", "invalid-graph", "Frobnicate"),
        ("y = acme.Tanh(x)", "invalid-graph", "Tanh"),
        ("y = MatMul(x, short)", "invalid-graph", "checker rejects"),
        ("y = Mul(x, nans)", "weights", "NaN or infinity"),
        ("t = Tanh(x)\n y = Cast <to = 1> (t)", None, ""),
    ],
)
def test_validation(check, tmp_path, body, kind, said):
    signature = "g (float[N,4] x) => (float[N,4] y) "
    source = saved_onnx(tmp_path / "a.onnx", signature + "{ y = Tanh(x) }")
    weights = {"short": normal(3, 4), "nans": np.float32([1, np.nan, 2, 3])}
    other = saved_onnx(
        tmp_path / "b.onnx", signature + f"{{ {body} }}", **{n: w for n, w in weights.items() if n in body}
    )

    report = check(source, onnx=other, diagnosis_time=0)

    assert [(f.kind, f.culprit, said in f.message) for f in report.findings[:1]] == (
        [(kind, "export", True)] if kind else []
    )


def test_a_valid_file_alone_that_onnxruntime_has_no_kernel_for_fails(check, tmp_path):
    text = "g (double[1,1,4,4] x) => (double[1,1,1,1] y) { [pool] y = GlobalLpPool(x) }"

    report = check(saved_onnx(tmp_path / "m.onnx", text))

    finding = report.findings[0]
    assert (report.verdict, finding.kind, finding.culprit, finding.nodes) == (
        "fail",
        "cannot-run",
        "onnxruntime",
        ("pool",),
    )


def test_a_file_is_not_passed_for_agreeing_with_itself(check, tmp_path):
    with pytest.raises(Exception, match="compare the file with itself"):
        check(saved_onnx(tmp_path / "m.onnx", "g (float[2] x) => (float[2] y) { y = Tanh(x) }"), on=["ort:noopt"])


def test_a_runtime_is_blamed_beside_a_wrong_file_only_for_its_own_fault(check, tmp_path):
    def model(name, factor, softplus_of):
        body = f"{{ scaled = Mul(x, k)\n a = Tanh(scaled)\n b = Softplus({softplus_of}) }}"
        return saved_onnx(
            tmp_path / name, "g (float[N,2] x) => (float[N,2] a, float[N,2] b) " + body, k=np.float32(factor)
        )

    def culprits(softplus_of, x):
        source, other = model("a.onnx", 0.001, softplus_of), model("b.onnx", 100.5, softplus_of)
        report = check(source, onnx=other, inputs=[{"x": np.float32([x])}], only_inputs=True)
        return [finding.culprit for finding in report.findings if finding.kind == "mismatch"]

    assert culprits("x", [100, 0.001]) == ["export", "tract"]
    assert culprits("scaled", [2, 0.001]) == ["export"]


def test_a_wrong_kernel_is_blamed_though_an_edit_to_the_file_would_avoid_it(check, tmp_path):
    """onnxruntime raises integers to a power in float64. Dropping the Pow mends that, but the file is right."""
    source = saved_function(tmp_path / "m", lambda x: x**1 - 7, x=([None, 2], "int64"))
    text = "g (int64[N,2] x) => (int64[N,2] output_0) { p = Pow(x, one)\n output_0 = Sub(p, seven) }"
    file = saved_onnx(tmp_path / "m.onnx", text, one=np.int64(1), seven=np.int64(7))

    def run(value):
        return check(source, onnx=file, inputs=[{"x": np.int64([[value, 3], [4, 5]])}], only_inputs=True)

    report = run(2**53 + 1)

    assert [(f.culprit, f.ops[0]) for f in report.findings if f.severity == "error"] == [("onnxruntime", "Pow")]
    assert run_repro(report) == 1 and run(2**40 + 1).verdict == "pass"
