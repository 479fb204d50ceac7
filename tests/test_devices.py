"""Devices. The tests marked `hardware` need the real thing: scripts/test -m hardware"""

import sys

import pytest

from tests.conftest import EXAMPLES
from xrt.core.environment import has_nvidia_gpu

MLP, CNN = EXAMPLES / "sigmoid_mlp", EXAMPLES / "cnn.keras"
no_gpu = pytest.mark.skipif(has_nvidia_gpu() or sys.platform == "darwin", reason="this machine has an accelerator")
nvidia = pytest.mark.skipif(not has_nvidia_gpu(), reason="needs an NVIDIA GPU")
mac = pytest.mark.skipif(sys.platform != "darwin", reason="needs a Mac")


@no_gpu
@pytest.mark.parametrize(
    ("target", "missing"), [("ort@cuda", "CUDA"), ("tf:graph@GPU:0", "no GPU:0"), ("ort@coreml", "coreml")]
)
def test_an_absent_device_is_inconclusive_and_named(check, target, missing):
    report = check(MLP, on=[target, "ort"])

    assert report.exit_code == 3
    assert [(run.target, run.status) for run in report.runs] == [(target, "absent"), ("ort", "ok")]
    assert missing.lower() in report.models[0].headline.lower()


def test_modes_that_do_not_apply_are_unchecked_under_all_and_never_a_pass_by_name(check, tmp_path):
    import tensorflow as tf

    from tests.builders import saved_function

    model = saved_function(tmp_path / "m", lambda x: tf.image.resize(x, (5, 5), "area"), x=[1, 8, 8, 1])

    unchecked = " ".join(check(model, on=["all"]).unchecked)

    assert "tf:xla: XLA cannot compile" in unchecked and "tf:predict: predict needs a Keras model" in unchecked
    assert check(model, on=["tf:predict"]).exit_code == 3
    refused = check(model, on=["tf:xla"], diagnosis_time=0)
    assert (refused.verdict, refused.findings[0].kind) == ("fail", "cannot-run")


@pytest.mark.hardware
@pytest.mark.parametrize(
    "target",
    [
        *(
            pytest.param(name, marks=nvidia)
            for name in ("ort@cuda", "tf:graph@GPU:0", "tf:xla@GPU:0", "tf:eager@GPU:0")
        ),
        *(pytest.param(name, marks=mac) for name in ("ort@coreml", "tf:graph@GPU:0")),
    ],
)
def test_a_healthy_model_passes_on_the_device_and_really_runs_there(check, target):
    report = check(CNN, on=[target])

    assert report.verdict == "pass"
    assert report.runs[0].placement.placed > 0


@pytest.mark.hardware
@nvidia
def test_a_broken_export_is_not_excused_as_tf32(check):
    report = check(MLP, onnx=EXAMPLES / "sigmoid_mlp_broken.onnx", on=["ort@cuda"])

    assert (report.verdict, report.findings[0].culprit) == ("fail", "export")
