import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import xrt
from tests.builders import saved_function, saved_keras
from tests.conftest import EXAMPLES
from tests.plugins.build import build
from xrt.sources.tensorflow.plugins import VARIABLE

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler"
)
MLP = EXAMPLES / "sigmoid_mlp"


@pytest.fixture
def under(tmp_path, monkeypatch):
    """Check with a plugin installed. Plugins cannot be unloaded, so each check has workers of its own."""

    def run(library, model=MLP, **options):
        monkeypatch.setenv(VARIABLE, str(library if isinstance(library, Path) else build(library, tmp_path)))
        return xrt.check(model, out=tmp_path / "run", no_cache=True, **options)

    return run


def errors(report):
    return [finding for finding in report.findings if finding.severity == "error"]


def agreeing(report):
    return {run.target for run in report.runs if run.agrees}


def test_a_plugin_that_corrupts_the_export_fails_though_the_delivered_file_is_right(under):
    report = under("wrong_export")

    assert {finding.culprit for finding in errors(report)} == {"plugin"}
    assert "libwrong_export.so corrupts the export" in report.findings[0].message
    assert {"Relu", "Sigmoid"} <= {op for finding in errors(report) for op in finding.ops}
    assert {"ort", "tract", "tf:graph+libwrong_export.so"} <= agreeing(report)


def other_environment(folder, converter):
    """This interpreter under another name. Without `converter`, it cannot see tf2onnx or onnx."""
    site, hidden = Path(np.__file__).parent.parent, () if converter else ("tf2onnx", "onnx")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (own,) = folder.glob("lib/*/site-packages")
    for entry in site.iterdir():
        if entry.name.split("-")[0] not in hidden and entry.suffix != ".pth":
            (own / entry.name).symlink_to(entry)
    return folder / "bin" / "python"


@pytest.mark.parametrize("converter", [True, False])
def test_a_plugin_that_corrupts_exports_is_named_through_another_environment(under, tmp_path, converter):
    report = under("wrong_export", python=other_environment(tmp_path / "env", converter))

    assert ("tf2onnx (--python)" in report.environment.versions) == converter
    assert {finding.culprit for finding in errors(report)} == {"plugin"}
    assert "libwrong_export.so corrupts the export" in report.findings[0].message
    assert {"ort", "tract"} <= agreeing(report)


def test_a_plugin_that_leaves_exports_alone_is_not_blamed_for_them_through_another_environment(under, tmp_path):
    report = under("wrong_runtime", python=other_environment(tmp_path / "env", False), diagnosis_time=1)

    assert "export+libwrong_runtime.so" in agreeing(report)


def test_a_plugin_that_corrupts_graph_mode_is_located_and_its_repro_needs_the_plugin(under, tmp_path):
    report = under("wrong_runtime")

    finding = report.findings[0]
    assert (finding.culprit, finding.layer, finding.ops[-1]) == ("plugin", "d1", "Relu")
    assert "libwrong_runtime.so corrupts TensorFlow's own answer" in finding.message
    assert f"unset {VARIABLE}" in finding.next
    assert {"tf:eager+libwrong_runtime.so", "export+libwrong_runtime.so"} <= agreeing(report)
    clean = {name: value for name, value in os.environ.items() if name != VARIABLE}
    assert (
        subprocess.run([sys.executable, tmp_path / "run" / finding.repro], env=clean, capture_output=True).returncode
        == 0
    )


def test_a_wrong_kernel_in_a_site_folder_is_found_and_named_with_its_package(tmp_path, monkeypatch):
    site = tmp_path / "site-packages"
    (site / "tensorflow-plugins").mkdir(parents=True)
    shutil.copy(build("fake_device", tmp_path), site / "tensorflow-plugins")
    (site / "fakery-1.2.dist-info").mkdir()
    (site / "fakery-1.2.dist-info" / "METADATA").write_text("Name: fakery\nVersion: 1.2\n")
    (site / "fakery-1.2.dist-info" / "RECORD").write_text("tensorflow-plugins/libfake_device.so,,\n")
    monkeypatch.setenv("PYTHONPATH", str(site))

    report = xrt.check(MLP, out=tmp_path / "run", no_cache=True)

    finding = report.findings[0]
    assert (finding.culprit, finding.ops) == ("plugin", ("Relu",))
    assert "libfake_device.so (fakery 1.2) corrupts TensorFlow's own answer" in finding.message
    assert "pip uninstall fakery" in finding.next
    assert {"tf:graph", "ort", "tract"} <= agreeing(report)


