"""Open each form of source as a `Source`: something to call, and its frozen graph."""

from __future__ import annotations

import dataclasses
import functools
import gc
import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from xrt.core.errors import UsageError
from xrt.sources.tensorflow import bundle, graph_defs, keras_models
from xrt.sources.tensorflow.cut import cut
from xrt.sources.tensorflow.freeze import freeze_function
from xrt.sources.tensorflow.frozen import Frozen, Port, as_function, to_tensor, walk
from xrt.sources.tensorflow.leftovers import Snapshot
from xrt.sources.tensorflow.private import call_flat, load_saved_model
from xrt.sources.tensorflow.spec import SourceSpec, stamp

# A graph can do harm without any Python in it.
_WRITING_OPS = {"WriteFile", "Save", "SaveV2", "SaveSlices", "MergeV2Checkpoints", "DatasetToTFRecord"}
# Keras 3 saves one function under both names.
_SERVING = ("serving_default", "serve")


@dataclass
class Source:
    frozen: Frozen
    # Calls the untouched source on its inputs in order. None when the frozen graph is all there is.
    call: Callable[..., list[Any]] | None = None
    # The live object, which keeps variables and tables alive; for a Keras model, also how to pack its inputs.
    root: Any = None
    pack: Callable[[Sequence[Any]], Any] | None = None
    function: Any = None
    layers: list[str] = field(default_factory=list)
    signature: str | None = None
    # The SavedModel's other signatures.
    left_out: list[str] = field(default_factory=list)

    @property
    def keras(self) -> Any:
        return self.root if keras_models.is_model(self.root) else None

    @functools.cached_property
    def initial(self) -> list[tuple[Any, Any]]:
        variables = self.function.variables if self.function is not None and self.frozen.states else ()
        return [(variable, tf.identity(variable.read_value())) for variable in variables]

    def reset(self) -> None:
        for variable, value in self.initial:
            variable.assign(value)


_opened: dict[str, Source] = {}
# The process as it was before the last source's code ran, if it had any.
_before: list[Snapshot] = []


def get(spec: SourceSpec) -> Source:
    """The source that `spec` names. One is kept open at a time, known by the check's own token."""
    if spec.token not in _opened:
        if _opened:
            _opened.clear()
            gc.collect()
        while _before:
            _before.pop().restore()
        if spec.runs_code:
            _before.append(Snapshot())
        _require_unchanged(spec)
        source = _OPENERS[spec.form](spec)
        _require_unchanged(spec)
        if spec.float32 and source.keras is None:
            raise UsageError(
                f"--float32 needs a Keras model, and {spec.path} is a graph whose types are fixed.",
                "Pass the .keras or .h5 file, or a function that builds the model.",
            )
        if spec.from_ or spec.to:
            frozen = cut(source.frozen, spec.from_, spec.to, spec.shapes)
            source = Source(frozen, root=[source.root], layers=source.layers, left_out=source.left_out)
        for port in source.frozen.inputs:
            if port.shape is None:  # no converter can work without a rank
                port.shape = spec.shapes.get(port.name, spec.shapes.get(port.name.removesuffix(":0")))
            if port.shape is None:
                port.shape = graph_defs.implied_shape(source.frozen, port.name)
        source.reset()
        _opened[spec.token] = source
    return _opened[spec.token]


def _require_unchanged(spec: SourceSpec) -> None:
    if changed := [path for path, found in spec.stamps.items() if stamp(path) != found]:
        raise UsageError(f"{changed[0]} changed while it was being checked.", "Run again once it has been saved.")


def _refuse_writes(ops: set[str], spec: SourceSpec) -> None:
    if (found := sorted(ops & _WRITING_OPS)) and not spec.trust:
        raise UsageError(
            f"{spec.path} writes files when it runs ({', '.join(found)}).", "Pass --trust if you trust its author."
        )


def _leaves(structure: Any, path: tuple[Any, ...] = ()) -> list[tuple[tuple[Any, ...], Any]]:
    """Each leaf with the keys that lead to it, in `tf.nest`'s order."""
    if hasattr(structure, "keys"):
        return [leaf for key in sorted(structure) for leaf in _leaves(structure[key], (*path, key))]
    if tf.nest.is_nested(structure):
        keys = getattr(structure, "_fields", range(len(structure)))
        return [leaf for key, item in zip(keys, structure) for leaf in _leaves(item, (*path, key))]
    return [] if structure is None else [(path, structure)]


def _path_name(path: tuple[Any, ...], stem: str) -> str:
    parts = list(path) if path and isinstance(path[0], str) else [stem, *(path or [0])]
    return "_".join(map(str, parts))


def _require_dense(leaves: list[tuple[Any, Any]], spec: SourceSpec) -> None:
    for _, leaf in leaves:
        if any(kind in type(leaf).__name__ for kind in ("Ragged", "Sparse")):
            raise UsageError(
                f"{spec.path} takes or returns a {type(leaf).__name__}, which ONNX has no type for.",
                "Check a function that takes and returns dense tensors, as file.py:function.",
            )


