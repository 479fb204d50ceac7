"""Every use of tf2onnx's and protobuf's private API. tests/export/test_weights.py holds each to its behaviour."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
from google.protobuf.internal import encoder, wire_format
from tf2onnx import optimizer
from tf2onnx.optimizer import reshape_optimizer, transpose_optimizer

# Where --large_model keeps the graph in its zip.
ZIPPED_MODEL = "__MODEL_PROTO.onnx"
# Each pass rebuilds the whole graph's indexes, even if it finds nothing to do.
_NEEDS = {
    "remove_redundant_upsample": {"Upsample"},
    "const_dequantize_optimizer": {"DequantizeLinear"},
    "q_dq_optimizer": {"DequantizeLinear", "QuantizeLinear"},
    "loop_optimizer": {"Loop"},
    "global_pool_optimizer": {"ReduceMean", "ReduceMax"},
    "einsum_optimizer": {"Einsum"},
}


class _Transposes(transpose_optimizer.TransposeOptimizer):
    """The same moves. The original starts again from the first node after each."""

    def _optimize_at_current_graph_level(self, graph: Any) -> Any:
        self._g = graph
        self._output_names = {graph.get_node_by_output(name).name for name in graph.outputs}
        graph.topological_sort(graph.get_nodes())
        while self._sweep(graph):
            self.graph_been_opt = True
        self.merge_duplicated_transposes()
        self.post_optimize_action()
        return graph

    def _sweep(self, graph: Any) -> bool:
        """Push each Transpose as far as it goes, and then those that this creates."""
        pending, seen, moved = graph.get_nodes()[::-1], set(graph.get_nodes()), False
        while pending:
            node = pending.pop()
            if node.graph is None or node.type != "Transpose":
                continue
            if transpose_optimizer.is_transpose(node) and self._handle_nhwc_tranpose(node):
                pending.append(node)
                moved = True
            elif node.graph is not None and transpose_optimizer.is_useless_transpose(node):
                self._remove_useless_tranpose(node)
                moved = True
            for new in reversed(graph.get_nodes()):
                if new in seen:
                    break
                seen.add(new)
                pending.append(new)
        return moved


class _Reshapes(reshape_optimizer.ReshapeOptimizer):
    """The original may add an axis and squeeze it out again, but for an output of the graph it loses the Squeeze."""

    def _optimize_reshape(self, node: Any, graph: Any) -> bool:
        return node.output[0] not in graph.outputs and super()._optimize_reshape(node, graph)


def _ops(graph: Any) -> Iterator[str]:
    for node in graph.get_nodes():
        yield node.type
        for body in (node.get_body_graphs() or {}).values():
            yield from _ops(body)


def optimise(graph: Any) -> Any:
    """In a time that grows with the graph, not with its square. A pass that raises leaves `graph` unusable."""
    ops = set(_ops(graph))
    passes = {name: each for name, each in optimizer._get_optimizers().items() if ops & _NEEDS.get(name, ops)}
    passes |= {"optimize_transpose": _Transposes, "reshape_optimizer": _Reshapes}
    # The original also folds reshaped constants first, and sorts the whole graph after each one.
    graph = passes["fold_constants"]().optimize(graph, 0)
    return optimizer.optimize_graph(graph, catch_errors=False, optimizers=passes)


def become(node: Any, op: str, **attrs: Any) -> None:
    """Make a node of tf2onnx's graph this ONNX op, on the same operands."""
    node.type, node.skip_conversion = op, True
    node.attr.clear()
    for name, value in attrs.items():
        node.set_attr(name, value)


def numpy_product() -> Any:
    """A context in which --large_model works. It calls `np.product`, which NumPy 2 removed."""
    return mock.patch.object(np, "product", np.prod, create=True)


def field_head(message: Any, name: str, size: int) -> bytes:
    """What precedes `size` bytes of this field in a serialised message."""
    tag = encoder.TagBytes(message.DESCRIPTOR.fields_by_name[name].number, wire_format.WIRETYPE_LENGTH_DELIMITED)
    return bytes(tag + encoder._VarintBytes(size))
