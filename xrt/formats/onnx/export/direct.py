"""Let a mending ask for an ONNX node that no TensorFlow op converts to.

The request travels as a PyFunc, which takes any operands and which no optimiser touches. It never runs.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import onnx
import tensorflow as tf

from xrt.formats.onnx.export.attach import attributes, set_attributes
from xrt.formats.onnx.export.mending import Converted
from xrt.formats.onnx.export.private import become
from xrt.formats.onnx.walk import all_graphs, all_nodes

_MARK = "onnx:"


def onnx_node(op: str, inputs: Sequence[Any], outputs: Sequence[Any], **attrs: Any) -> list[Any]:
    """`outputs` are TensorSpecs. An input of None is an optional one left out."""
    token = _MARK + json.dumps([op, [tensor is not None for tensor in inputs], attrs])
    given = [tensor for tensor in inputs if tensor is not None]
    results = tf.raw_ops.PyFunc(input=given, token=token, Tout=[spec.dtype for spec in outputs], name=op)
    return [tf.ensure_shape(result, spec.shape) for result, spec in zip(results, outputs)]


def unwrap(graph: Any) -> None:
    """In tf2onnx's graph, turn each request into its node."""
    for node in graph.get_nodes():
        token = node.get_attr_value("token", b"").decode() if node.type == "PyFunc" else ""
        if not token.startswith(_MARK):
            continue
        op, present, attrs = json.loads(token[len(_MARK) :])
        given = iter(list(node.input))
        graph.replace_inputs(node, [next(given) if here else "" for here in present])
        become(node, op, **attrs)
        for output in node.output:
            for reader in graph.find_output_consumers(output):
                if reader.type == "EnsureShape":
                    graph.copy_shape(reader.output[0], output)


def insert_bodies(outer: Converted, bodies: dict[str, Converted]) -> None:
    """Give each Scan the body that its `body` attribute names.

    A body's inputs beyond its states and sequences do not change from step to step. They came as further operands,
    which kept them alive, and are now read from the outer graph, as are its constants.
    """
    for node in [node for node in all_nodes(outer.model.graph) if node.op_type == "Scan"] if bodies else ():
        attrs = attributes(node)
        if not isinstance(attrs.get("body"), bytes):
            continue
        key, count = attrs["body"].decode(), attrs["num_scan_inputs"] + attrs["scan_input_axes"][0]
        inner = bodies[key]
        graph = onnx.GraphProto()
        graph.CopyFrom(inner.model.graph)
        names = {name: f"{key}/{name}" for name in inner.constants}
        outer.constants.update({names[name]: value for name, value in inner.constants.items()})
        names.update(zip([value.name for value in graph.input[count:]], node.input[count:]))
        del graph.input[count:], node.input[count:]
        for reader in all_nodes(graph):
            reader.input[:] = [names.get(name, name) for name in reader.input]
        _detach_ends(graph)
        graph.name, graph.doc_string = key, ""
        set_attributes(node, body=graph, scan_input_axes=None)
        outer.applied |= inner.applied
        outer.token += inner.token
        domains = {entry.domain for entry in outer.model.opset_import}
        outer.model.opset_import.extend(entry for entry in inner.model.opset_import if entry.domain not in domains)


def _detach_ends(body: onnx.GraphProto) -> None:
    # tract adds the sequence axis to a scanned output for all its readers, so each output must have none.
    for value in body.output:
        body.node.append(onnx.helper.make_node("Identity", [value.name], [f"{value.name}/out"], f"{value.name}/out"))
        value.name += "/out"
    for part in all_graphs(body):
        del part.value_info[:]
    # Each conversion numbers its unknown sizes anew, so the same name need not be the same size.
    for value in [*body.input, *body.output]:
        for dimension in value.type.tensor_type.shape.dim:
            dimension.ClearField("dim_param")


def scan(body: str, states: list[Any], sequences: list[Any], fixed: list[Any], outputs: list[Any]) -> list[Any]:
    """A Scan of `Draft.bodies[body]`. tf2onnx drops unknown attributes, so a known one carries the state count."""
    operands = [*states, *sequences, *fixed]
    return onnx_node(
        "Scan", operands, outputs, body=body, num_scan_inputs=len(sequences), scan_input_axes=[len(states)]
    )
