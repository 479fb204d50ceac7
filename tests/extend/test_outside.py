"""Runtimes that other packages add, with no edit to xrt."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.builders import saved_function, saved_onnx
from tests.diagnose.test_exports import WITHOUT_XRT
from xrt import UsageError
from xrt.commands.doctor.examine import examine
from xrt.core.environment import has_nvidia_gpu
from xrt.diagnose.scripts import WRONG
from xrt.project import cache

WEIGHT = np.random.default_rng(0).standard_normal((4, 4)).astype(np.float32)


def network(tmp_path, op):
    text = f"g (float[N,4] x) => (float[N,4] y) {{ h = MatMul(x, w) [middle] a = {op}(h) y = MatMul(a, w) }}"
    return saved_onnx(tmp_path / f"{op}.onnx", text, w=WEIGHT)


def repro(report):
    script = Path(report.models[0].folder) / report.findings[0].repro
    return subprocess.run([sys.executable, script], capture_output=True).returncode


def test_the_documented_runtime_is_blamed_at_its_node_with_a_repro(site, cli, tmp_path):
    import tensorflow as tf

    model = saved_function(tmp_path / "m", lambda x: tf.tanh(x @ WEIGHT, name="squash") @ WEIGHT, x=[None, 4])

    done = cli("check", model, "--on", "toy", "--json", "-", env={"PYTHONPATH": os.environ["PYTHONPATH"]})

    report = json.loads(done.stdout)
    finding = report["findings"][0]
    assert (done.returncode, finding["culprit"], finding["targets"], finding["ops"]) == (1, "toy", ["toy"], ["Tanh"])
    assert finding["nodes"][0].endswith("squash") and finding["code"] == "wrong-kernel"
    assert "tract" not in report["models"][0]["headline"]
    script = tmp_path / "exports/m" / finding["repro"]
    assert subprocess.run([sys.executable, script]).returncode == 1
    assert subprocess.run([sys.executable, "-c", WITHOUT_XRT, script, "--child"]).returncode == WRONG


def test_it_passes_without_the_op_and_joins_only_when_asked_for(check, tmp_path):
    model = network(tmp_path, "Relu")

    assert check(model, on=["toy"]).verdict == "pass"
    assert [run.target for run in check(model).runs] == ["ort", "tract"]
    assert "toy" in [run.target for run in check(model, on=["all"], diagnosis_time=0).runs]


def test_a_wrong_export_is_not_put_down_to_it(check, tmp_path):
    report = check(network(tmp_path, "Relu"), onnx=network(tmp_path, "Abs"), on=["toy"])

    assert (report.findings[0].culprit, report.findings[0].nodes) == ("export", ("middle",))


def test_a_rule_can_accept_its_fault_by_culprit_or_code(check, tmp_path):
    model = network(tmp_path, "Tanh")

    for rule in ({"kind": "mismatch", "culprit": "toy"}, {"code": "wrong-kernel"}):
        assert check(model, on=["toy", "ort"], accepted=[{"reason": "known", **rule}]).verdict == "pass"


def test_a_format_a_mode_and_a_switch_are_used_in_diagnosis(check, tmp_path):
    report = check(network(tmp_path, "Sigmoid"), on=["packed", "packed:fast"])

    (finding,) = report.findings
    assert (finding.culprit, finding.targets, finding.nodes) == ("packed", ("packed:fast",), ("middle",))
    assert pickle.loads(pickle.dumps(report)) == report == type(report).model_validate_json(report.to_json())
    assert finding.why == "turning off its fast Sigmoid restores agreement" and finding.evidence["cure"]["whole"]
    assert finding.next.startswith("pass fast=False; packed was right") and repro(report) == 1


def test_a_crash_is_located(check, tmp_path):
    report = check(network(tmp_path, "Sigmoid"), on=["packed:abort"])

    assert [(f.kind, f.culprit, f.nodes) for f in report.findings] == [("crash", "packed", ("middle",))]
    assert repro(report) == 1


def test_a_lack_of_memory_is_nobodys_fault(check, tmp_path):
    report = check(network(tmp_path, "Relu"), on=["packed:starved", "ort"])

    assert (report.verdict, report.findings[0].code, report.findings[0].culprit) == (
        "inconclusive",
        "killed",
        "unknown",
    )
    assert "ran out of memory" in report.models[0].headline and not report.models[0].complete


def test_a_kill_during_diagnosis_is_said_and_is_no_result(check, tmp_path):
    report = check(network(tmp_path, "Sigmoid"), on=["packed:fragile"])

    assert (report.verdict, report.findings[0].culprit, report.findings[0].nodes) == ("fail", "unknown", ())
    assert "SIGKILL" in " ".join(report.unchecked) and report.findings[0].next


def test_a_package_that_is_missing_or_broken_costs_only_its_own_target(check, workers, tmp_path):
    model = network(tmp_path, "Relu")

    absent = check(model, on=["gone", "ort"])

    assert absent.exit_code == 3 and "not_installed_anywhere is not installed" in absent.models[0].headline
    with pytest.raises(UsageError, match="packed:MISSING cannot be imported"):
        check(model, on=["broken"])
    checkup = examine(workers)
    assert {"toy", "packed"} <= {library.name for library in checkup.libraries if library.status == "ok"}
    assert any("broken cannot be used" in problem.message for problem in checkup.problems)


def test_cases_that_a_device_cannot_take_by_design_are_unchecked_and_no_fault(check, tmp_path):
    """As CoreML takes no dynamic tensor without elements, which a detector makes whenever it finds nothing."""
    text = "g (float[N] x) => (float[?] y) { keep = Greater(x, limit) y = Compress(x, keep) }"
    model = saved_onnx(tmp_path / "m.onnx", text, limit=np.float32(0))
    cases = [{"x": np.float32([1, -1, 2])}, {"x": np.float32([3, 4, -1])}, {"x": np.float32([-1, -2])}]

    report = check(model, on=["packed@npu"], inputs=cases, only_inputs=True)

    assert (report.verdict, report.runs[0].status, report.runs[0].placement.placed) == ("pass", "ok", 2)
    assert "packed@npu on 1 case that" in " ".join(report.unchecked)
    assert cache.is_repeatable(report) != has_nvidia_gpu()


def test_a_device_with_no_proof_of_placement_is_said_to_have_none(check, tmp_path):
    assert "whether the device did the work" in " ".join(check(network(tmp_path, "Relu"), on=["toy@npu"]).unchecked)
