"""Models and files as people have them, which stock tf2onnx or Keras itself refuses."""

import importlib
import io
import zipfile

import h5py
import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2, struct_pb2

from tests.builders import export_of, saved_function
from tests.export.conftest import normal
from xrt import UsageError

SPEC = [tf.TensorSpec([None, 4], tf.float32, "x")]


def repacked(path, member, change):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in parts.items():
            archive.writestr(name, change(data) if name == member else data)
    return path


def gives(check, path, model, **options):
    """Whether the file passes, and has the answers of the model as it was before saving."""
    x = normal(3, *model.input_shape[1:])
    report = check(path, inputs=[{"x": x, "output": np.asarray(model(x))}], on=["ort"], **options)
    return report.verdict == "pass"


def test_an_initialiser_that_keras_no_longer_knows_does_not_matter(check, tmp_path):
    model = keras.Sequential([keras.Input((4,), name="x"), keras.layers.Dense(2, kernel_regularizer="l2")])
    model.save(path := tmp_path / "m.keras")
    repacked(path, "config.json", lambda text: text.replace(b'"GlorotUniform"', b'"OfOld"').replace(b'"L2"', b'"L9"'))

    assert gives(check, path, model)


def test_a_keras_2_file_from_windows(check, tmp_path):
    import tf_keras

    def with_backslashes(data):
        with h5py.File(io.BytesIO(data)) as old, h5py.File(buffer := io.BytesIO(), "w") as new:
            old.visit(names.append)
            for name in (name for name in names if name.endswith("/vars")):
                old.copy(name, new.require_group(name.removesuffix("/vars").replace("/", "\\")), "vars")
            new.require_group("vars")
        return buffer.getvalue()

    model, names = tf_keras.Sequential([tf_keras.Input((4,), name="x"), tf_keras.layers.Dense(2)]), []
    model.save(path := tmp_path / "m.keras")

    assert gives(check, repacked(path, "model.weights.h5", with_backslashes), model)


def test_a_module_that_was_saved_with_no_signature(check, tmp_path):
    class Policy(tf.Module):
        @tf.function
        def __call__(self, x):
            return tf.tanh(x @ self.w)

    policy = Policy()
    policy.w = tf.Variable(normal(4, 3))
    policy(normal(1, 4))
    tf.saved_model.save(policy, str(tmp_path / "m"))

    assert check(tmp_path / "m", on=["ort"]).verdict == "pass"


def test_a_type_that_only_another_function_needs(check, tmp_path):
    module = tf.Module()
    module.w = tf.Variable(normal(4, 3))
    module.act = tf.function(lambda x: {"y": tf.tanh(x @ module.w)}, input_signature=SPEC)
    module.other = tf.function(lambda x: tf.RaggedTensor.from_tensor(x), input_signature=SPEC)
    tf.saved_model.save(module, str(tmp_path / "m"), signatures=module.act)
    saved = saved_model_pb2.SavedModel.FromString((file := tmp_path / "m" / "saved_model.pb").read_bytes())
    for function in saved.meta_graphs[0].object_graph_def.concrete_functions.values():
        if function.output_signature.HasField("type_spec_value"):
            kind = function.output_signature.type_spec_value
            kind.type_spec_class, kind.type_spec_class_name = struct_pb2.TypeSpecProto.REGISTERED_TYPE_SPEC, "lib.Own"
    file.write_bytes(saved.SerializeToString())

    assert check(tmp_path / "m", on=["ort"]).verdict == "pass"


def test_a_placeholder_takes_its_rank_from_the_first_kernel(check, tmp_path):
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, None, name="x")
        tf.nn.conv2d(x / 255, normal(3, 3, 2, 4), 1, "SAME", name="y")
    (tmp_path / "m.pb").write_bytes(graph.as_graph_def().SerializeToString())

    report = check(tmp_path / "m.pb", on=["ort"])

    assert report.verdict == "pass" and report.models[0].inputs[0].shape == (None, None, None, 2)


@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_a_mixed_model_is_exported_in_float32_on_request(check, tmp_path, package):
    library = importlib.import_module(package)

    def built(policy):
        layers = [library.layers.Dense(8, "tanh", dtype=policy), library.layers.Dense(2, dtype=policy)]
        return library.Sequential([library.Input((4,), name="x"), *layers])

    mixed, plain = built("mixed_bfloat16"), built("float32")
    plain.set_weights(mixed.get_weights())
    mixed.save(path := tmp_path / "m.keras")

    assert "--float32" in (check(path, on=["ort"]).findings[0].next or "")
    assert gives(check, path, plain, float32=True)


def test_float32_is_refused_for_a_graph_whose_types_are_fixed(check, tmp_path):
    with pytest.raises(UsageError, match="needs a Keras model"):
        check(saved_function(tmp_path / "m", lambda x: x + 1, x=[None, 4]), float32=True)


def test_counts_of_looked_up_words_stay_in_their_rows(check, tmp_path):
    port = keras.Input((2,), dtype="string", name="x")
    counts = keras.layers.StringLookup(vocabulary=["oslo", "lima"], output_mode="count")(port)
    keras.Model(port, keras.layers.Dense(2)(counts)).save(tmp_path / "m.keras")

    report = check(tmp_path / "m.keras", on=["ort"])

    assert report.verdict == "pass" and "bincount" in report.mendings


def test_a_given_state_of_one_row_still_becomes_a_recurrent_op(check, tmp_path):
    module, cell = tf.Module(), keras.layers.GRU(3)
    cell.build((None, None, 4))
    module.weights = [weight.value for weight in cell.weights]

    def serve(x, h):
        rows = tf.reshape(x, [tf.size(x) // 20, 5, 4])
        rows.set_shape([1, 5, 4])  # which no op records, as in tf.signal.frame
        return {"y": cell(rows, initial_state=[h])}

    specs = [tf.TensorSpec([None], name="x"), tf.TensorSpec([1, 3], name="h")]
    tf.saved_model.save(module, str(tmp_path / "m"), signatures=tf.function(serve, input_signature=specs))

    report = check(tmp_path / "m", shape={"x": [20]}, on=["ort"])

    assert report.verdict == "pass" and "Loop" not in {n.op_type for n in onnx.load(export_of(report)).graph.node}


def test_the_first_state_is_saved_beside_the_first_case(check, tmp_path):
    module = tf.Module()
    module.total = tf.Variable(start := normal(1, 4))
    serve = tf.function(lambda x: {"y": module.total.assign_add(x)}, input_signature=[tf.TensorSpec([1, 4], name="x")])
    tf.saved_model.save(module, str(tmp_path / "m"), signatures=serve)

    saved = np.load(export_of(check(tmp_path / "m", on=["ort"])).with_name("io.npz"))

    np.testing.assert_array_equal(saved["state_0_in"], start)
    np.testing.assert_allclose(saved["y"], saved["x"] + start)
