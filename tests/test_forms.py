import json
import os
import shutil
import zipfile

import h5py
import numpy as np
import onnx
import pytest

from tests.builders import saved_function, saved_keras, saved_onnx
from xrt import UsageError, Verdict
from xrt.sources import forms


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    import keras
    import tensorflow as tf

    folder = tmp_path_factory.mktemp("forms")
    for name in ("m.keras", "m.h5"):
        saved_keras(folder / name, keras.layers.Dense(2), [3])
    keras.models.load_model(folder / "m.keras").save_weights(folder / "m.weights.h5")
    saved_function(folder / "saved", lambda x: x + 1, x=[None, 3])
    tf.train.Checkpoint(step=tf.Variable(1)).save(str(folder / "checkpoints" / "c"))
    saved_onnx(folder / "m.onnx", "m (float[N, 3] x) => (float[N, 3] y) { y = Mul(x, w) }", w=np.float32([1, 2, 3]))
    return folder


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("absent.keras", None, "does not exist"),
        ("absent.py:build", None, "does not exist"),
        *((f"empty.{suffix}", b"", "is empty") for suffix in ("keras", "h5", "pb", "onnx")),
        ("pointer.onnx", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("text.h5", b"<html>404</html>", "neither a zip archive nor HDF5"),
        ("text.pb", b"<html>404</html>", "not a frozen TensorFlow graph"),
        ("architecture.json", b"{}", "no weights"),
        ("script.py", b"pass", "needs the name of a function"),
        ("model.tflite", b"TFL3", "no model that xrt reads"),
    ],
)
def test_a_file_that_is_no_model_is_named_with_its_cause(check, tmp_path, name, content, cause):
    if content is not None:
        (tmp_path / name).write_bytes(content)

    with pytest.raises(UsageError, match=cause) as refusal:
        check(tmp_path / name)
    assert name.partition(":")[0] in refusal.value.message and refusal.value.hint


@pytest.mark.parametrize("name", ["m.keras", "m.h5", "m.onnx", "saved/saved_model.pb"])
def test_a_truncated_model_is_refused(check, models, tmp_path, name):
    shutil.copytree(models / "saved", tmp_path / "saved")
    whole = (models / name).read_bytes()
    (tmp_path / name).write_bytes(whole[: len(whole) // 2])

    with pytest.raises(UsageError, match="truncated") as refusal:
        check(tmp_path / name)
    assert name in refusal.value.message


@pytest.mark.parametrize(
    ("name", "cause"),
    [("m.weights.h5", "weights-only"), ("checkpoints", "is a checkpoint"), (".", "no saved_model.pb")],
)
def test_weights_without_a_model_are_refused(models, name, cause):
    with pytest.raises(UsageError, match=cause):
        forms.identify(models / name, trust=False)


def test_a_pipe_is_refused_without_being_opened(tmp_path):
    os.mkfifo(tmp_path / "pipe.onnx")

    with pytest.raises(UsageError, match="not a regular file"):
        forms.identify(tmp_path / "pipe.onnx", trust=False)


def test_an_archive_that_unpacks_to_too_much_is_refused(models, tmp_path, monkeypatch):
    monkeypatch.setattr(forms, "RATIO_FROM_BYTES", 2**20)
    with zipfile.ZipFile(shutil.copy(models / "m.keras", tmp_path), "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("padding", bytes(2**24))

    assert forms.identify(models / "m.keras", trust=False).keras == 3
    with pytest.raises(UsageError, match="would unpack to"):
        forms.identify(tmp_path / "m.keras", trust=False)


def test_external_data_must_be_there_and_inside_the_folder(check, models, tmp_path):
    def saved(location):
        model = onnx.load(models / "m.onnx")
        onnx.external_data_helper.set_external_data(model.graph.initializer[0], location)
        model.graph.initializer[0].ClearField("raw_data")
        (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
        return tmp_path / "m.onnx"

    for name in ("w.bin", "io.npz"):
        np.float32([1, 2, 3]).tofile(tmp_path / name)
    (tmp_path / "linked.bin").symlink_to(tmp_path / "w.bin")

    assert check(saved("w.bin")).verdict is Verdict.PASS
    causes = {"gone.bin": "missing", "../w.bin": "outside", "linked.bin": "symbolic link", "io.npz": "needs for itself"}
    for location, cause in causes.items():
        with pytest.raises(UsageError, match=cause):
            check(saved(location))


@pytest.mark.parametrize("suffix", ["keras", "h5"])
@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_stored_code_runs_only_with_trust(check, tmp_path, package, suffix):
    keras, marker, path = __import__(package), tmp_path / "ran", tmp_path / f"lambda.{suffix}"
    telltale = eval(f"lambda x: (open({str(marker)!r}, 'w').close(), x * 2)[1]")
    x = keras.Input([3], name="x")
    keras.Model(x, keras.layers.Lambda(telltale, output_shape=(3,))(x)).save(path)
    marker.unlink(missing_ok=True)

    with pytest.raises(UsageError, match=r"stores code.*--trust"):
        check(path)
    assert not marker.exists()
    assert check(path, trust=True, on=["tf:graph"]).verdict is Verdict.PASS
    assert marker.exists()


def test_an_op_layer_stores_no_code(check, tmp_path):
    import tensorflow as tf
    import tf_keras

    x = tf_keras.Input([3], name="x")
    tf_keras.Model(x, tf.math.tanh(x) * 2).save(tmp_path / "ops.h5")

    assert check(tmp_path / "ops.h5", on=["tf:graph"]).verdict is Verdict.PASS


@pytest.mark.parametrize(
    "layer",
    [
        {"class_name": "function", "module": "subprocess", "config": "run"},
        {"class_name": "function", "module": "keras.utils", "config": "get_file"},
        {"class_name": "function", "module": "builtins", "config": "eval"},
        {"class_name": "TorchModuleWrapper", "config": {}},
    ],
)
def test_a_config_that_names_other_code_needs_trust(tmp_path, layer):
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file.attrs.update(keras_version="3.0.0", model_config=json.dumps({"config": {"layers": [layer]}}))

    with pytest.raises(UsageError, match="stores code"):
        forms.identify(tmp_path / "m.h5", trust=False)
    assert forms.identify(tmp_path / "m.h5", trust=True).kind == "keras"


def test_a_graph_that_writes_files_needs_trust(check, tmp_path):
    import tensorflow as tf

    def writing(x):
        tf.io.write_file(str(tmp_path / "written"), "text")
        return x + 1

    with pytest.raises(UsageError, match="writes files"):
        check(saved_function(tmp_path / "writer", writing, x=[None, 3]))
    assert not (tmp_path / "written").exists()
