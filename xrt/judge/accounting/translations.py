"""Find, by the names that tf2onnx keeps, what each TensorFlow op became in an export."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from xrt.graphs.graph import Graph, Node, names
from xrt.judge.accounting.sides import digest, value_key

# A rule may add these around any op: they only move elements. Reciprocal ends the Rsqrt before it.
_LAYOUT = names("Identity Transpose Reshape Squeeze Unsqueeze Reciprocal")
_SAME_NAME = names("""
    Abs Cast Ceil Cos Elu Equal Erf Exp Floor LeakyRelu Log MaxPool Neg Pow Relu Selu Sigmoid Sin Softmax Softsign
    Split Sqrt Tanh Tile Slice Pad Sub Less Greater Sign Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh Round
""")
_QUANTISERS = names("""
    FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel
    QuantizeAndDequantizeV2 QuantizeAndDequantizeV3 QuantizeAndDequantizeV4
""")
# Ops that a rule only renames, or folds into the weights before them, with the ONNX ops that they may become.
_RENAMED = {
    **{op: names(op) for op in _SAME_NAME},
    **dict.fromkeys(names("Identity IdentityN StopGradient Snapshot EnsureShape Reshape Squeeze ExpandDims"), _LAYOUT),
    **dict.fromkeys(names("Add AddV2 AddN BiasAdd"), names("Add Sum")),
    **dict.fromkeys(names("Conv2D Conv3D DepthwiseConv2dNative"), names("Conv")),
    **dict.fromkeys(names("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3"), names("MatMul Gemm")),
    **dict.fromkeys(names("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3"), names("BatchNormalization")),
    **dict.fromkeys(names("Mul Square"), names("Mul")),
    **dict.fromkeys(names("ConcatV2 Pack"), names("Concat")),
    **dict.fromkeys(names("SplitV Unpack"), names("Split")),
    "LessEqual": names("LessOrEqual"),
    "GreaterEqual": names("GreaterOrEqual"),
    # These round a half to even, where TensorFlow rounds it up. The cases judge that as a tie.
    **dict.fromkeys(_QUANTISERS, names("QuantizeLinear DequantizeLinear")),
    "Transpose": _LAYOUT,
    "RealDiv": names("Div Mul"),
    "Rsqrt": names("Sqrt"),
    "SquaredDifference": names("Sub Mul"),
    "Relu6": names("Clip"),
    "Maximum": names("Max"),
    "Minimum": names("Min"),
    "NotEqual": names("Equal Not"),
    "LogicalAnd": names("And"),
    "LogicalOr": names("Or"),
    "LogicalNot": names("Not"),
    "SelectV2": names("Where"),
    "AvgPool": names("AveragePool"),
    "Mean": names("ReduceMean GlobalAveragePool"),
    "Sum": names("ReduceSum"),
    "Max": names("ReduceMax GlobalMaxPool"),
    "Min": names("ReduceMin"),
    "GatherV2": names("Gather"),
    **{op: names(f"{op.removesuffix('V2')} Cast") for op in ("ArgMax", "ArgMin", "TopKV2")},
    # TensorFlow leaves open which update of a repeated index wins.
    "TensorScatterUpdate": names("ScatterND Cast"),
    "StridedSlice": names("Slice"),
}
# So many ops together are a model, not a rule's work, and the cases test models.
MAX_NODES = 48
# Where a name lies, the two sides meet again within so many translations.
_HOPS = 2


@dataclass(frozen=True)
class Translation:
    """Source ops and the nodes that they became. Tensors go by the source's names."""

    ours: tuple[Node, ...]
    theirs: tuple[Node, ...]
    # The tensors whose values both sides read, and those that they compute.
    operands: tuple[str, ...]
    results: tuple[str, ...]

    @property
    def is_renaming(self) -> bool:
        if not all(node.op in _RENAMED for node in self.ours):
            return False
        return {node.op for node in self.theirs} <= _LAYOUT.union(*(_RENAMED[node.op] for node in self.ours))


def namesakes(source: Graph, file: Graph, ports: Mapping[str, str]) -> dict[str, str]:
    """The file's tensor for each of the source's that depends on an input. `ports` pairs inputs and outputs."""
    bare = {re.sub(r"(Stateful)?PartitionedCall(_\d+)?/", "", name): name for name in sorted(file.varying)}
    named = {name: bare[name] for name in source.varying if name in bare and bare[name] not in ports.values()}
    return {**named, **ports}


