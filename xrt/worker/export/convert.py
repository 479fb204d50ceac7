"""Convert a frozen graph with tf2onnx, leaving its large weights out and attaching them afterwards.

tf2onnx copies its graph dozens of times, so with the weights inside it needs many times their size in memory.
"""

from __future__ import annotations

import contextlib
from typing import Any

import onnx
import tensorflow as tf
from tf2onnx import optimizer, tf_loader, tfonnx

from xrt.tensors import Array, dtype_name, is_float
from xrt.worker.export import blockers
from xrt.worker.stepping import needed_steps
from xrt.worker.tf.frozen import Emitted, Frozen

# Below this a matrix costs nothing to carry, and rules that want a constant may be looking at it.
LARGE_BYTES = 4096


def state_ports(frozen: Frozen) -> list[tuple[str, str]]:
    """The input and output names under which each state variable is exported."""
    return [(f"state_{index}_in", f"state_{index}_out") for index in range(len(frozen.states))]


def large_weights(frozen: Frozen) -> set[str]:
    # tf2onnx turns a loop into LSTM or GRU only if it can read the weights.
    looped = [name for step in frozen.steps if step.bodies or step.op == "Enter" for name in step.inputs]
    constant = set(frozen.constants)
    for step in frozen.steps:
        if step.inputs and constant.issuperset(step.inputs):
            constant.update(step.outputs)
    looped = [name for name in looped if name in constant]
    keep = {*looped, *(name for step in needed_steps(frozen.steps, (), looped) for name in step.inputs)}
    return {
        name
        for name, value in frozen.constants.items()
        if value.ndim >= 2 and value.nbytes > LARGE_BYTES and is_float(dtype_name(value)) and name not in keep
    }


def convert(frozen: Frozen, opset: int, apart: set[str]) -> tuple[onnx.ModelProto, dict[str, Array], list[Any]]:
    """The model, in which the constants in `apart` are still inputs; their values; and the ops that blocked."""
    emitted = Emitted(frozen, apart.__contains__)
    ports = state_ports(frozen)
    inputs = {emitted.tensor[port.name]: port.name for port in frozen.inputs}
    inputs.update({emitted.tensor[state.input]: name for state, (name, _) in zip(frozen.states, ports)})
    outputs = {emitted.tensor[port.name]: port.name for port in frozen.outputs}
    outputs.update({emitted.tensor[state.output]: name for state, (_, name) in zip(frozen.states, ports)})
    weights = {emitted.tensor[name]: frozen.constants[name] for name in emitted.fed}
    fed = [*inputs, *weights]
    with tf.device("/cpu:0"), tf.Graph().as_default():
        graph_def = tf_loader.tf_optimize(fed, list(outputs), emitted.graph_def)

    def build() -> Any:
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(graph_def, name="")
            return tfonnx.process_tf_graph(
                graph,
                input_names=fed,
                output_names=list(outputs),
                opset=opset,
                tensors_to_rename={old: new for old, new in {**inputs, **outputs}.items() if old != new},
                initialized_tables={frozen.table_name(name).encode(): table for name, table in frozen.tables.items()},
                continue_on_error=True,
            )

    with blockers.listening() as blocked:
        converted = build()
    if not blocked:
        optimised = None
        # The careful mode copies the graph before each pass, so it is kept for when a pass raises.
        with contextlib.suppress(Exception):
            optimised = optimizer.optimize_graph(converted, catch_errors=False)
        converted = optimised or optimizer.optimize_graph(build(), catch_errors=True)
    return converted.make_model("exported by xrt"), weights, blocked
