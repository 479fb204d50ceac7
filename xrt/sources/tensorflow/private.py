"""Every use of TensorFlow's and Keras's private API. tests/worker/test_private.py holds each to its behaviour."""

from __future__ import annotations

import contextlib
import functools
import tempfile
import types
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.pyct import loader
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import load_library, op_def_registry, ops
from tensorflow.python.saved_model import function_deserialization, loader_impl


def op_def(op: str) -> Any:
    """The op's registered signature, or None."""
    return op_def_registry.get(op)


def gradient_functions() -> dict[str, Any]:
    """The Python function that builds each op's gradient, by the op's name."""
    registry = ops._gradient_registry
    return {op: function for op in registry.list() if (function := registry.lookup(op))}


def execute_op(op: str, outputs: int, operands: Sequence[Any], attrs: Sequence[Any]) -> list[Any]:
    """Run one kernel eagerly. Unlike `tf.raw_ops`, this takes flat operands and reaches custom ops."""
    return list(execute.quick_execute(op.encode(), outputs, list(operands), tuple(attrs), context.context()) or ())


def call_flat(function: Any, arguments: Sequence[Any]) -> Any:
    """Call a concrete function by position, whatever structure and keywords it was traced with."""
    return function._call_flat(list(arguments), function.captured_inputs)


def parse_saved_model(folder: str) -> Any:
    """Raises OSError if the binary or text file is damaged."""
    return loader_impl.parse_saved_model(folder)


def load_saved_model(folder: str, tags: Sequence[str], unused: Collection[str]) -> Any:
    """`tf.saved_model.load`, without building a Python graph for each of the functions named in `unused`."""
    build = function_deserialization.load_function_def_library

    def build_others(library: Any, *args: Any, **kwargs: Any) -> Any:
        for index in reversed(range(len(library.function))):
            if library.function[index].signature.name in unused:
                del library.function[index]
        return build(library, *args, **kwargs)

    function_deserialization.load_function_def_library = build_others
    try:
        return tf.saved_model.load(folder, tags=list(tags))
    finally:
        function_deserialization.load_function_def_library = build


def keras_input_name(tensor: Any) -> str:
    history = getattr(tensor, "_keras_history", None)
    return str(history[0].name if history else tensor.name).split(":")[0]


def keras_inputs(model: Any) -> Any:
    """A model's symbolic inputs in the structure that it is called with, or None. Keras 3's Sequential wraps them."""
    try:
        return model.inputs if hasattr(model, "_functional") else model.input
    except (AttributeError, ValueError):
        return None


def keras_layers(model: Any) -> list[Any]:
    """The model and every layer in it, such as the cell of a recurrent one."""
    return list(model._flatten_layers())


def set_keras_policy(layer: Any, name: str) -> None:
    if hasattr(layer, "_set_dtype_policy"):  # Keras 2
        layer._set_dtype_policy(name)
    else:
        layer.dtype_policy = name


def load_plugin(path: str) -> None:
    tf.load_library(path)
    load_library.load_pluggable_device_library(path)


def unshare_file_tables() -> None:
    """A table that is read from a file is named after its path, and would keep its first contents for good."""
    tf.lookup.TextFileInitializer._shared_name = ""


def keep_generated_code_in(folder: str | None) -> None:
    """AutoGraph writes to the temporary folder, and cleans up only at an orderly exit, which a worker never has."""
    loader.tempfile = types.SimpleNamespace(
        NamedTemporaryFile=functools.partial(tempfile.NamedTemporaryFile, dir=folder)
    )


def onednn_enabled() -> bool | None:
    try:
        from tensorflow.python.util import _pywrap_util_port
    except ImportError:
        return None
    return bool(_pywrap_util_port.IsMklEnabled())


@contextlib.contextmanager
def executed_nodes() -> Iterator[list[Any]]:
    """Collects the nodes of the graphs that ran inside the block, after placement and optimisation."""
    nodes: list[Any] = []
    context.enable_run_metadata()
    try:
        yield nodes
        for function in context.export_run_metadata().function_graphs:
            nodes += [node for graph in function.partition_graphs for node in graph.node]
    finally:
        context.disable_run_metadata()


@contextlib.contextmanager
def optimiser_options(options: dict[str, bool]) -> Iterator[None]:
    """Set Grappler's options for a block. The public setter can add an option but never forget one."""
    state = context.context()
    before = dict(state._optimizer_experimental_options)
    tf.config.optimizer.set_experimental_options(options)
    try:
        yield
    finally:
        state._optimizer_experimental_options = before
        tf.config.optimizer.set_experimental_options({})


def with_constants(function: Any) -> Any:
    """A concrete function frozen by TensorFlow itself, whose inlining runs Grappler."""
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    return convert_variables_to_constants_v2(function, lower_control_flow=False, aggressive_inlining=True)


def optimised(graph_def: Any, kept: Sequence[str], passes: Sequence[str]) -> Any:
    """After these Grappler passes, and any that a plugin adds."""
    from tensorflow.python.grappler import tf_optimizer

    config, meta_graph = tf.compat.v1.ConfigProto(), tf.compat.v1.MetaGraphDef(graph_def=graph_def)
    config.graph_options.infer_shapes = True
    config.graph_options.rewrite_options.optimizers.extend(passes)
    config.graph_options.rewrite_options.experimental_disable_folding_quantization_emulation = True
    meta_graph.collection_def["train_op"].node_list.value.extend(kept)
    return tf_optimizer.OptimizeGraph(config, meta_graph)
