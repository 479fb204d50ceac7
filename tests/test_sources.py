"""Every form of model, and every kind of interface."""

import os
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tests.builders import export_of, saved_function, saved_keras
from tests.conftest import EXAMPLES
from xrt.sources.subject import openable

rng = np.random.default_rng(0)
KERNEL = rng.standard_normal((4, 3)).astype(np.float32)


def names(ports):
    return [port.name for port in ports]


def passes(report, targets=("tf:graph", "ort", "tract")):
    assert report.verdict == "pass", report.models[0].headline
    assert [run.target for run in report.runs if run.agrees] == list(targets)
    return report.models[0]


@pytest.mark.parametrize("suffix", ["keras", "h5"])
@pytest.mark.parametrize("version", [2, 3])
def test_keras_files(check, tmp_path, version, suffix):
    import keras
    import tf_keras

    library = {2: tf_keras, 3: keras}[version]
    x = library.Input((6, 6, 2), name="x")
    y = library.layers.BatchNormalization()(library.layers.DepthwiseConv2D(3)(x))
    library.Model(x, library.layers.Dense(3, activation="gelu", name="head")(y)).save(tmp_path / f"m.{suffix}")

    model = passes(check(tmp_path / f"m.{suffix}"))

    assert (names(model.inputs), names(model.outputs)) == (["x"], ["head" if version == 2 else "output_0"])


@pytest.fixture(scope="module")
def tf1(tmp_path_factory):
    """A SavedModel with a reference variable and a TensorFlow 1 branch, and the same graph frozen."""
    folder, v1 = tmp_path_factory.mktemp("tf1"), tf.compat.v1
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph, v1.Session() as session:
            x = v1.placeholder(tf.float32, [None, 4], name="x")
            hidden = tf.nn.relu(x @ v1.Variable(KERNEL, use_resource=False, name="w"), name="hidden")
            y = tf.identity(tf.cond(tf.reduce_mean(x) > 0, lambda: hidden * 2, lambda: hidden - 1), name="y")
            session.run(v1.global_variables_initializer())
            v1.saved_model.simple_save(session, str(folder / "model"), {"features": x}, {"scores": y})
            frozen = v1.graph_util.convert_variables_to_constants(session, graph.as_graph_def(), ["y"])
    finally:
        v1.enable_control_flow_v2()
    (folder / "frozen.pb").write_bytes(frozen.SerializeToString())
    return folder


def test_a_tensorflow_1_saved_model_and_frozen_graph(check, tf1):
    assert names(passes(check(tf1 / "model", on=["tf:graph", "ort"]), ["tf:graph", "ort"]).outputs) == ["scores"]
    assert names(passes(check(tf1 / "frozen.pb", on=["tf:eager", "ort"]), ["tf:eager", "ort"]).inputs) == ["x:0"]


def test_from_and_to_cut_at_tensors_and_layers(check, tf1):
    assert names(passes(check(tf1 / "frozen.pb", to=["hidden"])).outputs) == ["hidden:0"]
    middle = passes(check(EXAMPLES / "sigmoid_mlp", from_=["d1"], to=["d2"]))
    assert [port.shape for port in middle.inputs + middle.outputs] == [(None, 32), (None, 16)]


def test_an_onnx_file_alone_and_a_part_of_it(check):
    export = export_of(check(EXAMPLES / "sigmoid_mlp", on=["ort"]))

    passes(check(export), ["ort", "tract"])
    assert passes(check(export, to=["mlp/d1/Relu"]), ["ort", "tract"]).outputs[0].shape == (None, 32)


def test_a_builder_with_nested_inputs_and_outputs(check, tmp_path):
    (tmp_path / "model.py").write_text(
        """
import tensorflow as tf
from tensorflow import TensorSpec as Spec

class Net(tf.Module):
    def __init__(self):
        self.w = tf.Variable(tf.random.normal((3, 2)))

    @tf.function(input_signature=[{"a": Spec([None, 3]), "b": [Spec([None], tf.int32), Spec([None], tf.bool)]}])
    def __call__(self, x):
        y = x["a"] @ self.w
        return {"main": [y, tf.where(x["b"][1], x["b"][0] + 1, 0)], "flag": y[:, 0] > 0}

def build():
    return Net()
"""
    )

    model = passes(check(f"{tmp_path}/model.py:build"))

    assert (names(model.inputs), names(model.outputs)) == (["a", "b_0", "b_1"], ["flag", "main_0", "main_1"])
    assert sorted(os.listdir(tmp_path)) == ["model.py", "run0"]


