"""Nobody is blamed, and nothing is said to cure, without an experiment that settles it."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from tests.builders import saved_function, saved_onnx
from tests.conftest import EXAMPLES
from xrt.diagnose.witnesses import IGNORED_BY_REFERENCE

rng = np.random.default_rng(0)
# onnxruntime pads a dilated pool as if it had no dilation. tract and the specification do not.
POOL = """g (float[N,2,9] x) => (float[N,2,?] y) {{
    [pool] y = AveragePool <kernel_shape = [3], dilations = [2], {}> (x) }}"""


def test_an_attribute_that_one_runtime_misapplies_does_not_convict_the_other(check, tmp_path):
    report = check(saved_onnx(tmp_path / "m.onnx", POOL.format('auto_pad = "SAME_UPPER"'), opset=19))

    assert report.verdict == "fail" and {finding.culprit for finding in report.findings} <= {"onnxruntime", "unknown"}
    assert report.findings[0].nodes == ("pool",) and report.findings[0].why and report.findings[0].next


@pytest.mark.parametrize("on", [["ort"], ["ort", "tract"]])
def test_a_runtime_that_runs_the_file_rightly_speaks_for_it_though_an_edit_cures_the_other(check, tmp_path, on):
    source = saved_onnx(tmp_path / "source.onnx", POOL.format("pads = [2, 2]"), opset=19)
    file = saved_onnx(tmp_path / "file.onnx", POOL.format('auto_pad = "SAME_UPPER"'), opset=19)

    errors = [finding for finding in check(source, onnx=file, on=on).findings if finding.severity == "error"]

    assert {(finding.culprit, finding.targets) for finding in errors} == {("onnxruntime", ("ort",))}


@pytest.mark.parametrize(("op", "key"), [(op, key) for op, keys in IGNORED_BY_REFERENCE.items() for key in keys])
def test_the_attributes_listed_as_ignored_by_the_reference_are(op, key):
    import onnxruntime

    gates = {"LSTM": 4, "GRU": 3, "RNN": 1}[op]
    value = {"activations": ["Tanh"] * (gates - 1), "clip": 0.1, "input_forget": 1}[key]
    shapes = {"x": (3, 1, 2), "w": (1, 2 * gates, 2), "r": (1, 2 * gates, 2)}
    feeds = {name: rng.standard_normal(shape).astype(np.float32) for name, shape in shapes.items()}

    def results(**attrs):
        inputs = [onnx.helper.make_tensor_value_info(name, 1, shape) for name, shape in shapes.items()]
        node = onnx.helper.make_node(op, list(shapes), ["y"], hidden_size=2, **attrs)
        graph = onnx.helper.make_graph([node], "g", inputs, [onnx.helper.make_tensor_value_info("y", 1, None)])
        model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 18)], ir_version=8)
        session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
        return ReferenceEvaluator(model).run(None, feeds)[0], session.run(None, feeds)[0]

    (reference, runtime), (reference_with, runtime_with) = results(), results(**{key: value})

    assert np.array_equal(reference, reference_with) and not np.allclose(runtime, runtime_with)


def test_a_stated_cure_is_a_file_that_passes(check):
    report = check(EXAMPLES / "sigmoid_mlp", onnx=EXAMPLES / "sigmoid_mlp_broken.onnx", on=["ort"])

    finding = report.findings[0]
    assert "restores agreement" in finding.why and finding.evidence["cure"]["whole"]
    cured = Path(report.models[0].folder) / finding.evidence["cure"]["file"]
    assert check(EXAMPLES / "sigmoid_mlp", onnx=cured, on=["ort"], seed=7).verdict == "pass"


def test_a_cure_holds_on_every_case_and_not_only_the_first(check, tmp_path):
    """On positive inputs Abs is the identity, so an edit that fits those fails on the others."""
    text = "g (float[N,4] x) => (float[N,4] y) {{ {} }}"
    source = saved_onnx(tmp_path / "source.onnx", text.format("a = Abs(x) y = Add(a, x)"))
    file = saved_onnx(tmp_path / "file.onnx", text.format("y = Sub(x, x)"))
    cases = [{"x": rng.uniform(1, 2, (1, 4)).astype("f")}, {"x": rng.uniform(-2, 2, (8, 4)).astype("f")}]

    report = check(source, onnx=file, inputs=cases, only_inputs=True, on=["ort"])

    assert report.verdict == "fail" and report.findings[0].culprit == "export"
    assert "stands where" not in report.findings[0].message
    cured = ReferenceEvaluator(f"{report.models[0].folder}/{report.findings[0].evidence['cure']['file']}")
    for feeds in cases:
        np.testing.assert_array_equal(cured.run(None, feeds)[0], np.abs(feeds["x"]) + feeds["x"])


@pytest.mark.parametrize(("layers", "whole"), [(2, True), (8, False)])
def test_one_edit_of_several_is_not_said_to_restore_agreement_alone(check, tmp_path, layers, whole):
    def chain(name, alpha):
        nodes = (f"h{i} = MatMul(a{i}, w) a{i + 1} = LeakyRelu <alpha = {alpha}> (h{i})" for i in range(layers))
        weight = np.linalg.qr(np.random.default_rng(1).standard_normal((6, 6)))[0].astype("f")
        return saved_onnx(
            tmp_path / name, f"g (float[N,6] a0) => (float[N,6] a{layers}) {{ {' '.join(nodes)} }}", w=weight
        )

    report = check(chain("source.onnx", 0.2), onnx=chain("file.onnx", 0.3), on=["ort"])

    cures = [finding for finding in report.findings if "cure" in finding.evidence]
    assert cures and all("other edit" in f.why for f in cures if "restores agreement" in f.why)
    assert not whole or all(finding.evidence["cure"]["whole"] for finding in cures)


def test_a_bug_report_holds_no_control_character(check, tmp_path):
    text = "g (float[N,4] x) => (float[N,4] y) {{ h = Neg(x) y = {}(h) }}"
    file = onnx.load(saved_onnx(tmp_path / "file.onnx", text.format("Sigmoid")))
    source = onnx.load(saved_onnx(tmp_path / "source.onnx", text.format("Tanh")))
    for name, model in (("file", file), ("source", source)):
        model.graph.node[1].name = "evil\x1b[2J\x07\u202e"
        onnx.save(model, tmp_path / f"{name}.onnx")

    report = check(tmp_path / "source.onnx", onnx=tmp_path / "file.onnx", on=["ort"])

    written = (Path(report.models[0].folder) / "repro" / "bug-report.md").read_text()
    assert "evil" in written and not set(written) & set("\x1b\x07\u202e")


def test_a_refusal_is_put_at_the_node_that_the_runtime_names(check, tmp_path):
    """tract refuses both of these in the same words, and names only one."""
    text = """g (float[N,4] x) => (float[?] y, float[?] z) {
        h = Neg(x) [first] y = Unique(x) [second] z = Unique(h) }"""
    for outputs in ("(float[?] y, float[?] z)", "(float[?] z, float[?] y)"):
        report = check(saved_onnx(tmp_path / "m.onnx", text.replace("(float[?] y, float[?] z)", outputs)), on=["tract"])

        (node,) = report.findings[0].nodes
        assert f'"{node}"' in report.runs[0].detail


def test_a_refused_shape_computation_is_named_and_not_the_node_that_it_serves(check, tmp_path):
    import tensorflow as tf

    def spread(x):
        x = tf.pad(x, [[0, 0], [4, 0], [0, 0]])
        pads, crops = tf.required_space_to_batch_paddings(tf.stack([tf.shape(x)[1]]), [2])
        return tf.batch_to_space(tf.tanh(tf.space_to_batch(x, [2], pads)), [2], crops)

    model = saved_function(tmp_path / "m", spread, x=[None, None, 8])

    report = check(model, on=["tract"])

    assert report.findings[0].culprit == "tract" and f'"{report.findings[0].nodes[-1]}"' in report.runs[0].detail


def test_no_runtime_is_blamed_for_refusing_a_file_that_the_checker_rejects(check, tmp_path):
    """tract runs it all the same."""
    text = "g (float[N,4] x) => (float[N,4] y) <{} c = {{2}}> {{ [scale] y = Mul(x, c) }}".format
    source, mixed = saved_onnx(tmp_path / "a.onnx", text("float")), saved_onnx(tmp_path / "b.onnx", text("double"))

    report = check(source, onnx=mixed, on="ort")

    assert {finding.culprit for finding in report.findings if finding.severity == "error"} == {"export"}
