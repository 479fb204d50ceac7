"""tract's own forms and devices, the two further runtimes, and the cost of each target."""

import json
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
from keras import layers

from tests.builders import saved_keras, saved_onnx
from xrt.extend import LoadRequest
from xrt.render import view

POOLED = """g (float[1,1,6,6] x) => (float[1,1,H,W] y) {{
    y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], count_include_pad=1, ceil_mode={}>(x) }}"""


def causal(x):
    for rate in (1, 2, 4):
        x = layers.Conv1D(8, 3, padding="causal", dilation_rate=rate, activation="relu")(x)
    return layers.Dense(2)(layers.GRU(8, return_sequences=True)(x))


def test_a_causal_stack_with_a_gru_passes_in_every_form(check, tmp_path):
    report = check(saved_keras(tmp_path / "m.keras", causal, (None, 3)), on=["tract:pulse", "tract:nnef", "tract:f16"])

    pulse, nnef, half = report.runs
    assert (report.verdict, pulse.delay, [finding.code for finding in report.findings if finding.kind != "mended"]) == (
        "pass",
        0,
        ["narrow-by-design"],
    )
    assert nnef.cost.bytes == Path(report.models[0].folder, nnef.file).stat().st_size
    assert half.outputs[0].error > 1e-4 > pulse.outputs[0].error


def test_a_stream_reports_its_delay_and_the_frames_that_it_leaves_out(check, tmp_path):
    def strided(x):
        return layers.Conv1D(4, 5, padding="same")(layers.Conv1D(4, 3, 3)(layers.Conv1D(4, 3, padding="same")(x)))

    model = saved_keras(tmp_path / "m.keras", strided, (None, 3))
    report, unfit = check(model, on="tract:pulse"), check(model, on="tract:pulse", pulse=4, diagnosis_time=0)

    assert (report.verdict, report.runs[0].delay, unfit.runs[0].status) == ("pass", 3, "cannot-run")
    assert "pulses of 12" in report.runs[0].notice and "are not compared" in report.runs[0].notice


def test_a_model_with_two_free_axes_streams_along_the_one_that_is_named(check, tmp_path):
    model = saved_onnx(tmp_path / "m.onnx", "g (float[N,A,B] x) => (float[N,A,B] y) { y = Tanh(x) }")

    unclear, named = check(model, on="tract:pulse"), check(model, on="tract:pulse", pulse_axis=2)

    assert (unclear.verdict, named.verdict) == ("inconclusive", "pass") and "--pulse-axis" in unclear.runs[0].detail


def test_what_the_archive_loses_is_blamed_on_tract(check, tmp_path):
    wrong, right = (check(saved_onnx(tmp_path / "m.onnx", POOLED.format(mode)), on="tract:nnef") for mode in (1, 0))

    assert (wrong.findings[0].culprit, wrong.findings[0].ops, right.verdict) == ("tract", ("AveragePool",), "pass")
    assert subprocess.run([sys.executable, Path(wrong.models[0].folder, wrong.findings[0].repro)]).returncode == 1


@pytest.mark.parametrize(("floor", "codes"), [(1e-12, ["out-of-range"]), (1e-3, ["narrow-by-design"])])
def test_a_constant_that_float16_cannot_hold_is_named(check, tmp_path, floor, codes):
    text = "g (float[N,4] x) => (float[N,4] y) { r = Relu(x) m = Max(r, floor) y = Div(r, m) }"

    report = check(saved_onnx(tmp_path / "m.onnx", text, floor=np.float32(floor)), on="tract:f16")

    assert [finding.code for finding in report.findings][:1] == codes


def test_all_adds_the_runtimes_that_are_present_and_no_form(check, tmp_path):
    model = saved_keras(tmp_path / "m.keras", lambda x: layers.Conv1D(2, 3, activation="tanh")(x), (8, 3))
    report = check(check(model, on="ort").models[0].folder + "/model.onnx", on="all", cost=True)

    assert {run.target for run in report.runs if run.agrees} == {"ort", "ort:noopt", "tract", "opencv", "openvino"}
    assert all(run.cost.alone and run.cost.runs > 2 and run.cost.call_seconds > 0 for run in report.runs)
    assert view.screen(report).count(" a call on case ") == 5


def test_a_device_that_is_not_there_is_absent(check, tmp_path):
    report = check(
        saved_onnx(tmp_path / "m.onnx", POOLED.format(0)),
        on="tract@metal" if sys.platform != "darwin" else "tract@cuda",
    )

    assert (report.verdict, report.runs[0].status) == ("inconclusive", "absent")


def test_nodes_that_tract_leaves_on_the_cpu_are_counted(tmp_path, monkeypatch):
    from xrt.runtimes.tract import adapter

    cpu = adapter.tract.runtime_for_name("cpu")
    monkeypatch.setattr(
        adapter.tract, "runtime_for_name", lambda name: types.SimpleNamespace(name=lambda: name, prepare=cpu.prepare)
    )
    path = saved_onnx(tmp_path / "m.onnx", "g (float[2,4] x) => (float[2,4] y) { y = Tanh(x) }")
    session = adapter.load(LoadRequest(str(path), device="cuda", inputs=("x",), outputs=("y",)))
    session.run({"x": np.ones((2, 4), np.float32)})

    assert vars(session.placement()) == {"placed": 0, "total": 1, "elsewhere": ("Tanh",)}


def test_replay_takes_many_folders_and_survives_a_bad_one(check, cli, tmp_path):
    folders = [check(saved_onnx(tmp_path / "m.onnx", POOLED.format(0))).models[0].folder for _ in range(2)]

    done = cli("replay", *folders, tmp_path / "nothing", "--out", "out", "--json", "-")

    models = json.loads(done.stdout)["models"]
    assert (done.returncode, [(m["name"], m["verdict"]) for m in models]) == (
        2,
        [("m", "pass"), ("m-2", "pass"), ("nothing", None)],
    )
    assert (tmp_path / "out" / "m-2" / "report.json").exists()
