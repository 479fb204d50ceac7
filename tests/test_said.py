"""A pass says what it leaves out."""

import numpy as np
import pytest

from tests.builders import saved_onnx

PORTS = "g ({}) => ({}) {{ sum = Add(query, item) gap = Sub(query, item) }}"
INPUTS, OUTPUTS = ["float[N,4] query", "float[N,4] item"], ["float[N,4] sum", "float[N,4] gap"]


@pytest.mark.parametrize(("step", "sides"), [((1, 1), None), ((-1, 1), "inputs"), ((-1, -1), "inputs and outputs")])
def test_ports_in_another_order_are_a_warning(check, tmp_path, step, sides):
    source = saved_onnx(tmp_path / "source.onnx", PORTS.format(", ".join(INPUTS), ", ".join(OUTPUTS)))
    file = saved_onnx(
        tmp_path / "file.onnx", PORTS.format(", ".join(INPUTS[:: step[0]]), ", ".join(OUTPUTS[:: step[1]]))
    )

    report = check(source, onnx=file)

    warnings = [(f.code, f.evidence["side"]) for f in report.findings if f.severity == "warning"]
    assert report.verdict == "pass" and warnings == [("port-order", sides)] * bool(sides)


def test_the_headline_names_a_default_target_that_could_not_take_the_model(check, tmp_path):
    text = "g (string[N] s, float[N] x) => (float[N] y) { same = Equal(s, word) y = Where(same, x, zero) }"
    model = saved_onnx(tmp_path / "m.onnx", text, opset=19, word=np.array(["a"], object), zero=np.float32(0))

    report = check(model, inputs={"s": ["a", "b"], "x": [1.0, 2.0]})

    assert report.verdict == "pass" and report.models[0].skipped == ("tract",)
    assert "tract cannot take this model and did not run" in report.models[0].headline
