"""Sources and results of unusual kinds or sizes."""

import numpy as np
import pytest
import tensorflow as tf

from tests.builders import export_of, saved_onnx
from tests.export.conftest import normal
from xrt.core.report import Verdict
from xrt.formats.onnx import model as onnx_model
from xrt.runtimes.tract import RUNTIME

ROWS = "g (float[N,3] x) => (int64 n, float[N,3] y) { s = Shape(x)\n n = Gather(s, axis)\n y = Tanh(x) }"
NAMED = "g (float[N,3] x) => (string[N] y) { i = ArgMax<axis=1, keepdims=0>(x)\n y = Gather(names, i) }"


def test_tract_returns_a_dynamic_size(tmp_path, check):
    path = saved_onnx(tmp_path / "model.onnx", ROWS, axis=np.int64(0))
    script = {"SETTINGS": {}}
    exec(RUNTIME.script(None, None), script)

    assert check(path, on=["tract"]).verdict is Verdict.PASS
    assert script["run"](str(path), {"x": normal(5, 3)}, ["n", "y"])[0] == 5


@pytest.mark.parametrize("names", [["cat", "dog", "TDim"], ["1", "2", "3"]])
def test_tract_is_not_blamed_for_a_class_name_that_its_api_cannot_return(names, tmp_path, check):
    report = check(saved_onnx(tmp_path / "model.onnx", NAMED, names=np.array(names, object)))

    assert report.verdict is Verdict.PASS
    assert any("cannot return string" in line for line in report.unchecked)


def test_a_cut_too_large_for_one_file_keeps_its_weights_beside_it(tmp_path, check, monkeypatch):
    text = "g (float[N,40] x) => (float[N,40] y) { h = MatMul(x, w)\n y = Tanh(h) }"
    monkeypatch.setattr(onnx_model, "MAX_INSIDE", 1000)

    report = check(saved_onnx(tmp_path / "model.onnx", text, w=normal(40, 40)), to=["h"])

    assert report.verdict is Verdict.PASS
    assert export_of(report).with_suffix(".onnx.data").stat().st_size >= 6400 > export_of(report).stat().st_size


def test_a_pass_names_the_signatures_that_it_left_out(tmp_path, check):
    module, spec = tf.Module(), [tf.TensorSpec([None, 3], name="x")]
    module.tanh, module.exp = tf.function(lambda x: tf.tanh(x), spec), tf.function(lambda x: tf.exp(x), spec)
    signatures = {"serving_default": module.tanh, "serve": module.tanh, "embed": module.exp}
    tf.saved_model.save(module, str(tmp_path / "model"), signatures=signatures)

    report = check(tmp_path / "model", on=["ort"])

    assert report.verdict is Verdict.PASS
    assert [line for line in report.unchecked if "signature" in line] == [
        "The signature embed: pass --signature embed."
    ]
