"""Each use of TensorFlow's private API, held to the behaviour that xrt relies on."""

import importlib
import os
import shutil
import subprocess
import sys

import pytest
import tensorflow as tf

from tests.conftest import ROOT
from tests.plugins.build import build
from xrt.sources.tensorflow import graph_defs, private


def test_op_def_gives_a_signature_or_none():
    assert [argument.name for argument in private.op_def("AddV2").input_arg] == ["x", "y"]
    assert private.op_def("NoSuchOp") is None


def test_a_table_from_a_file_is_read_each_time(tmp_path):
    private.unshare_file_tables()
    for text, index in (("a\nb\n", 0), ("b\na\n", 1)):
        (tmp_path / "words").write_text(text)
        lines = tf.lookup.TextFileInitializer(str(tmp_path / "words"), tf.string, -2, tf.int64, -1)

        assert tf.lookup.StaticHashTable(lines, -1).lookup(tf.constant("a")) == index


def test_autograph_writes_where_it_is_told(tmp_path, monkeypatch):
    monkeypatch.setattr(private.loader, "tempfile", None)  # so that it is put back
    private.keep_generated_code_in(str(tmp_path))

    tf.autograph.to_code(test_autograph_writes_where_it_is_told)

    assert list(tmp_path.glob("__autograph_generated_file*.py"))


def test_gradient_functions_are_the_registered_ones():
    functions = private.gradient_functions()

    assert "lrn_grad" in functions["LRN"].__code__.co_names
    assert "Shape" not in functions


def test_execute_op_runs_a_kernel_on_flat_operands():
    attrs = ("N", 2, "T", tf.int32.as_datatype_enum)

    assert private.execute_op("AddN", 1, [tf.constant(2), tf.constant(3)], attrs)[0].numpy() == 5


def test_call_flat_takes_nested_arguments_by_position_and_keeps_captures():
    scale, spec = tf.Variable(10.0), tf.TensorSpec([])
    traced = tf.function(lambda pair: scale * pair["a"] - pair["b"], autograph=False)

    function = traced.get_concrete_function({"a": spec, "b": spec})

    assert private.call_flat(function, [tf.constant(3.0), tf.constant(1.0)]).numpy() == 29


@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_keras_inputs_keep_their_structure_and_names(package):
    keras = importlib.import_module(package)
    ports = {"key": keras.Input((2,), name="first")}
    stack = keras.Sequential([keras.Input((2,), name="second"), keras.layers.Dense(1)])

    assert private.keras_input_name(private.keras_inputs(keras.Model(ports, ports["key"] * 2))["key"]) == "first"
    assert list(map(private.keras_input_name, tf.nest.flatten(private.keras_inputs(stack)))) == ["second"]
    assert private.keras_inputs(keras.Sequential([keras.layers.Dense(1)])) is None


def test_a_saved_model_is_parsed_and_a_damaged_one_raises_os_error(tmp_path):
    tf.saved_model.save(tf.Module(), str(tmp_path))
    assert private.parse_saved_model(str(tmp_path)).meta_graphs[0].meta_info_def.tags == ["serve"]

    (tmp_path / "saved_model.pb").write_bytes((tmp_path / "saved_model.pb").read_bytes()[:-9])
    with pytest.raises(OSError, match="parse"):
        private.parse_saved_model(str(tmp_path))


def executed(function, *arguments):
    with private.executed_nodes() as nodes:
        tf.function(function, autograph=False)(*arguments)
    return {node.op: node.device for node in nodes}


def test_executed_nodes_are_placed():
    assert executed(lambda x: tf.tanh(x), tf.ones(3))["Tanh"].endswith("CPU:0")


def test_optimiser_options_apply_inside_the_block_only():
    before = tf.config.optimizer.get_experimental_options()

    with private.optimiser_options({"disable_meta_optimizer": True}):
        assert "Neg" in executed(lambda x: tf.negative(tf.negative(x)), tf.ones(3))

    assert "Neg" not in executed(lambda x: tf.negative(tf.negative(x)), tf.ones(3))
    assert tf.config.optimizer.get_experimental_options() == before


def test_load_plugin_raises_for_a_file_that_is_no_library(tmp_path):
    (tmp_path / "libbad.so").write_bytes(b"not a library")

    with pytest.raises(tf.errors.NotFoundError):
        private.load_plugin(str(tmp_path / "libbad.so"))


IMPORT_WITH_ONE_PLUGIN = """
import sys
from xrt.sources.tensorflow import plugins
tf = plugins.import_tensorflow(sys.argv[1:])
from xrt.sources.tensorflow import graph_defs, private
print([device.device_type for device in tf.config.list_logical_devices()], private.onednn_enabled())
"""


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler")
def test_only_the_chosen_plugin_loads_and_onednn_follows_its_switch(tmp_path):
    folder = tmp_path / "site-packages" / "tensorflow-plugins"
    folder.mkdir(parents=True)
    (folder / "libbad.so").write_bytes(b"would stop the import")
    switch = "0" if private.onednn_enabled() else "1"
    env = {"PYTHONPATH": f"{ROOT}:{folder.parent}", "TF_ENABLE_ONEDNN_OPTS": switch, "CUDA_VISIBLE_DEVICES": ""}

    command = [sys.executable, "-c", IMPORT_WITH_ONE_PLUGIN, build("fake_device", tmp_path)]
    done = subprocess.run(command, env={**os.environ, **env}, capture_output=True, text=True)

    assert done.stdout.strip() == f"['CPU', 'FAKE'] {switch == '1'}", done.stderr


def test_a_saved_model_loads_whole_without_its_savers_functions(tmp_path, monkeypatch):
    module = tf.Module()
    module.v = tf.Variable([2.0, 3.0])
    module.f = tf.function(lambda x: x * module.v, input_signature=[tf.TensorSpec([2])])
    tf.saved_model.save(module, tmp_path)
    meta_graph, built = graph_defs.read_meta_graph(str(tmp_path)), []
    unused, graph_of = graph_defs.saver_functions(meta_graph), private.function_deserialization.function_def_lib
    convert = graph_of.function_def_to_graph
    monkeypatch.setattr(graph_of, "function_def_to_graph", lambda f, **k: built.append(f) or convert(f, **k))

    loaded = private.load_saved_model(str(tmp_path), ["serve"], unused)

    assert len(unused) == 2 and len(built) == len(meta_graph.graph_def.library.function) - 2
    assert loaded.f(tf.ones(2)).numpy().tolist() == [2, 3]
