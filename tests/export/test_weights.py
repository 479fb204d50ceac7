"""The weights stay out of the converter, yet the file comes out as folded as a stock one."""

import importlib

import keras
import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf
from tf2onnx import optimizer
from tf2onnx.graph import GraphUtil

from tests.builders import saved_keras
from tests.export.conftest import normal
from xrt.formats.onnx.export import attach, convert, private, resave, run, stock, weights
from xrt.formats.onnx.export.build import build
from xrt.formats.onnx.export.mendings import MENDINGS
from xrt.sources.tensorflow.freeze import freeze_function
from xrt.sources.tensorflow.frozen import Port
from xrt.sources.tensorflow.spec import SourceSpec


def exported(function, x, path):
    """The file's ops, once it has been seen to agree with `function`."""
    spec = tf.TensorSpec(x.shape)
    traced = tf.function(function, autograph=False).get_concrete_function(spec)
    converted = build(freeze_function(traced, [Port.of("x", spec)], [Port.of("y", traced.outputs[0])]), 18, MENDINGS)
    attach.save(converted.model, converted.constants, str(path))
    (y,) = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, {"x": x})
    np.testing.assert_allclose(y, function(x), rtol=1e-4, atol=1e-4)
    return [node.op_type for node in converted.model.graph.node]


@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_batch_norm_and_layout_are_folded_into_convolutions(package, tmp_path):
    keras = importlib.import_module(package)
    layers = keras.layers
    stack = [layers.Conv2D(32, 3), layers.BatchNormalization(), layers.ReLU(), layers.DepthwiseConv2D(7)]
    model = keras.Sequential([keras.Input((12, 12, 8)), *stack, layers.BatchNormalization()])
    rng = np.random.default_rng(0)
    model.set_weights([rng.uniform(0.01, 0.3, weight.shape) for weight in model.get_weights()])

    ops = exported(model, normal(2, 12, 12, 8), tmp_path / "model.onnx")

    assert ops == ["Transpose", "Conv", "Relu", "Conv", "Transpose"]


def test_what_is_computed_from_weights_alone_is_stored(tmp_path):
    kernel = tf.Variable(normal(64, 64))

    assert exported(lambda x: x @ tf.nn.l2_normalize(kernel, 0), normal(2, 64), tmp_path / "model.onnx") == ["MatMul"]


def test_equal_weights_are_stored_once(tmp_path):
    first, second = tf.Variable(normal(64, 64)), tf.Variable(normal(64, 64))
    exported(lambda x: tf.tanh(x @ first) @ second, normal(2, 64), tmp_path / "model.onnx")

    assert (tmp_path / "model.onnx").stat().st_size < 1.1 * 64 * 64 * 4


def test_weights_that_do_not_fit_a_protobuf_go_to_a_data_file(tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "EXTERNAL_ABOVE_BYTES", 100_000)
    first, second = tf.Variable(normal(130, 200)), tf.Variable(normal(200, 130))
    path = tmp_path / "model.onnx"
    exported(lambda x: tf.tanh(x @ first / 10) @ second, normal(2, 130), path)

    onnx.checker.check_model(path, full_check=True)
    assert path.stat().st_size < 2000
    assert (tmp_path / "model.onnx.data").stat().st_size >= 2 * 130 * 200 * 4


def residual(blocks):
    kernels = [tf.Variable(normal(3, 3, 4, 4) / (9 + index)) for index in range(blocks)]

    def function(x):
        for kernel in kernels:
            x = x + tf.nn.relu(tf.nn.conv2d(x, kernel, 1, "SAME"))
        return x

    return function


def test_the_work_of_moving_transposes_grows_with_the_graph(tmp_path, monkeypatch):
    visits, handle = [], private._Transposes._handle_nhwc_tranpose
    monkeypatch.setattr(private._Transposes, "_handle_nhwc_tranpose", lambda *a: visits.append(1) or handle(*a))
    counts = []
    for blocks in (4, 40):
        visits.clear()
        assert exported(residual(blocks), normal(1, 5, 5, 4), tmp_path / "model.onnx").count("Transpose") <= 3
        counts.append(len(visits))

    assert 0 < counts[1] <= 12 * counts[0]


def test_a_reshape_that_makes_an_output_keeps_its_rank():
    text = """<ir_version: 8, opset_import: ["" : 18]> g (float[N,1,H,W] x) => (float[N,H,W,1] y)
        <int64[4] order = {0, 2, 3, 1}> { s = Shape(x) p = Gather(s, order) y = Reshape(x, p) }"""
    graph = GraphUtil.create_graph_from_onnx_model(onnx.parser.parse_model(text))
    graph = optimizer.IdentityOptimizer().optimize(graph, 0)

    model = private.optimise(graph).make_model("")

    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    assert session.run(None, {"x": normal(2, 1, 3, 4)})[0].shape == (2, 3, 4, 1)


def test_a_fast_pass_that_raises_falls_back_to_the_public_optimiser(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(convert, "optimise", lambda graph: optimizer.renamed_in_a_later_release(graph))

    assert exported(residual(4), normal(1, 5, 5, 4), tmp_path / "model.onnx").count("Transpose") <= 3
    assert "renamed_in_a_later_release" in caplog.text


def test_any_other_error_in_the_fast_pass_is_raised(tmp_path, monkeypatch):
    monkeypatch.setattr(convert, "optimise", lambda graph: 1 / 0)

    with pytest.raises(ZeroDivisionError):
        exported(residual(1), normal(1, 5, 5, 4), tmp_path / "model.onnx")


@pytest.mark.parametrize("size", [0, 127, 128, 70_000])
def test_a_field_head_is_what_protobuf_writes(size):
    written = onnx.TensorProto(raw_data=bytes(size)).SerializeToString()

    assert private.field_head(onnx.TensorProto, "raw_data", size) + bytes(size) == written


@pytest.mark.parametrize("to", [(), ("second",)], ids=["whole", "cut"])
def test_stock_exports_a_model_too_large_for_one_file(to, tmp_path, monkeypatch):
    layers = [keras.layers.Dense(64, name=name) for name in ("first", "second", "third")]
    path = saved_keras(tmp_path / "model.keras", lambda x: layers[2](layers[1](layers[0](x))), (64,))
    monkeypatch.setattr(weights, "EXTERNAL_ABOVE_BYTES", 10_000)
    spec, x = SourceSpec("keras", str(path), str(tmp_path), keras=3, to=to), normal(2, 64)

    run.export_stock(resave.arguments(spec, str(tmp_path)), str(tmp_path / "model.onnx"), 18)

    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    hidden = layers[1](layers[0](x))
    np.testing.assert_allclose(session.run(None, {"x": x})[0], hidden if to else layers[2](hidden), atol=1e-4)
    assert (tmp_path / "model.onnx").stat().st_size < 10_000 < (tmp_path / "model.onnx.data").stat().st_size


def test_the_stock_commands_zip_becomes_a_file_with_external_data(tmp_path):
    import zipfile

    weight, path = np.arange(4096, dtype=np.float32), tmp_path / "m.onnx"
    model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 18]> g () => (float[4096] y) { y = Relu(w) }')
    tensor = model.graph.initializer.add(name="w", dims=[4096], data_type=1, data_location=onnx.TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="w_0")
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(stock.ZIPPED_MODEL, model.SerializeToString())
        archive.writestr("w_0", weight.tobytes())

    stock.unzip(["--large_model"], str(path))

    assert np.array_equal(onnx.numpy_helper.to_array(onnx.load(path).graph.initializer[0]), weight)
