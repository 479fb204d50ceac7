"""A graph as layers: the Keras layer that a node belongs to, its weight, and the outline of a whole model."""

import re
from collections import Counter
from collections.abc import Iterable

from xrt.graphs.graph import REARRANGEMENTS, SHAPE_READERS, Graph, Node, names

_NUMBER = re.compile(r"_\d+$")
_CALL = re.compile(r"(Stateful)?PartitionedCall(_\d+)?")

# Converters add, drop and fold these freely.
_PLUMBING = REARRANGEMENTS | SHAPE_READERS | names("""
    Add AddV2 AddN BiasAdd Sub Mul Neg Div RealDiv Reciprocal Sqrt Rsqrt Cast Pad Concat ConcatV2 Pack SpaceToBatchND
    BatchNormalization FusedBatchNormV3 NoOp
""")  # fmt: skip
_SAME_OP = {"Relu6": "Clip", "AvgPool": "AveragePool", "Mean": "ReduceMean", "GlobalAveragePool": "ReduceMean"}
_SAME_OP |= {"GlobalMaxPool": "ReduceMax", "Maximum": "Max", "Minimum": "Min", "Erfc": "Erf", "TopKV2": "TopK"}


def is_product(node: Node) -> bool:
    return "MatMul" in node.op or "Conv" in node.op or node.op in ("Gemm", "Einsum")


def weight_of(graph: Graph, node: Node) -> str | None:
    """The constant behind the operand that no input reaches. A product of two activations has none."""
    tensor = next((name for name in node.inputs[1::-1] if name not in graph.varying), None)
    while tensor and (maker := graph.producer.get(tensor)) and maker.inputs:
        tensor = maker.inputs[0]
    return tensor


def outline(graph: Graph) -> Counter[tuple[int, str]]:
    """Each product, activation and pooling, with how many products precede it. Alike for a source and its export."""
    depths: dict[str, int] = {}
    found: Counter[tuple[int, str]] = Counter()
    for node in graph.nodes:
        depth = max((depths.get(name, 0) for name in node.inputs), default=0) + is_product(node)
        depths |= dict.fromkeys(node.outputs, depth)
        if node.op not in _PLUMBING and not graph.varying.isdisjoint(node.outputs):
            op = "ReduceMax" if node.op == "Max" and node.dtypes else _SAME_OP.get(node.op, node.op)
            op = ("Conv" if "Conv" in op else "MatMul") if is_product(node) else op
            found[depth, f"{op} {node.attrs.get('alpha', 0):.4g}" if op == "LeakyRelu" else op] += 1
    return found


def scopes(node: str) -> list[str]:
    parts = re.sub(r"^.*#\d+/", "", node).split("/")[:-1]
    return [part for part in parts if part and not _CALL.fullmatch(part)]


class Layers:
    """`known` are layer names from the model or its variables; `nodes` are all the graph's node names.

    `rooted` says that the outermost scope is the model itself.
    """

    def __init__(self, known: Iterable[str], nodes: Iterable[str], rooted: bool = False) -> None:
        self._known = set(known)
        paths = [path for path in map(scopes, nodes) if path]
        roots = {path[0] for path in paths}
        self._root = roots.pop() if len(roots) == 1 and (rooted or any(len(path) > 1 for path in paths)) else None
        self._scopes = {part for path in paths for part in path}
        self._numbered = self._are_numbered({part for path in paths for part in path[:2]})

    def _are_numbered(self, parts: set[str]) -> bool:
        """Keras 3 adds a number to every scope, so layer `dense` is `dense_1` and `dense_1` is `dense_1_2`."""
        stripped = sum(_NUMBER.sub("", part) in self._known for part in parts)
        return bool(parts) and all(map(_NUMBER.search, parts)) and stripped >= len(parts & self._known)

    def of(self, node: str) -> str | None:
        path = scopes(node)
        path = path[1:] if path and path[0] == self._root else path
        # A converter makes scopes of its own, out of the names of nodes and tensors.
        own = bool(path) and path[0] in self._scopes
        if self._numbered:
            path = [_NUMBER.sub("", part) for part in path]
        known = [part for part in path if part in self._known and not part.endswith("_cell")]
        return known[-1] if known else path[0] if own else None