class Translator:
    """Splits two graphs at `twins`, which gives the file's tensor for some of the source's."""

    def __init__(self, source: Graph, file: Graph, twins: Mapping[str, str]) -> None:
        self.source, self.file, self.twins = source, file, twins
        self._back = {theirs: ours for ours, theirs in twins.items()}

    @functools.cached_property
    def translations(self) -> list[Translation]:
        ends = (node for node in self.source.nodes if any(name in self.twins for name in node.outputs))
        return [found for node in ends if (found := self._ending_in(node))]

    def _ending_in(self, last: Node) -> Translation | None:
        results = tuple(name for name in last.outputs if name in self.twins)
        inside = set(results)

        def is_operand(name: str | None) -> bool:
            return name in self.twins and name not in inside

        while True:
            ours, read = _behind(self.source, results, is_operand)
            theirs, also = _behind(
                self.file, map(self.twins.__getitem__, results), lambda n: is_operand(self._back.get(n))
            )
            lone = read ^ {self._back[name] for name in also}
            if not 0 < len(ours) <= MAX_NODES:
                return None
            if not (derived := self._derived(read, lone)):
                return Translation(tuple(ours), tuple(theirs), tuple(sorted(read)), results) if lone <= read else None
            inside.add(derived)

    def _derived(self, read: set[str], lone: set[str]) -> str | None:
        """The last operand that cannot be set freely: only one side reads it, or it is made from such a one."""
        makers = {name: self.source.producer[name] for name in sorted(read | lone) if name in self.source.producer}
        tied = [name for name, node in makers.items() if name in lone or not lone.isdisjoint(node.inputs)]
        return max(tied, key=lambda name: self.source.position[makers[name]], default=None)

    def rewritten(self) -> dict[Translation, list[Translation]]:
        """The first of each kind that is more than a renaming, with all of its kind: other layers, other weights."""
        kinds: dict[str, list[Translation]] = {}
        for each in self.translations:
            if not each.is_renaming and not any("Random" in n.op for n in Graph(each.ours, (), ()).walk()):
                kinds.setdefault(digest(_form(self.source, each.ours), _form(self.file, each.theirs)), []).append(each)
        return {group[0]: group for group in kinds.values()}

    def with_sizes(self, translation: Translation) -> Translation | None:
        """With the nodes that compute its constants and sizes, unless that takes much of the model."""
        ours, theirs = (
            {name for node in side for name in node.outputs} for side in (translation.ours, translation.theirs)
        )
        stops = {name: twin for name, twin in self.twins.items() if name not in ours and twin not in theirs}
        source = self.source.ancestors(translation.results, stops)
        file = self.file.ancestors([self.twins[name] for name in translation.results], set(stops.values()))
        if sum(not self.source.varying.isdisjoint(node.outputs) for node in source) > MAX_NODES:
            return None
        return replace(translation, ours=tuple(source), theirs=tuple(file))

    def operands(self, translation: Translation) -> tuple[list[str], list[str]]:
        """The twins that each side reads, if only for their shapes."""
        theirs = [self._back[name] for name in _read(translation.theirs) if name in self._back]
        return [name for name in _read(translation.ours) if name in self.twins], theirs

    def _beside(self, tensors: set[str]) -> set[str]:
        before = {name for each in self.translations if tensors.intersection(each.results) for name in each.operands}
        return before.union(*(each.results for each in self.translations if tensors.intersection(each.operands)))

    def around(self, chosen: Iterable[Translation]) -> dict[str, str]:
        """The source's tensors in and near these, with their twins where they have one."""
        whole = [found for each in chosen if (found := self.with_sizes(each))]
        near = {name for each in whole for side in (*self.operands(each), each.results) for name in side}
        for _ in range(_HOPS):
            near |= self._beside(near)
        inner = {name for each in whole for node in each.ours for name in node.outputs} & self.source.varying
        return {name: self.twins.get(name, "") for name in sorted(near | inner)}


def _read(nodes: Sequence[Node]) -> list[str]:
    made = {name for node in nodes for name in node.outputs}
    return list(dict.fromkeys(name for node in nodes for name in node.inputs if name not in made))


def _behind(graph: Graph, tensors: Iterable[str], is_end: Callable[[str], bool]) -> tuple[list[Node], set[str]]:
    """The nodes through which values reach `tensors`, in running order, and the ends that they come from."""
    nodes: set[Node] = set()
    ends, pending = set(), list(tensors)
    while pending:
        name = pending.pop()
        if is_end(name):
            ends.add(name)
        elif name in graph.varying and (node := graph.producer.get(name)) and node not in nodes:
            nodes.add(node)
            pending += node.inputs
    return sorted(nodes, key=graph.position.__getitem__), ends


def _form(graph: Graph, nodes: Sequence[Node]) -> list[object]:
    numbers: dict[str, int] = {}

    def tensor(name: str) -> object:
        if (constant := graph.constants.get(name)) is None:
            return numbers.setdefault(name, len(numbers))
        is_weight = constant.value is None or (constant.size > 4 and "float" in constant.dtype)
        return (constant.dtype, constant.shape) if is_weight else value_key(constant.value)

    return [
        (node.op, node.dtypes, sorted(node.attrs.items()), [tensor(name) for name in (*node.inputs, *node.outputs)])
        for node in Graph(tuple(nodes), (), ()).walk()
    ]
