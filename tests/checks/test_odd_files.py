"""Any valid ONNX file gets a verdict, and the values in its sequences and maps are really compared."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.builders import saved_onnx
from tests.checks import odd_files
from xrt.commands.replay.run import replay_run
from xrt.core.containers import Container


@pytest.mark.parametrize("name", odd_files.NAMES)
def test_a_healthy_file_passes_and_a_wrong_one_fails(check, tmp_path, name):
    right, wrong = odd_files.saved(name, tmp_path / "a.onnx"), odd_files.saved(name, tmp_path / "b.onnx", 1.5)

    report = check(right, on=["ort"])
    assert report.verdict == "pass", report.findings
    report = check(right, onnx=wrong, on=["ort"])
    assert report.verdict == "fail" and {f.kind for f in report.findings} & {"mismatch", "weights"}


def test_a_weight_inside_a_function_can_be_stepped_through(check, tmp_path):
    name = "data in a local function"
    report = check(odd_files.saved(name, tmp_path / "a.onnx"), onnx=odd_files.saved(name, tmp_path / "b.onnx", 1.5))

    assert [(f.kind, f.nodes) for f in report.findings if f.culprit == "export"] == [("weights", ("y/MatMul",))]


@pytest.mark.parametrize("name", ["sequence output", "sequence input", "zip map", "sparse constant"])
def test_a_runtime_that_lacks_them_is_no_fault_of_the_file(check, tmp_path, name):
    report = check(odd_files.saved(name, tmp_path / "a.onnx"))

    assert next(run for run in report.runs if run.target == "ort").agrees
    assert all(f.culprit != "export" and "IR version" not in f.message for f in report.findings)


@pytest.mark.parametrize("kind", ["int4", "uint2", "float4e2m1", "float8e5m2", "complex64", "sparse_tensor(float[4])"])
def test_an_input_that_no_runtime_takes_from_python_is_no_pass(check, tmp_path, kind):
    declared = kind if "(" in kind else f"{kind}[4]"
    path = saved_onnx(tmp_path / "a.onnx", f"g ({declared} x) => (float[4] y) {{ y = Cast <to = 1> (x) }}", 25)

    assert check(path, on=["ort"]).verdict in ("fail", "inconclusive")


def test_a_sparse_output_gets_a_verdict(check, tmp_path):
    model = onnx.load(odd_files.saved("sparse initialiser", tmp_path / "a.onnx"))
    model.graph.output.append(onnx.helper.make_sparse_tensor_value_info("w", onnx.TensorProto.FLOAT, [4, 3]))
    onnx.save(model, tmp_path / "a.onnx")

    report = check(tmp_path / "a.onnx", on=["ort"])

    assert report.verdict == "pass", report.findings
    stored = np.load(Path(report.models[0].folder) / "io.npz")["w"]
    assert stored[[0, 1, 2, 3], [0, 2, 1, 1]].tolist() == [1.5, -3.75, 7.5, 2.25] and np.count_nonzero(stored) == 4


def test_other_labels_are_another_interface(check, tmp_path):
    right = odd_files.saved("zip map of strings", tmp_path / "a.onnx")
    model = onnx.load(right)
    model.graph.node[-1].attribute[0].strings[:2] = [b"cat", b"dog"]
    onnx.save(model, tmp_path / "b.onnx")

    report = check(right, onnx=tmp_path / "b.onnx", on=["ort"])

    assert (report.verdict, report.findings[0].kind) == ("fail", "interface")


def test_a_sequence_in_place_of_a_tensor_is_another_interface(check, tmp_path):
    plain = saved_onnx(tmp_path / "a.onnx", "g (float[N,4] x) => (float[N,4] y) { y = Mul(x, k) }", k=np.float32(3))

    report = check(plain, onnx=odd_files.saved("sequence input", tmp_path / "b.onnx"), on=["ort"])

    assert (report.verdict, report.findings[0].kind) == ("fail", "interface")


def test_a_run_with_a_map_replays(check, workers, tmp_path):
    report = check(odd_files.saved("zip map", tmp_path / "a.onnx"), on=["ort"])

    assert replay_run(report.models[0].folder, workers, out=tmp_path / "again").verdict == "pass"


def test_containers_are_shown_as_one_tensor():
    maps = Container(("sequence", "map"), "float32", ("b", "a"))
    assert maps.pack(np.float32([[1, 2]])) == [{"b": 1, "a": 2}]
    assert maps.unpack([{"a": 2, "b": 1}]).tolist() == [[1, 2]]

    ragged = Container(("sequence",), "int64").unpack([np.int64([1]), np.int64([2, 3])])
    assert ragged.tolist() == [[1, 0], [2, 3]]
