"""The main job, through the real command and the Python API."""

import json

import numpy as np
import onnx
import pytest

import xrt
from tests.builders import saved_onnx
from tests.conftest import EXAMPLES

MLP, BROKEN = EXAMPLES / "sigmoid_mlp", EXAMPLES / "sigmoid_mlp_broken.onnx"


def test_the_command_passes_a_healthy_model_quietly_and_fills_the_run_folder(cli, tmp_path):
    done = cli("check", MLP, "--json", "-")

    report, folder = json.loads(done.stdout), tmp_path / "exports" / "sigmoid_mlp"
    assert (done.returncode, report["schema"], report["verdict"], report["export"]) == (0, 1, "pass", "model.onnx")
    assert [(run["target"], run["status"]) for run in report["runs"]] == [
        ("tf:graph", "ok"),
        ("ort", "ok"),
        ("tract", "ok"),
    ]
    assert done.stderr.replace("xrt: loading the model\n", "").startswith("PASS") and "\x1b" not in done.stderr
    assert json.loads((folder / "report.json").read_text()) == report
    assert sorted(np.load(folder / "io.npz")) == ["output_0", "x"]


def test_a_lost_sigmoid_is_a_located_mismatch_beside_a_broken_invariant(check):
    report = check(MLP, onnx=BROKEN)

    cause, invariant = report.findings
    assert report.exit_code == 1
    assert (cause.kind, cause.culprit, cause.layer, cause.targets) == ("mismatch", "export", "out", ("ort", "tract"))
    assert "Sigmoid" in cause.ops and cause.where.endswith("d2 ok > out WRONG") and "fresh.onnx" in cause.next
    assert (invariant.kind, invariant.severity, invariant.culprit) == ("invariant", "error", "export")
    assert [(point.layer, point.faulty) for point in report.models[0].depth] == [
        ("d1", False),
        ("bn", False),
        ("d2", False),
        ("out", True),
    ]


@pytest.mark.parametrize("name", ["cnn.keras", "masked_transformer.keras"])
def test_the_other_examples_pass_with_their_invariants_proved(check, name):
    report = check(EXAMPLES / name)

    assert report.verdict == "pass"
    assert {i.text: i.standing for i in report.models[0].invariants} == {
        "in [0, 1]": "proved",
        "rows sum to 1": "proved",
        "finite": "tested",
    }
    assert "rows of a batch are independent" in report.models[0].properties


def test_export_alone_runs_nothing(workers, tmp_path):
    report = xrt.export(MLP, workers=workers, out=tmp_path / "out")

    assert (report.verdict, report.runs) == ("pass", ())
    assert (tmp_path / "out" / "model.onnx").stat().st_size > 1000


def test_nothing_is_exported_for_tensorflow_targets(check):
    assert check(MLP, on=["tf:eager"]).export is None


def test_the_users_case_comes_first_and_an_output_named_like_an_input_is_marked(check, tmp_path):
    from tests.builders import saved_function

    model = saved_function(tmp_path / "m", lambda x: {"x": x * 2 + 0.5}, x=[None, 2])
    np.save(tmp_path / "x.npy", np.array([[1, 2]], np.float32))

    report = check(model, inputs=tmp_path / "x.npy")

    stored = np.load(f"{report.models[0].folder}/io.npz")
    assert report.verdict == "pass"
    assert (stored["x"].tolist(), stored["x:output"].tolist()) == ([[1, 2]], [[2.5, 4.5]])


def test_a_range_that_the_source_itself_leaves_is_the_models_fault(check):
    report = check(MLP, expect={"output_0": (0, 0.5)}, on=["ort"])

    assert (report.verdict, report.findings[0].kind, report.findings[0].culprit) == ("fail", "invariant", "model")
    assert check(MLP, expect={"output_0": (0, 1)}, on=["ort"]).verdict == "pass"


def test_a_tolerance_replaces_the_measured_allowance(check, tmp_path):
    graph = "g (float[N,4] x) => (float[N,4] y) { y = Mul(x, k) }"
    source, other = (saved_onnx(tmp_path / f"{k}.onnx", graph, k=np.float32(k)) for k in (1.5, 1.5001))

    assert check(source, onnx=other).verdict == "fail"
    assert check(source, onnx=other, rtol=1e-3).verdict == "pass"
    assert check(source, onnx=other, rtol=1e-6).verdict == "fail"


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"on": ["tflite"]}, "--on tflite"),
        ({"on": ["ort@cudda"]}, "no provider cudda"),
        ({"shape": {"y": (1, 8)}}, "--shape names y"),
        ({"shape": {"x": (1, 9)}}, "does not fit"),
        ({"shape": {"x": (10**9, 8)}}, "over the limit"),
        ({"expect": {"z": (0, 1)}}, "--expect names z"),
        ({"value": {"x": ("1", "two")}}, "no list of numbers"),
        ({"signature": "nope"}, "--signature nope"),
        ({"to": ["nope"]}, "--to nope"),
        ({"map": {"x": "nope"}, "onnx": BROKEN}, "has no nope"),
        ({"state": {"a": "b"}}, "--state a=b"),
        ({"opset": 19}, "--opset 19"),
        ({"onnx": "missing.onnx"}, "missing.onnx does not exist"),
    ],
)
def test_misuse_names_the_option_and_a_next_step(check, options, named):
    with pytest.raises(xrt.UsageError, match=named) as raised:
        check(MLP, **options)

    assert raised.value.hint


def test_misuse_is_exit_2_with_one_line(cli):
    done = cli("check", MLP, "--range", "x=low")

    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == "error: --range x=low cannot be read. Write it as --range x=0:255.\n"


def test_names_from_a_model_cannot_drive_the_terminal(check, tmp_path):
    import onnx

    from xrt.render.terminal import render

    model = onnx.load(saved_onnx(tmp_path / "m.onnx", "g (float[N,4] x) => (float[N,4] y) { y = Tanh(x) }"))
    model.graph.output[0].name = model.graph.node[0].output[0] = "\x1b[2J[red]y"
    onnx.save(model, tmp_path / "m.onnx")

    text = render(check(tmp_path / "m.onnx")).plain

    assert "\x1b" not in text and "\\x1b[2J[red]y" in text


@pytest.mark.parametrize("damage", ["Cast", "Where", "Div", "an unknown type"])
def test_a_malformed_node_or_input_fails_the_file(check, tmp_path, damage):
    text = "g (float[N,4] x) => (float[N,4] y) { h = Relu(x)  y = Sigmoid(h) }"
    file = onnx.load(source := saved_onnx(tmp_path / "source.onnx", text))
    if damage == "an unknown type":
        file.graph.input[0].type.tensor_type.elem_type = 77
    else:
        file.graph.node[0].op_type = damage
    onnx.save(file, tmp_path / "file.onnx")

    report = check(source, onnx=tmp_path / "file.onnx")

    assert report.verdict == "fail" and report.findings[0].culprit == "export"
