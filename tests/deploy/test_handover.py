"""A hand-over's own tests pass, and fail with a wrong file."""

import json
import os
import shutil
import subprocess
import sys

import keras
import numpy as np
import onnx
import pytest
from keras import layers

import xrt
from tests.builders import saved_keras, saved_onnx
from tests.conftest import EXAMPLES, ROOT
from xrt.commands.handover.run import hand_over

SECRET = np.float32([[0.123456, 0.654321, 0.314159, 0.271828]])


def stateful(path):
    keras.utils.set_random_seed(0)
    x = keras.Input(batch_shape=(1, 5, 3), name="frames")
    model = keras.Model(x, layers.Dense(2)(layers.GRU(4, stateful=True)(x)))
    model(np.ones((1, 5, 3)))
    model.export(
        path, input_signature=[keras.InputSpec(shape=(1, 5, 3), dtype="float32", name="frames")], verbose=False
    )
    return path


def classifier(path):
    def outputs(x):
        scores = layers.Dense(3, "softmax")(layers.Dense(8, "relu")(x))
        return {"type": scores, "label": keras.ops.argmax(scores, -1)}

    return saved_keras(path.with_suffix(".keras"), outputs, (4,))


@pytest.fixture(scope="module", params=[classifier, stateful])
def handed(request, workers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("handover")
    xrt.assert_passes(request.param(folder / request.param.__name__), out=folder / "run", workers=workers)
    hand_over(folder / "run", folder / "right", workers)
    shutil.copytree(folder / "right", folder / "wrong")
    model = onnx.load(folder / "wrong" / "model.onnx")
    weight = max(model.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight) * np.float32(1.01), weight.name))
    onnx.save(model, folder / "wrong" / "model.onnx")
    return folder


@pytest.mark.parametrize("runtime", ["ort", "tract"])
def test_verify_needs_only_numpy_and_one_runtime(handed, runtime):
    absent = ["xrt", "onnx", "tensorflow", "tract" if runtime == "ort" else "onnxruntime"]
    code = f"import runpy, sys; sys.modules.update(dict.fromkeys({absent}))\n"
    code += "runpy.run_path('verify.py', run_name='__main__')"

    assert [
        subprocess.run([sys.executable, "-c", code], cwd=handed / name).returncode for name in ("right", "wrong")
    ] == [0, 1]


@pytest.mark.skipif(not shutil.which("cargo") and not os.environ.get("XRT_NEEDS_RUST"), reason="needs Rust")
def test_the_cargo_package_compiles_without_warnings_and_tests_the_file(handed):
    env = {"CARGO_TARGET_DIR": str(ROOT / "build" / "cargo"), **os.environ}

    def cargo():
        return subprocess.run(["cargo", "test"], cwd=handed / "right", env=env, capture_output=True, text=True)

    right, kept = cargo(), (handed / "right" / "model.onnx").read_bytes()
    shutil.copy(handed / "wrong" / "model.onnx", handed / "right")
    wrong = cargo()
    (handed / "right" / "model.onnx").write_bytes(kept)

    assert right.returncode == 0 and "1 passed" in right.stdout and "warning" not in right.stderr, right.stderr
    assert wrong.returncode and "should be within" in wrong.stdout


def test_the_description_has_the_ports_in_order_and_the_saved_state(handed):
    described = json.loads((handed / "right" / "handover.json").read_text())

    graph = onnx.load(handed / "right" / "model.onnx").graph
    assert [port["name"] for port in described["inputs"] + described["outputs"]] == [
        v.name for v in (*graph.input, *graph.output)
    ]
    for state in described["state"]:
        first = np.fromfile(handed / "right" / state["first"]["file"], "<f4")
        assert first.any() and np.array_equal(first, np.load(handed / "run" / "io.npz")[state["input"]].ravel())
    assert (
        f'tract-onnx = "={described["runtimes"]["tract"]["version"]}"' in (handed / "right" / "Cargo.toml").read_text()
    )


def test_the_users_rows_go_in_only_when_asked_for(check, workers, tmp_path):
    model = saved_onnx(tmp_path / "m.onnx", "g (float[N,4] x) => (float[N,4] y) { y = Tanh(x) }")
    run, alone = (check(model, inputs=[{"x": SECRET}], only_inputs=only).models[0].folder for only in (False, True))

    def holds_it(name, with_inputs):
        hand_over(run, tmp_path / name, workers, with_inputs)
        return any(SECRET.tobytes() in file.read_bytes() for file in (tmp_path / name).rglob("*") if file.is_file())

    assert (holds_it("plain", False), holds_it("asked", True)) == (False, True)
    with pytest.raises(xrt.UsageError, match="--with-inputs"):
        hand_over(alone, tmp_path / "none", workers)


def test_a_cut_model_comes_with_its_vocabulary(check, workers, tmp_path):
    x = keras.Input((1,), dtype="string")
    ids = layers.TextVectorization(vocabulary=["red", "café"], output_sequence_length=3, name="words")(x)
    keras.Model(x, layers.Embedding(4, 2)(ids)).save(tmp_path / "m.keras")

    described = hand_over(check(tmp_path / "m.keras", from_="words").models[0].folder, tmp_path / "out", workers)

    assert dict(json.loads((tmp_path / "out" / described["vocabularies"][0]["file"]).read_bytes()))["café"] == 3


def test_a_failed_run_a_replaced_file_and_a_used_folder_are_refused(check, cli, tmp_path):
    failed = (
        check(EXAMPLES / "sigmoid_mlp", onnx=EXAMPLES / "sigmoid_mlp_broken.onnx", diagnosis_time=0).models[0].folder
    )
    passed = check(EXAMPLES / "sigmoid_mlp").models[0].folder
    (tmp_path / "used").mkdir()
    (tmp_path / "used" / "mine.rs").write_text("")

    said = [cli("handover", failed, "--out", "new"), cli("handover", passed, "--out", "used")]
    shutil.copy(EXAMPLES / "sigmoid_mlp_broken.onnx", f"{passed}/model.onnx")
    said.append(cli("handover", passed, "--out", "new"))

    assert [done.returncode for done in said] == [2, 2, 2] and not (tmp_path / "new").exists()
    assert all(text in done.stderr for text, done in zip(("failed", "no empty folder", "not a file that"), said))
    assert os.listdir(tmp_path / "used") == ["mine.rs"]
