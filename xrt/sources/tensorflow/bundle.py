"""Hand a frozen graph from one TensorFlow to another, so that a model loaded under `--python` exports in xrt's own."""

from __future__ import annotations

import dataclasses
import json
from typing import Any

import numpy as np
import tensorflow as tf

from xrt.core.tensors import Array, pack, unpack
from xrt.sources.tensorflow.frozen import AttrValue, Body, Frozen, Port, State
from xrt.sources.tensorflow.private import op_def
from xrt.workers.stepping import Step


def _bytes(proto: Any) -> Array:
    return np.frombuffer(proto.SerializeToString(), np.uint8)


def _plain_step(step: Step) -> dict[str, Any]:
    bodies = {
        key: {
            **vars(body),
            "steps": [_plain_step(inner) for inner in body.steps],
            "input_shapes": [shape if shape is None else _bytes(shape) for shape in body.input_shapes],
        }
        for key, body in step.bodies.items()
    }
    return {**vars(step), "attrs": {key: _bytes(attr) for key, attr in step.attrs.items()}, "bodies": bodies}


def _step(plain: dict[str, Any]) -> Step:
    shape_type = type(tf.TensorShape(None).as_proto())
    bodies = {}
    for key, body in plain["bodies"].items():
        shapes = [shape if shape is None else shape_type.FromString(shape.tobytes()) for shape in body["input_shapes"]]
        bodies[key] = Body(**{**body, "steps": [_step(inner) for inner in body["steps"]], "input_shapes": shapes})
    # An op may have gained attributes since the TensorFlow that wrote it.
    attrs = {a.name: a.default_value for a in getattr(op_def(plain["op"]), "attr", ()) if a.HasField("default_value")}
    attrs.update({key: AttrValue.FromString(data.tobytes()) for key, data in plain["attrs"].items()})
    return Step(**{**plain, "attrs": attrs, "bodies": bodies})


def write(frozen: Frozen, path: str) -> None:
    plain = {
        "steps": [_plain_step(step) for step in frozen.steps],
        "constants": frozen.constants,
        "inputs": [dataclasses.asdict(port) for port in frozen.inputs],
        "outputs": [dataclasses.asdict(port) for port in frozen.outputs],
        "states": [vars(state) for state in frozen.states],
        "variables": sorted(frozen.variables),
        "tables": frozen.tables,
        "handles": list(frozen.handles),
        "compiled_calls": frozen.compiled_calls,
    }
    with open(path + ".tensors", "wb") as tensors, open(path, "w") as file:
        json.dump(pack(plain, tensors), file)


def read(path: str) -> Frozen:
    with open(path + ".tensors", "rb") as tensors, open(path) as file:
        plain = unpack(json.load(file), tensors)
    return Frozen(
        steps=[_step(step) for step in plain["steps"]],
        constants=plain["constants"],
        inputs=[Port(**port) for port in plain["inputs"]],
        outputs=[Port(**port) for port in plain["outputs"]],
        states=[State(**state) for state in plain["states"]],
        variables=set(plain["variables"]),
        tables={name: (keys, values) for name, (keys, values) in plain["tables"].items()},
        handles=dict.fromkeys(plain["handles"]),
        compiled_calls=plain["compiled_calls"],
    )
