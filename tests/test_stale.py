"""A check answers for the files as they are now, whatever its workers or the cache have seen before."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from tests.builders import saved_function, saved_onnx
from xrt.core.options import Options
from xrt.project import cache, surroundings
from xrt.sources import forms
from xrt.workers.launch import Workers

BUILDER = """
import tensorflow as tf
import net

def build():
    return tf.function(lambda x: net.apply(x), input_signature=[tf.TensorSpec([None, 4], name="x")])
"""
WORDS = np.array([b"red", b"green", b"blue"], object)


def builder(folder, factor):
    folder.mkdir(exist_ok=True)
    (folder / "build.py").write_text(BUILDER)
    (folder / "net.py").write_text(f"def apply(x):\n    return x * {factor}\n")
    return f"{folder / 'build.py'}:build"


def answer(report):
    with np.load(Path(report.models[0].folder) / "io.npz") as arrays:
        return arrays[report.models[0].outputs[0].name].ravel().tolist()


@pytest.fixture
def ones(check):
    return lambda model: answer(check(model, inputs=np.ones((1, 4), np.float32), only_inputs=True, on="tf:graph"))[0]


def test_each_builder_gets_its_own_module_as_it_is_now(ones, tmp_path):
    assert ones(builder(tmp_path / "p1", 2)) == 2
    assert ones(builder(tmp_path / "p2", 3)) == 3
    assert ones(builder(tmp_path / "p2", 5)) == 5


def test_a_builder_cannot_import_from_an_earlier_builders_folder(ones, tmp_path):
    ones(builder(tmp_path / "p1", 2))
    lonely = builder(tmp_path / "p2", 3)
    (tmp_path / "p2" / "net.py").unlink()

    with pytest.raises(Exception, match="No module named 'net'"):
        ones(lonely)


MEDDLER = """
import keras, os
keras.utils.get_custom_objects()["mine"] = keras.ops.relu
keras.config.set_epsilon(0.5)
keras.config.set_image_data_format("channels_first")
os.environ["MINE"] = "1"
def apply(x):
    return x
"""
WITNESS = """
import keras, os
def apply(x):
    seen = ["mine" in keras.utils.get_custom_objects(), keras.config.epsilon() == 0.5, "MINE" in os.environ]
    return x * (1 + sum(seen) + (keras.config.image_data_format() == "channels_first"))
"""


def test_a_builders_settings_end_with_its_check(ones, tmp_path):
    for name, text in (("meddler", MEDDLER), ("witness", WITNESS)):
        model = builder(tmp_path / name, 1)
        (tmp_path / name / "net.py").write_text(text)

        assert ones(model) == 1


def test_a_vocabulary_named_by_path_is_read_again(check, tmp_path):
    import tf_keras

    vocabulary = tmp_path / "words.txt"
    vocabulary.write_text("red\ngreen\nblue\n")
    words = tf_keras.Input((), dtype="string", name="words")
    tf_keras.Model(words, tf_keras.layers.StringLookup(vocabulary=str(vocabulary))(words)).save(tmp_path / "m.h5")

    def ids():
        report = check(tmp_path / "m.h5", inputs={"words": WORDS}, only_inputs=True, on="tf:graph")
        return answer(report), cache.key(forms.identify(tmp_path / "m.h5", False), Options(), True, "")

    before = ids()
    vocabulary.write_text("blue\ngreen\nred\n")
    after = ids()

    assert (before[0], after[0]) == ([1, 2, 3], [3, 2, 1])
    assert before[1] and after[1] and before[1] != after[1]


def test_a_graph_that_opens_files_is_not_cached(tmp_path):
    import tensorflow as tf

    def key(function):
        path = saved_function(tmp_path / "m", function, x=[None])
        return cache.key(forms.identify(path, False), Options(), True, "")

    assert key(lambda x: x * 2)
    assert not key(lambda x: x * tf.strings.to_number(tf.io.read_file(str(tmp_path / "scale.txt"))))


def test_keras_settings_count_but_not_the_writing_of_their_defaults(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    prints = [surroundings.fingerprint()]
    for epsilon in (1e-7, 1e-3):
        (tmp_path / "keras.json").write_text(json.dumps({"floatx": "float32", "epsilon": epsilon}))
        prints.append(surroundings.fingerprint())

    assert prints[0] == prints[1] != prints[2]


@pytest.mark.parametrize("name", ["lib.py", "lib/deep/ops.py", "space/lib/ops.py"])
def test_a_library_on_pythonpath_counts_and_a_run_folder_does_not(tmp_path, monkeypatch, name):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    for file in (name, "lib/__init__.py", "space/lib/__init__.py"):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text("A = 1")
    first = surroundings.fingerprint()

    (tmp_path / "exports/m/repro").mkdir(parents=True)
    (tmp_path / "exports/m/repro/repro.py").touch()
    assert surroundings.fingerprint() == first
    (tmp_path / name).write_text("A = 22")
    assert surroundings.fingerprint() != first


def test_shared_workers_and_the_cache_see_an_edited_library(tmp_path, monkeypatch):
    import xrt

    library, log = tmp_path / "lib" / "sitecustomize.py", tmp_path / "started"
    library.parent.mkdir()
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(library.parent), *filter(None, [os.getenv("PYTHONPATH")])]))
    model = saved_onnx(tmp_path / "m.onnx", "g (float[N,4] x) => (float[N,4] y) { y = Tanh(x) }")
    seen = []
    with Workers() as workers:
        for word in ("first", None, "second"):
            if word:
                library.write_text(f"open({str(log)!r}, 'w').write({word!r})")
            report = xrt.check(model, workers=workers, on="ort", out=tmp_path / "run")
            seen.append((report.models[0].cached, log.read_text()))

    assert seen == [(False, "first"), (True, "first"), (False, "second")]


def test_a_builder_leaves_nothing_in_the_temporary_folder(cli, tmp_path):
    (tmp_path / "tmp").mkdir()

    done = cli("check", builder(tmp_path / "p", 2), "--on", "tf:graph", env={"TMPDIR": str(tmp_path / "tmp")})

    assert done.returncode == 0, done.stderr
    assert not list((tmp_path / "tmp").iterdir())
