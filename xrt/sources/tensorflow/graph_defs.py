"""Read the TensorFlow 1 forms: frozen `.pb` files, and SavedModels that have no object graph."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf import message

from xrt.core.errors import UsageError
from xrt.core.tensors import Array
from xrt.sources.tensorflow.freeze import VARIABLES, Freezer, program_order
from xrt.sources.tensorflow.frozen import Frozen, Port, output_layout, static_specs
from xrt.sources.tensorflow.private import op_def, parse_saved_model
from xrt.sources.tensorflow.spec import SourceSpec

_NOT_OUTPUTS = {"Const", "NoOp", "Assert", "Placeholder", "Switch", "Exit", "Assign", "RestoreV2", *VARIABLES}
_KERNELS = {"Conv2D", "Conv3D", "DepthwiseConv2dNative", "MatMul"}
_LAYOUTS = {"data_format", "transpose_a", "transpose_b"}
_SHAPE_KEEPING = {"Identity", "Cast", "Add", "AddV2", "Sub", "Mul", "RealDiv", "Pad", "MirrorPad"}
_COPY_AGAIN = "Copy or save the model again."


def choose_signature(names: Sequence[str], spec: SourceSpec, usual: Sequence[str]) -> str:
    names = [name for name in names if name == "__call__" or not name.startswith("__")]
    listed = ", ".join(sorted(names))
    if spec.signature:
        if spec.signature not in names:
            raise UsageError(f"--signature {spec.signature} is not in {spec.path}.", f"Choose one of: {listed}.")
        return str(spec.signature)
    for name in [*usual, *(names if len(names) == 1 else ())]:
        if name in names:
            return name
    if not names:
        raise UsageError(f"{spec.path} has no signature.", "Save it again with a serving signature.")
    raise UsageError(f"{spec.path} has several signatures.", f"Choose one with --signature: {listed}.")


def read_meta_graph(folder: str) -> Any:
    path = os.path.join(folder, "saved_model.pb")
    try:
        saved = parse_saved_model(folder)
    except OSError as error:
        raise UsageError(f"{path} is truncated or damaged.", _COPY_AGAIN) from error
    if not saved.meta_graphs:
        raise UsageError(f"{path} holds no graph.", _COPY_AGAIN)
    return min(saved.meta_graphs, key=lambda graph: list(graph.meta_info_def.tags) != ["serve"])


def names_outside_types(meta_graph: Any) -> bool:
    """Whether some saved function takes or returns a type that another library has to register."""
    functions = meta_graph.object_graph_def.concrete_functions.values()
    return any("type_spec_class_name" in str(function) for function in functions)


def implied_shape(frozen: Frozen, tensor: str) -> list[int | None] | None:
    """The rank and the channels that the first kernel demands of an input that declares neither."""
    for step in (step for step in frozen.steps if step.inputs[:1] == [tensor]):
        moved = any(attr.b or attr.s.startswith(b"NC") for key, attr in step.attrs.items() if key in _LAYOUTS)
        if step.op in _KERNELS and not moved and (kernel := static_specs(frozen)[step.inputs[1]].shape).rank:
            return [*[None] * (kernel.rank - 1), kernel[-2]]
        if step.op in _SHAPE_KEEPING and (shape := implied_shape(frozen, step.outputs[0])):
            return shape
    return None


def _signature_port(name: str, info: Any, spec: SourceSpec) -> Port:
    if not info.name:
        raise UsageError(f"{name} of {spec.path} is a sparse tensor.", "Cut it off with --from or --to.")
    return Port.of(name, tf.TensorSpec(tf.TensorShape(info.tensor_shape), tf.as_dtype(info.dtype).base_dtype))


def freeze_saved_model(meta_graph: Any, spec: SourceSpec) -> tuple[Frozen, str]:
    key = choose_signature(list(meta_graph.signature_def), spec, ("serving_default", "predict"))
    signature = meta_graph.signature_def[key]
    inputs = [_signature_port(name, info, spec) for name, info in sorted(signature.inputs.items())]
    outputs = [
        (_signature_port(f"{name}:output" if name in signature.inputs else name, info, spec), info.name)
        for name, info in sorted(signature.outputs.items())
    ]
    with tf.Graph().as_default() as graph, tf.compat.v1.Session() as session:
        tf.compat.v1.saved_model.load(session, list(meta_graph.meta_info_def.tags), spec.path)

        def read_variable(node: Any) -> Array:
            tensor = graph.get_tensor_by_name(f"{node.name}:0")
            if node.op == "VarHandleOp":
                tensor = tf.raw_ops.ReadVariableOp(resource=tensor, dtype=node.attr["dtype"].type)
            return np.asarray(session.run(tensor))

        def read_table(node: Any) -> tuple[Array, Array]:
            keys, values = tf.raw_ops.LookupTableExportV2(
                table_handle=graph.get_tensor_by_name(f"{node.name}:0"),
                Tkeys=node.attr["key_dtype"].type,
                Tvalues=node.attr["value_dtype"].type,
            )
            return session.run((keys, values))

        bound = {signature.inputs[port.name].name: port.name for port in inputs}
        return Freezer(meta_graph.graph_def, read_variable, read_table).freeze(bound, inputs, outputs, False), key


def _loose_ends(graph_def: Any) -> list[Any]:
    read = {name.lstrip("^").split(":")[0] for node in graph_def.node for name in node.input}
    ends = [n for n in graph_def.node if n.name not in read and n.op not in _NOT_OUTPUTS and op_def(n.op)]
    # A TensorFlow 1 branch leaves unread markers of which way it went.
    switches = {node.name for node in graph_def.node if node.op in ("Switch", "RefSwitch")}
    return [n for n in ends if not (n.op == "Identity" and n.input[0].split(":")[0] in switches)]


def _outputs(graph_def: Any, wanted: Sequence[str]) -> list[Port]:
    named = {name.split(":")[0] for name in wanted}
    ends = [node for node in graph_def.node if node.name in named] or _loose_ends(graph_def)
    layouts = {node.name: output_layout(node.op, node.attr) for node in ends}
    return [Port(f"{name}:0", tf.as_dtype(layout[0][2]).name, None) for name, layout in layouts.items() if layout]


def freeze_file(spec: SourceSpec) -> Frozen:
    """A frozen graph names no interface, so its placeholders are the inputs and its loose ends the outputs."""
    path, graph_def = spec.path, tf.compat.v1.GraphDef()
    try:
        with open(path, "rb") as file:
            graph_def.ParseFromString(file.read())
    except message.DecodeError as error:
        raise UsageError(f"{path} is truncated, damaged or not a frozen TensorFlow graph.", _COPY_AGAIN) from error
    outputs = [(port, port.name) for port in _outputs(graph_def, spec.to)]
    nodes = program_order(graph_def.node, [name.removesuffix(":0") for _, name in outputs])
    if any(node.op in VARIABLES for node in nodes):
        raise UsageError(
            f"{path} is not frozen: it has variables but not their values.", "Pass the SavedModel instead."
        )
    inputs = [_placeholder_port(node) for node in nodes if node.op == "Placeholder"]
    if not outputs or not (inputs or spec.from_):
        raise UsageError(f"{path} is not a frozen TensorFlow graph with inputs and outputs.", _COPY_AGAIN)
    try:
        frozen = Freezer(graph_def).freeze({port.name: port.name for port in inputs}, inputs, outputs, whole=False)
        specs = static_specs(frozen)
    except (KeyError, AttributeError, IndexError, TypeError) as error:
        raise UsageError(f"{path} is damaged: its nodes do not fit together ({error}).", _COPY_AGAIN) from error
    frozen.outputs = [Port.of(port.name, specs[port.name]) for port in frozen.outputs]
    return frozen


def _placeholder_port(node: Any) -> Port:
    shape = tf.TensorShape(node.attr["shape"].shape if "shape" in node.attr else None)
    return Port.of(f"{node.name}:0", tf.TensorSpec(shape, node.attr["dtype"].type))


def saver_functions(meta_graph: Any) -> set[str]:
    """Those with which a session saves and restores it. Python never calls them, and they can be half the graph."""
    saver = meta_graph.saver_def
    names = {name.partition(":")[0] for name in (saver.save_tensor_name, saver.restore_op_name)}
    called = {node.attr["f"].func.name for node in meta_graph.graph_def.node if node.name in names and "f" in node.attr}
    return called - set(meta_graph.object_graph_def.concrete_functions)