def _ops(graph_def: Any) -> set[str]:
    bodies = [graph_def.node, *(function.node_def for function in graph_def.library.function)]
    return {node.op for nodes in bodies for node in nodes}


def _from_concrete(function: Any, names: list[str], spec: SourceSpec, root: Any, layers: Sequence[str]) -> Source:
    """`layers` are Keras's names for the outputs."""
    _refuse_writes(_ops(function.graph.as_graph_def()), spec)
    inputs = [Port.of(name, tensor) for name, tensor in zip(names, function.inputs)]
    leaves = _leaves(function.structured_outputs)
    _require_dense(leaves, spec)
    if not leaves:
        raise UsageError(f"{spec.path} returns no tensor.", "Choose a function with outputs, with --signature.")
    outputs: list[Port] = []
    for index, ((path, _), tensor) in enumerate(zip(leaves, function.outputs)):
        spellings = [_path_name(path, "output"), *layers[index : index + 1]]
        # As each Keras names them in a SavedModel: Keras 2 by layer, Keras 3 by position.
        if len(layers) == len(leaves) and not keras_models.is_keras3(root) and not (path and isinstance(path[0], str)):
            spellings.reverse()
        name = spellings[0]
        while name in names or any(port.name == name for port in outputs):
            name += ":output"
        outputs.append(Port.of(name, tensor, [spelling for spelling in spellings if spelling != name]))

    def call(*values: Any) -> list[Any]:
        return [leaf for _, leaf in _leaves(call_flat(function, values))]

    return Source(freeze_function(function, inputs, outputs), call, root, function=function)


def _from_callable(target: Any, specs: Any, spec: SourceSpec, root: Any) -> Source:
    """Trace `target(*specs)` with flat arguments, so that nested inputs need no further care."""
    leaves = _leaves(specs)
    _require_dense(leaves, spec)
    names = [leaf.name or _path_name(path[1:] or path, "input") for path, leaf in leaves]
    names = [name if names.count(name) == 1 else f"{name}_{i}" for i, name in enumerate(names)]

    def pack(values: Sequence[Any]) -> Any:
        return tf.nest.pack_sequence_as(specs, list(values))

    flat = [tf.TensorSpec(leaf.shape, leaf.dtype) for _, leaf in leaves]
    converted = tf.autograph.experimental.do_not_convert if spec.form == "keras" else lambda f: f
    traced = tf.function(converted(lambda *values: target(*pack(values))))
    layers = keras_models.output_layers(root) if keras_models.is_model(root) else []
    source = _from_concrete(traced.get_concrete_function(*flat), names, spec, root, layers)
    source.pack = lambda values: pack(values)[0]
    return source


def _specs_from_shapes(spec: SourceSpec) -> list[Any]:
    if not spec.shapes:
        raise UsageError(
            f"{spec.path} does not say what inputs it takes.",
            "Give each float32 input's shape in order, as --shape x=1,224,224,3, or give it an input signature.",
        )
    return [tf.TensorSpec(shape, tf.float32, name) for name, shape in spec.shapes.items()]


def _from_keras(model: Any, spec: SourceSpec) -> Source:
    if spec.float32:
        keras_models.compute_in_float32(model)
    specs = keras_models.input_specs(model)
    if specs is None:
        if spec.form == "keras" and not model.weights:
            raise UsageError(
                f"{spec.path} was saved before it was built, so it has no weights.",
                "Train or call it, then save it.",
            )
        given = _specs_from_shapes(spec)
        specs = given[0] if len(given) == 1 else given
    source = _from_callable(lambda inputs: model(inputs, training=False), [specs], spec, model)
    source.layers = keras_models.layer_names(model)
    return source


def _open_keras(spec: SourceSpec) -> Source:
    return _from_keras(keras_models.load_file(spec.path, spec.keras, list(spec.modules), spec.trust), spec)


def _member(root: Any, spec: SourceSpec) -> Any:
    """The tf.function of an object that is none itself."""
    found = {
        name: member
        for name in dir(root)
        if (name == "__call__" or not name.startswith("_"))
        and hasattr(type(vars(root).get(name, getattr(type(root), name, None))), "get_concrete_function")
        and (member := getattr(root, name))
    }
    if not found and not (isinstance(root, tf.Module) and callable(root)):
        raise UsageError(
            f"{spec.path} gives a {type(root).__name__} with no signature or tf.function to call.",
            "Return a Keras model, a tf.Module or a tf.function, or save the model with signatures=.",
        )
    return found[graph_defs.choose_signature(list(found), spec, ("__call__", "serve"))] if found else root


