"""Convert a frozen graph with tf2onnx, leaving its large weights out and attaching them afterwards.

tf2onnx copies its graph dozens of times, so with the weights inside it needs many times their size in memory.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any

import onnx
import tensorflow as tf
from tf2onnx import optimizer, tf_loader, tfonnx

from xrt.formats.onnx.export import blockers
from xrt.formats.onnx.export.private import optimise
from xrt.sources.tensorflow.frozen import Emitted, Frozen

# A private name is gone, or one of tf2onnx's passes trips over a valid graph, which its own command survives too.
_PASS_FAILURES = (AttributeError, AssertionError, LookupError, RuntimeError, TypeError, ValueError)


def state_ports(frozen: Frozen) -> list[tuple[str, str]]:
    """The input and output names under which each state variable is exported."""
    return [(f"state_{index}_in", f"state_{index}_out") for index in range(len(frozen.states))]


def convert(
    frozen: Frozen, opset: int, apart: set[str], hooks: Sequence[Callable[[Any], Any]]
) -> tuple[onnx.ModelProto, dict[str, str], list[Any]]:
    """The model, in which the constants in `apart` are inputs; the constant for each; and the ops that blocked."""
    emitted = Emitted(frozen, apart.__contains__)
    ports = state_ports(frozen)
    inputs = {emitted.tensor[port.name]: port.name for port in frozen.inputs}
    inputs.update({emitted.tensor[state.input]: name for state, (name, _) in zip(frozen.states, ports)})
    outputs = {emitted.tensor[port.name]: port.name for port in frozen.outputs}
    outputs.update({emitted.tensor[state.output]: name for state, (_, name) in zip(frozen.states, ports)})
    weights = {emitted.tensor[name]: name for name in emitted.fed}
    fed = [*inputs, *weights]
    with tf.device("/cpu:0"), tf.Graph().as_default():
        graph_def = tf_loader.tf_optimize(fed, list(outputs), emitted.graph_def)

    def rewriter(graph: Any, _: Any) -> Any:
        for hook in hooks:
            hook(graph)
        return graph.get_nodes()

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
                custom_rewriter=[rewriter],
            )

    with blockers.listening() as blocked:
        converted = build()
    if not blocked:
        try:
            converted = optimise(converted)
        except _PASS_FAILURES:
            logging.getLogger(__name__).warning("A pass failed, so tf2onnx's slow optimiser takes over.", exc_info=True)
            converted = optimizer.optimize_graph(build(), catch_errors=True)
    return converted.make_model("exported by xrt"), weights, blocked