def test_signature_chooses_among_several(check, tmp_path):
    module, spec = tf.Module(), [tf.TensorSpec([None, 2], name="x")]
    signatures = {
        "a": tf.function(lambda x: {"sine": tf.sin(x)}, input_signature=spec, autograph=False),
        "b": tf.function(lambda x: {"cosine": tf.cos(x)}, input_signature=spec, autograph=False),
    }
    tf.saved_model.save(module, str(tmp_path / "m"), signatures=signatures)

    assert names(passes(check(tmp_path / "m", signature="b")).outputs) == ["cosine"]
    with pytest.raises(Exception, match="several signatures"):
        check(tmp_path / "m")


def test_strings_are_drawn_from_the_vocabulary(check, tmp_path):
    module = tf.Module()
    module.table = tf.lookup.StaticHashTable(
        tf.lookup.KeyValueTensorInitializer(["cat", "dog", "émeu"], tf.range(1, 4, dtype=tf.int64)), 0
    )
    module.serve = tf.function(
        lambda word: tf.gather(KERNEL, module.table.lookup(word)), input_signature=[tf.TensorSpec([None], tf.string)]
    )
    tf.saved_model.save(module, str(tmp_path / "m"), signatures=module.serve)

    report = check(tmp_path / "m")

    assert passes(report, ["tf:graph", "ort"]).coverage.counts["table rows"] == (4, 4)
    assert any("tract" in text and "string" in text for text in report.unchecked)


def test_captured_constants_do_not_become_inputs(check, tmp_path):
    import keras
    import onnx

    report = check(
        saved_keras(tmp_path / "m.keras", keras.layers.Normalization(mean=[1, 2, 3], variance=[1, 4, 9]), (3,))
    )

    passes(report)
    assert [value.name for value in onnx.load(export_of(report)).graph.input] == ["x"]


def test_explicit_state_is_carried_between_calls(check, tmp_path):
    model = saved_function(tmp_path / "m", lambda x, h: {"next": tf.tanh(x + h @ KERNEL[:3])}, x=[1, 3], h=[1, 3])

    report = check(model, state={"next": "h"})

    assert passes(report) and report.runs[1].outputs[0].rows >= 3 * len(report.models[0].cases)


def test_blocking_ops_are_all_listed_and_a_working_cut_is_suggested(check, tmp_path):
    def serve(x):
        with tf.name_scope("front"):
            features = tf.math.lgamma(tf.abs(x) + 1) + tf.math.digamma(tf.abs(x) + 1)
            features = tf.math.bessel_i0e(features, name="features")
        return tf.nn.softmax(features @ KERNEL)

    model = saved_function(tmp_path / "m", serve, x=[None, 4])

    finding = check(model).findings[0]

    assert (finding.kind, finding.culprit) == ("invalid-graph", "export")
    assert {"Lgamma", "Digamma", "BesselI0e"} == set(finding.ops) and "in front" in finding.message
    passes(check(model, from_=[finding.next.split("--from ")[1].split(",")[0]]))


def test_python_runs_the_source_in_another_environment(check, tmp_path):
    """XRT_TEST_PYTHON can name an old one, such as tensorflow-cpu 2.8 on Python 3.9."""
    import sys

    other = tmp_path / "python"
    other.write_text(
        f'#!/bin/sh\ntouch "{tmp_path}/used"\nexec "{os.environ.get("XRT_TEST_PYTHON", sys.executable)}" "$@"\n'
    )
    other.chmod(0o755)

    report = check(saved_function(tmp_path / "m", lambda x: tf.nn.relu(x @ KERNEL), x=[None, 4]), python=other)

    passes(report)
    assert (tmp_path / "used").exists() and "python (--python)" in report.environment.versions


def test_a_path_that_tensorflow_on_windows_cannot_open_is_made_relative(tmp_path, monkeypatch):
    (tmp_path / "José").mkdir()
    monkeypatch.chdir(tmp_path / "José")

    assert [openable(Path("m"), windows) for windows in (True, False)] == ["m", str(tmp_path / "José" / "m")]
