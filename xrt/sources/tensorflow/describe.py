"""Tell the coordinator, which has no TensorFlow, what a source looks like."""

from __future__ import annotations

import dataclasses
from typing import Any, TypedDict, cast

import numpy as np
import tensorflow as tf

from xrt.core.tensors import STRING, Array, Tensors, dtype_name
from xrt.sources.tensorflow import bundle, sources
from xrt.sources.tensorflow.frozen import Emitted, Port, output_layout
from xrt.sources.tensorflow.spec import SourceSpec, State
from xrt.sources.tensorflow.steps import TfSteps
from xrt.workers.stepping import Step, StepOptions

# Axes, shapes, thresholds and small tables travel whole; for weights, the shape and range are enough.
SMALL = 512


def _attr(attr: Any) -> Any:
    kind = attr.WhichOneof("value")
    if kind == "list":
        return [*attr.list.i, *attr.list.f, *(text.decode(errors="replace") for text in attr.list.s)]
    if kind == "type":
        return tf.as_dtype(attr.type).name
    if kind == "s":
        return attr.s.decode(errors="replace")
    return getattr(attr, kind) if kind in ("i", "f", "b") else None


def _node(step: Step) -> dict[str, Any]:
    return {
        "name": step.name,
        "op": step.op,
        "inputs": step.inputs,
        "outputs": step.outputs,
        "attrs": {key: _attr(attr) for key, attr in step.attrs.items()},
        "dtypes": [tf.as_dtype(code).name for _, _, code in output_layout(step.op, step.attrs)],
        "bodies": {
            key: {"inputs": body.inputs, "outputs": body.outputs, "nodes": [_node(inner) for inner in body.steps]}
            for key, body in step.bodies.items()
        },
    }


def _constant(value: Array) -> dict[str, Any]:
    small = value.size <= SMALL or dtype_name(value) == STRING
    return {"dtype": dtype_name(value), "shape": value.shape, "value": value if small else None}


class Described(TypedDict):
    """Ports, nodes and constants are in the plain forms that `Port` and `Graph` read."""

    inputs: list[dict[str, Any]]
    outputs: list[dict[str, Any]]
    nodes: list[dict[str, Any]]
    constants: dict[str, dict[str, Any]]
    placed: bool
    vocabularies: dict[str, Array]
    states: list[State]
    layers: list[str]
    keras: bool
    left_out: list[str]


def describe(spec: SourceSpec) -> Described:
    source = sources.get(spec)
    frozen = source.frozen
    return {
        "inputs": [dataclasses.asdict(port) for port in frozen.inputs],
        "outputs": [dataclasses.asdict(port) for port in frozen.outputs],
        "nodes": [_node(step) for step in frozen.steps],
        "constants": {name: _constant(value) for name, value in frozen.constants.items()},
        "placed": frozen.placed,
        "vocabularies": {name: keys for name, (keys, _) in frozen.tables.items()},
        "states": [cast("State", vars(state)) for state in frozen.states],
        "layers": source.layers,
        "keras": source.keras is not None,
        "left_out": source.left_out,
    }


def stepper(spec: SourceSpec, options: StepOptions) -> TfSteps:
    return TfSteps(sources.get(spec).frozen, options)


def write_bundle(spec: SourceSpec, path: str) -> None:
    bundle.write(sources.get(spec).frozen, path)


def write_part(
    spec: SourceSpec, feeds: Tensors, fetches: list[str], path: str
) -> tuple[dict[str, str], dict[str, Array]]:
    """Save the graph between two sets of tensors as a GraphDef, and return each one's name in it.

    What were variables become further inputs, returned with their values, so that no optimiser folds them.
    """
    frozen = sources.get(spec).frozen
    declared = {port.name: port for port in frozen.inputs}
    inputs = [declared.get(name) or Port(name, dtype_name(a), list(np.shape(a))) for name, a in feeds.items()]
    outputs = [Port(name, "float32", None) for name in fetches]
    part = dataclasses.replace(frozen, inputs=inputs, outputs=outputs, states=[]).pruned()
    emitted = Emitted(part, lambda name: name in part.variables)
    emitted.drop_placeholders()
    with open(path, "wb") as file:
        file.write(emitted.graph_def.SerializeToString())
    names = {name: emitted.tensor[name] for name in [*feeds, *fetches, *emitted.fed]}
    return names, {name: part.constants[name] for name in emitted.fed}


def tables(spec: SourceSpec) -> dict[str, list[Array]]:
    """The keys and values of each lookup table, by the node that reads it."""
    frozen = sources.get(spec).frozen
    readers = {step.inputs[0]: step.name for step in reversed(frozen.steps) if step.op == "LookupTableFindV2"}
    return {readers[name]: list(table) for name, table in frozen.tables.items() if name in readers}