def test_a_harmless_plugin_passes_and_was_really_tried(under):
    report = under("harmless")

    assert report.verdict == "pass"
    assert {"tf:eager+libharmless.so", "tf:graph+libharmless.so", "export+libharmless.so"} <= agreeing(report)


def test_a_plugin_that_stops_the_import_is_a_finding_and_the_check_still_runs(under, tmp_path):
    (tmp_path / "libjunk.so").write_bytes(b"not a library")

    report = under(tmp_path / "libjunk.so")

    assert [(finding.kind, finding.culprit) for finding in errors(report)] == [("cannot-run", "plugin")]
    assert agreeing(report) == {"tf:graph", "ort", "tract"}


def clip_text_encoder(ids, activation):
    """CLIP's text tower in small: causal pre-norm blocks, then the state at the highest id, projected."""
    from keras import layers, ops

    def flat_dense(x, width):  # a rank-2 product is a MatMul, which the test device has
        return ops.reshape(layers.Dense(width)(ops.reshape(x, (-1, x.shape[-1]))), (-1, ids.shape[1], width))

    x = layers.Embedding(64, 32, embeddings_initializer="random_normal")(ids) * 10
    for _ in range(2):
        normed = layers.LayerNormalization(epsilon=1e-5)(x)
        x = x + layers.MultiHeadAttention(2, 16)(normed, normed, use_causal_mask=True)
        x = x + flat_dense(activation(flat_dense(layers.LayerNormalization(epsilon=1e-5)(x), 64)), 32)
    last = ops.expand_dims(ops.one_hot(ops.argmax(ids, 1), ids.shape[1]), -1)
    return layers.Dense(16, use_bias=False)(ops.sum(layers.LayerNormalization(epsilon=1e-5)(x) * last, 1))


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    from keras import ops

    def activation(x):
        return x * ops.sigmoid(1.702 * x) + 0.1 * ops.relu(x * 2)

    return saved_keras(
        tmp_path_factory.mktemp("clip") / "clip.keras", lambda ids: clip_text_encoder(ids, activation), (8,), "int32"
    )


def test_a_clip_text_encoder_passes_in_every_mode(check, clip):
    report = check(clip, on=["all"])

    assert report.verdict == "pass"
    modes = {"tf:eager", "tf:graph", "tf:xla", "tf:predict", "ort", "ort:noopt"}
    assert agreeing(report) == modes | {"tract", "openvino", "opencv"}
    assert next(run.detail for run in report.runs if run.target == "tf:predict") == "predict did not use XLA"


def test_tf32_is_precision_with_its_size_effect_and_switch(under, clip):
    report = under("tf32", clip, on=["tf:eager@FAKE:0"])

    finding, run = report.findings[0], report.runs[0]
    assert (report.verdict, finding.kind) == ("pass", "precision")
    assert "TF32" in finding.message and "decisions flip" in finding.effect
    assert "enable_tensor_float_32_execution(False)" in finding.next
    assert 0 < run.placement.placed < run.placement.total
    assert "MatMul" not in run.placement.elsewhere and "Softmax" in run.placement.elsewhere


def test_a_real_fault_is_not_excused_as_tf32(under, clip):
    report = under("wrong_tf32", clip, on=["tf:eager@FAKE:0"])

    assert report.verdict == "fail"
    assert (report.findings[0].culprit, report.findings[0].ops) == ("plugin", ("Relu",))


def test_a_device_that_ran_nothing_is_never_a_pass(under, tmp_path):
    import tensorflow as tf

    report = under("fake_device", saved_function(tmp_path / "tanh", tf.tanh, x=[None, 3]), on=["tf:graph@FAKE:0"])

    assert (report.verdict, report.runs[0].status) == ("inconclusive", "absent")
    assert "fell back to the CPU" in report.runs[0].detail


def test_a_plugin_registered_as_gpu_is_the_one_blamed_for_that_device(under, tmp_path):
    import tensorflow as tf

    model = saved_function(tmp_path / "relu", lambda x: tf.sigmoid(tf.nn.relu(x)), x=[None, 3])

    report = under("fake_gpu", model, on=["tf:graph@GPU:0"], diagnosis_time=60)

    assert (report.findings[0].culprit, report.findings[0].ops) == ("plugin", ("Relu",))
    assert (report.runs[0].placement.placed, report.runs[0].placement.total) == (2, 2)