def _from_object(root: Any, spec: SourceSpec) -> Source:
    if keras_models.is_model(root):
        return _from_keras(root, spec)
    is_function = hasattr(root, "get_concrete_function") or hasattr(root, "structured_input_signature")
    function = root if is_function else _member(root, spec)
    specs = getattr(function, "input_signature", None)
    traces = [function] if hasattr(function, "structured_input_signature") else []
    if specs is None and (traces := traces or getattr(function, "concrete_functions", [])):
        return _from_signature(traces[0], spec, root)
    return _from_callable(function, list(specs or _specs_from_shapes(spec)), spec, root)


def _from_signature(function: Any, spec: SourceSpec, root: Any) -> Source:
    leaves = [leaf for leaf in _leaves(function.structured_input_signature) if isinstance(leaf[1], tf.TypeSpec)]
    _require_dense(leaves, spec)
    # A signature's keys are the names that callers use; its specs' names can differ in case.
    names = [path[1] if path[0] == 1 and len(path) == 2 else leaf.name or f"input_{path[1]}" for path, leaf in leaves]
    return _from_concrete(function, names, spec, root, [])


def _open_signature(meta_graph: Any, spec: SourceSpec) -> Source:
    """As TensorFlow 1 and TensorFlow Serving do, with none of the model's Python objects."""
    frozen, signature = graph_defs.freeze_saved_model(meta_graph, spec)
    return _signed(_graph_source(frozen, spec), signature, meta_graph)


def _open_saved_model(spec: SourceSpec) -> Source:
    meta_graph = graph_defs.read_meta_graph(spec.path)
    if not meta_graph.HasField("object_graph_def"):
        return _open_signature(meta_graph, spec)
    if any(node.slot_variables for node in meta_graph.object_graph_def.nodes):
        tf.keras.optimizers  # noqa: B018  (importing Keras registers the type that an optimizer's slots load into)
    try:
        root = load_saved_model(spec.path, meta_graph.meta_info_def.tags, graph_defs.saver_functions(meta_graph))
    except ValueError:
        if not graph_defs.names_outside_types(meta_graph):
            raise
        return _open_signature(meta_graph, spec)
    if not root.signatures:
        return _from_object(root, spec)
    signature = graph_defs.choose_signature(list(root.signatures), spec, _SERVING)
    source = _signed(_from_signature(root.signatures[signature], spec, root), signature, meta_graph)
    source.layers = [part for name in source.frozen.variables for part in name.split("/")[:-1]]
    return source


def _signed(source: Source, signature: str, meta_graph: Any) -> Source:
    same = _SERVING if signature in _SERVING else (signature,)
    others = sorted(name for name in meta_graph.signature_def if name not in same and not name.startswith("__"))
    return dataclasses.replace(source, signature=signature, left_out=others)


def _graph_source(frozen: Frozen, spec: SourceSpec) -> Source:
    _refuse_writes({step.op for step in walk(frozen.steps)}, spec)
    return Source(frozen)


def _open_builder(spec: SourceSpec) -> Source:
    path, name = spec.path, spec.function
    sys.path.insert(0, os.path.dirname(path))
    sys.dont_write_bytecode = True  # the user's folder is not ours to write to
    # Every worker builds the model anew, so random initial weights must come out the same.
    _seed_everything(spec.seed)
    module_spec: Any = importlib.util.spec_from_file_location(f"xrt_builder_{spec.token}", path)
    module = sys.modules[module_spec.name] = importlib.util.module_from_spec(module_spec)
    module_spec.loader.exec_module(module)
    if not callable(getattr(module, name, None)):
        raise UsageError(f"{path} has no function named {name}.", "Name one that takes nothing and returns the model.")
    return _from_object(getattr(module, name)(), spec)


def _seed_everything(seed: int) -> None:
    import random

    import keras

    random.seed(seed)
    np.random.seed(seed % 2**32)
    if hasattr(keras.utils, "set_random_seed"):
        keras.utils.set_random_seed(seed % 2**32)
    if hasattr(keras.backend, "clear_session"):
        keras.backend.clear_session()  # so that layers get the names they would in a fresh process


_OPENERS: dict[str, Callable[[SourceSpec], Source]] = {
    "saved-model": _open_saved_model,
    "keras": _open_keras,
    "builder": _open_builder,
    "frozen": lambda spec: _graph_source(graph_defs.freeze_file(spec), spec),
    "bundle": lambda spec: Source(bundle.read(spec.path)),
}


def frozen_call(frozen: Frozen, feeds: Sequence[str], fetches: Sequence[str], specs: Any, jit: bool) -> Any:
    """A function that feeds and fetches any tensors of `frozen`. `specs` are the fed arrays, by name."""
    declared = {port.name: port for port in frozen.inputs}
    inputs = [declared.get(name) or Port.of(name, to_tensor(specs[name])) for name in feeds]
    outputs = [Port(name, "float32", None) for name in fetches]
    part = dataclasses.replace(frozen, inputs=inputs, outputs=outputs, states=[]).pruned()
    return as_function(part, fetches, jit)
