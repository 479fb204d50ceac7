"""Each saving of time or memory leaves the results as they were."""

import os

import numpy as np
import onnx
import pytest
import tensorflow as tf

import xrt
from tests.builders import export_of, saved_function, saved_onnx
from xrt.cli import start
from xrt.judge import noise, outcomes
from xrt.judge.accounting import stage, witness
from xrt.judge.oracle import Oracle
from xrt.sources.subject import TfModel
from xrt.sources.tensorflow.frozen import Frozen, to_array
from xrt.sources.tensorflow.steps import TfSteps
from xrt.workers import memory
from xrt.workers.stepping import Probe, Step, StepOptions, Stepper

RNG = np.random.default_rng(0)
W = RNG.standard_normal((8, 16), np.float32)


@pytest.mark.parametrize(
    ("line", "starts"),
    [
        ("check model", True),
        ("export build.py:make --opset 17", True),
        ("check m.ONNX", False),
        ("check missing", False),
        ("check model --python other", False),
        ("replay model", False),
        ("check", False),
    ],
)
def test_tensorflow_gets_a_head_start_only_for_its_models(tmp_path, monkeypatch, line, starts):
    monkeypatch.chdir(tmp_path)
    for name in ("model", "build.py", "m.ONNX"):
        (tmp_path / name).touch()

    assert start._needs_tensorflow(line.split()) == starts


class Products(Stepper):
    def execute(self, step, operands):
        return [operands[0] @ operands[1]]


@pytest.mark.parametrize("every_op", [False, True])
def test_a_probe_of_a_case_is_the_same_after_other_cases(every_op):
    steps = [Step("a", "MatMul", ["x", "w"], ["h"]), Step("b", "MatMul", ["h", "v"], ["y"])]
    first, second = ({"x": x} for x in RNG.standard_normal((2, 5, 8), np.float32))

    def last_of(*cases, brief=False):
        stepper = Products(steps, {"w": W, "v": W.T}, StepOptions(Probe(0, 16, every_op), brief=brief))
        return [stepper.reset() or stepper.run(feeds, ["y"])["y"] for feeds in cases][-1]

    assert np.array_equal(last_of(first, second), last_of(second))
    assert np.array_equal(last_of(first, second, brief=True), last_of(second))
    assert not np.array_equal(last_of(second), second["x"] @ W @ W.T)


def test_a_weight_is_stepped_through_without_a_copy():
    weight = to_array(tf.random.uniform([300, 300]))
    stepper = TfSteps(Frozen(), StepOptions())

    assert np.shares_memory(to_array(stepper.native(weight)), weight)
    assert np.array_equal(stepper.native(weight.T), weight.T)


@pytest.mark.parametrize(("steps", "verdict", "full"), [(12, "pass", False), (120, "fail", True)])
def test_two_probes_clear_what_eight_would(check, tmp_path, monkeypatch, steps, verdict, full):
    """A sigmoid's tail is allowed an absolute epsilon, which only the second stage knows."""
    text = "g (float[N,8] x) => (float[N,8] y) <float c = {%g}> { s = Sigmoid(x)  y = Add(s, c) }"
    source, file = (saved_onnx(tmp_path / f"{i}.onnx", text % (i * 2**-23)) for i in (0, steps))
    options = {"onnx": file, "inputs": [RNG.uniform(-5, -4, (4, 8)).astype(np.float32)], "only_inputs": True}
    seeds, probe = [], Oracle._probe
    monkeypatch.setattr(Oracle, "_probe", lambda *given: seeds.append(given[2:]) or probe(*given))

    report = check(source, on="ort", diagnosis_time=0, **options)

    assert (0, 2) in seeds and ((noise.SECOND_PROBES - 1, 2) in seeds) == full
    assert report.runs[0].agrees == (verdict == "pass")


@pytest.mark.parametrize(("factor", "measured"), [(1.5, False), (1.01, True)], ids=["clear", "faint"])
def test_a_large_models_plain_fault_ends_the_search_at_once(check, tmp_path, monkeypatch, factor, measured):
    """The large first column makes a fault in the others faint beside the output's size."""
    text = "g (float[N,4] x) => (float[N,4] y) <float[4] k = {2, 2, 2, %g}, float[4] b = {100, 0, 0, 0}> {"
    text += " t = Tanh(x)  m = Mul(t, k)  y = Add(m, b) }"
    source, file = (saved_onnx(tmp_path / f"{k}.onnx", text % k) for k in (1, factor))
    asked, convicts = [], stage.Cases.convicts
    monkeypatch.setattr(witness, "ELEMENTS", 0)
    monkeypatch.setattr(witness.Search, "_suggested", lambda _: pytest.fail("the search went on"))
    monkeypatch.setattr(stage.Cases, "convicts", lambda *given: asked.append(1) or convicts(*given))

    (finding,) = check(source, onnx=file).findings

    assert (finding.culprit, finding.case, "Mul" in finding.ops) == ("export", "witness 1", True)
    assert finding.repro and bool(asked) == measured


def test_a_heavy_source_is_set_aside_and_opened_again(check, tmp_path, monkeypatch):
    model = saved_function(tmp_path / "m", lambda x: {"y": tf.tanh(x @ W)}, x=([None, 8], "float32"))
    file = onnx.load(export_of(check(model)))
    next(node for node in file.graph.node if node.op_type == "Tanh").op_type = "Sigmoid"
    onnx.save(file, tmp_path / "wrong.onnx")
    stopped, set_aside = [], TfModel.set_aside
    monkeypatch.setattr(memory, "HEAVY_FILE_BYTES", 0)
    monkeypatch.setattr(TfModel, "set_aside", lambda self: set_aside(self) or stopped.append(self.worker._process))

    (finding,) = check(model, onnx=tmp_path / "wrong.onnx", on="ort").findings

    assert stopped and not any(stopped)
    assert "Sigmoid" in finding.ops and "a fresh export passes" in finding.next


def test_a_log_in_the_models_folder_may_grow_meanwhile(check, tmp_path, monkeypatch):
    model = saved_function(tmp_path / "m", lambda x: {"y": tf.tanh(x @ W * 2)}, x=([None, 8], "float32"))
    (model / "log").write_text("")
    load = TfModel._describe
    monkeypatch.setattr(TfModel, "_describe", lambda self: (model / "log").write_text("more") and load(self))

    assert check(model, on="ort").verdict == "pass"


def test_a_model_that_is_saved_again_meanwhile_gets_no_verdict(check, tmp_path, monkeypatch):
    """Its new outputs would count as noise, which would excuse anything."""
    model = saved_function(tmp_path / "m", lambda x: {"y": tf.sigmoid(x @ W * 9)}, x=([None, 8], "float32"))
    judge = outcomes.judge_trials
    monkeypatch.setattr(memory, "HEAVY_FILE_BYTES", 0)
    monkeypatch.setattr(outcomes, "judge_trials", lambda *given: os.utime(model / "saved_model.pb") or judge(*given))

    with pytest.raises(xrt.UsageError, match=r"saved_model\.pb changed while it was being checked"):
        check(model, on="ort")
