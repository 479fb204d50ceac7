import os
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

import xrt
from tests.conftest import ROOT
from tests.usage.conftest import WEIGHTS

ROWS = np.random.default_rng(1).normal(size=(4, 3)).astype(np.float32)


def python(*arguments):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=environment)


def reference(report):
    with np.load(Path(report.models[0].folder) / "io.npz") as arrays:
        return arrays[report.models[0].outputs[0].name]


@pytest.mark.parametrize("custom", [False, True], ids=["stock", "custom"])
@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_a_live_keras_model_is_checked_with_its_own_weights(check, package, custom):
    keras = pytest.importorskip(package)

    class Double(keras.layers.Layer):
        def call(self, x):
            return 2 * x

    x = keras.Input((3,), name="x")
    model = keras.Model(x, keras.layers.Dense(2)(Double()(x) if custom else x), name="live")

    report = xrt.assert_passes(check(model, inputs={"x": ROWS}, on="ort"))

    assert report.models[0].name == "live"
    np.testing.assert_allclose(reference(report), model(ROWS), atol=1e-5)


def test_what_is_no_model_is_refused(check):
    with pytest.raises(xrt.UsageError, match="A dict is no Keras model"):
        check({})


def test_a_failed_assertion_shows_the_diagnosis(project, workers):
    with pytest.raises(AssertionError) as caught:
        xrt.assert_passes("good.onnx", onnx="lost.onnx", workers=workers)

    assert str(caught.value).startswith("FAIL")
    assert " ".join(caught.value.report.findings[0].message.split()[:4]) in " ".join(str(caught.value).split())


def test_shared_workers_follow_a_change_of_directory(project, workers, monkeypatch):
    Path("inner").mkdir()
    Path("inner/good.onnx").write_bytes(Path("lost.onnx").read_bytes())
    Path("inner/other.onnx").write_bytes(Path("lost.onnx").read_bytes())
    Path("other.onnx").write_bytes(Path("good.onnx").read_bytes())

    assert xrt.check("good.onnx", onnx="other.onnx", workers=workers).verdict == "pass"
    monkeypatch.chdir("inner")
    assert xrt.check("good.onnx", onnx="other.onnx", workers=workers).verdict == "pass"
    assert xrt.check("good.onnx", onnx="../good.onnx", workers=workers, diagnosis_time=0).verdict == "fail"


def test_the_same_rows_in_each_form_give_the_same_reference(project, check):
    np.save("rows.npy", ROWS.astype(">f8"))
    Path("rows.json").write_text(str(ROWS.tolist()))
    Path("rows.csv").write_text("\n".join(";".join(map(str, row)).replace(".", ",") for row in ROWS.tolist()))

    forms = (ROWS, "rows.npy", "rows.json", "x=rows.csv")
    outputs = [reference(check("good.onnx", inputs=form, only_inputs=True, on="ort")) for form in forms]

    np.testing.assert_allclose(outputs[0], 1 / (1 + np.exp(-ROWS @ WEIGHTS)), atol=1e-6)
    assert all(np.array_equal(output, outputs[0]) for output in outputs)


@pytest.mark.parametrize(("slip", "verdict"), [(0, "pass"), (0.001, "fail")])
def test_outputs_stored_as_text_are_checked_to_their_last_digit(project, check, slip, verdict):
    outputs = 1 / (1 + np.exp(-ROWS @ WEIGHTS)) + slip
    np.savetxt("rows.csv", np.hstack([ROWS, outputs]), ["%.9g"] * 3 + ["%.4f"] * 2, ",", header="a,b,c,y_0,y_1")

    assert check("good.onnx", inputs="rows.csv", on="ort").verdict == verdict


def test_the_plugin_imports_nothing_heavy():
    done = python("-c", "import sys, xrt.pytest_plugin; print(*sys.modules)")

    assert "pytest" in done.stdout.split()
    assert not {"numpy", "pydantic", "rich", "xrt.api"} & set(done.stdout.split())


def test_the_plugin_fails_a_test_with_the_diagnosis_and_keeps_its_folder(project):
    Path("test_models.py").write_text(
        "def test_good(xrt_assert): xrt_assert('good.onnx')\n"
        "def test_lost(xrt_assert): xrt_assert('good.onnx', onnx='lost.onnx', diagnosis_time=0)\n"
    )

    done = python("-m", "pytest", "-p", "xrt.pytest_plugin", "--xrt-out", "kept", "test_models.py")

    assert "1 failed, 1 passed" in done.stdout
    assert "error / allowed" in done.stdout and "api.py:" not in done.stdout
    assert (project / "kept/test_models.py-test_lost/1/report.json").exists()


def test_every_public_name_exists():
    assert all(getattr(xrt, name) for name in xrt.__all__)


def test_a_typer_that_cannot_show_help_beside_a_current_click_is_not_allowed():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = next(each for each in map(Requirement, project["dependencies"]) if each.name == "typer")

    assert "0.15.1" not in wanted.specifier


@pytest.mark.parametrize("command", [[], ["check"], ["replay"]])
def test_help_shows_no_python_types(cli, command):
    text = cli(*command, "--help").stdout

    assert "--help" in text and not any(oddity in text for oddity in ("<bool>", "<list", "[[", "{"))
