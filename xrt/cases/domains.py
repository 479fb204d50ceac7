"""Work out what values each input takes: from the options, then the user's data, then the ops that read it."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from xrt.core.cases import Port
from xrt.core.tensors import STRING, Array, as_strings, integer_limits, is_float, is_integer
from xrt.graphs.graph import REARRANGEMENTS, RESHAPES, SHAPE_READERS, Graph, Node, names

JOINS = names("Concat ConcatV2 Pack Pad PadV2 Floor Round Ceil Rint Minimum Maximum ClipByValue Clip Abs")
CHOICES = names("Select SelectV2 Where")
GATHERS = names("Gather GatherV2")
COMPARISONS = names("Equal NotEqual Greater GreaterEqual Less LessEqual GreaterOrEqual LessOrEqual")
_DIVISIONS = names("RealDiv Div FloorDiv FloorMod Mod TruncateDiv TruncateMod")
_POSITIVE = names("Log Sqrt Rsqrt Log1p Lgamma")
# The operand of each op that is a size or a count, where a large or negative value means nothing.
SIZE_OPERANDS = {"Reshape": 1, "Fill": 0, "Range": 1, "Tile": 1, "TopK": 1, "TopKV2": 1, "BroadcastTo": 1, "Expand": 1}
SIZE_OPERANDS |= dict.fromkeys(names("ResizeBilinear ResizeBicubic ResizeArea ResizeNearestNeighbor Pad PadV2"), 1)
SIZE_OPERANDS |= {"Loop": 0, "ConstantOfShape": 0, "Slice": 2, "StridedSlice": 2, "NonMaxSuppressionV3": 2}
_LENGTH_OPERANDS = {"ReverseSequence": 1, "LSTM": 4, "GRU": 4, "RNN": 4}
SMALL_COUNT = 6
_KEPT_TEXTS = 64
_ONNX_BOOL = 9


@dataclass(frozen=True, eq=False)
class Domain:
    """`kind` is any, range, index, mask, length, words or fixed."""

    kind: str = "any"
    low: float = -math.inf
    high: float = math.inf
    whole: bool = False
    # Keys of a vocabulary, samples of the user's text, or a fixed value.
    values: Array | None = None
    # Its text is split into words before it is looked up.
    sentences: bool = False
    # A log, a root or a division reads it.
    positive: bool = False
    # It is compared with zero, so zeros are padding.
    padded: bool = False
    origin: str = ""

    @property
    def known(self) -> bool:
        return self.kind != "any"

    @property
    def is_given(self) -> bool:
        return self.origin in ("--range", "your data")

    def __str__(self) -> str:
        span = f"{self.low:.6g}..{self.high:.6g}"
        count = 0 if self.values is None else self.values.size
        texts = {
            "any": "any whole number" if self.whole else "positive or any scale" if self.positive else "any scale",
            "range": f"whole numbers {span}" if self.whole else span,
            "index": f"ids {span}" + (", padded with 0" if self.padded else ""),
            "mask": "a mask of 0 and 1",
            "length": "sequence lengths",
            "words": f"{'text' if self.sentences else 'values'} from {count} known ones" if count else "random text",
            "fixed": "a fixed value",
        }
        return texts[self.kind] + (f" ({self.origin})" if self.origin else "")


@dataclass(frozen=True)
class _Use:
    """A node that reads the input's values, as `scale * input + offset`, at operand `slot`."""

    graph: Graph
    node: Node
    slot: int
    scale: float
    offset: float

    def other(self) -> float | None:
        return self.graph.scalar(self.node.inputs[1 - self.slot]) if len(self.node.inputs) == 2 else None

    def tests(self, *values: float) -> bool:
        return self.node.op in ("Equal", "NotEqual") and self.other() in values


def _body_inputs(node: Node, slot: int) -> Iterator[tuple[Graph, str]]:
    for body in node.bodies.values():
        index = slot - 1 if node.dtypes and "While" not in node.op else slot
        if not node.dtypes:
            yield body, node.inputs[slot]  # ONNX bodies read outer tensors by name
        elif 0 <= index < len(body.inputs):
            yield body, body.inputs[index]


def _uses(graph: Graph, tensor: str) -> list[_Use]:
    """Breadth first, so that the plainest path to a node decides its scale and offset."""
    found, seen, pending = [], {(id(graph), tensor)}, deque([(graph, tensor, 1.0, 0.0)])
    while pending:
        inner, name, scale, offset = pending.popleft()
        for node in inner.consumers.get(name, ()):
            use = _Use(inner, node, node.inputs.index(name), scale, offset)
            found.append(use)
            onward = [(body, arg, scale, offset) for body, arg in _body_inputs(node, use.slot)]
            if mapped := _passes(use):
                onward += [(inner, output, *mapped) for output in node.outputs]
            for item in onward:
                if (id(item[0]), item[1]) not in seen:
                    seen.add((id(item[0]), item[1]))
                    pending.append(item)
    return found


def _passes(use: _Use) -> tuple[float, float] | None:
    """The scale and offset after a node that hands the input's values on."""
    op, other = use.node.op, use.other()
    data_slot = int(op == "Split" and bool(use.node.dtypes))
    moves = op in JOINS or (op in REARRANGEMENTS and use.slot == data_slot) or (op in CHOICES and use.slot)
    if moves or (op == "Cast" and not _casts_to_bool(use.node)):
        return use.scale, use.offset
    if other is None or not math.isfinite(other):
        return None
    return _affine(use, other)


def _affine(use: _Use, other: float) -> tuple[float, float] | None:
    op, scale, offset = use.node.op, use.scale, use.offset
    if op in ("Add", "AddV2"):
        return scale, offset + other
    if op == "Sub":
        return (scale, offset - other) if use.slot == 0 else (-scale, other - offset)
    if op == "Mul" and other:
        return scale * other, offset * other
    return (scale / other, offset / other) if op in ("RealDiv", "Div") and other and use.slot == 0 else None


def _casts_to_bool(node: Node) -> bool:
    return node.op == "Cast" and (node.attrs.get("DstT") == "bool" or node.attrs.get("to") == _ONNX_BOOL)


def table_rows(graph: Graph, node: Node, shapes: Mapping[str, Sequence[int | None]] | None = None) -> int | None:
    """How many rows a Gather can pick from."""
    table = node.inputs[0]
    while (producer := graph.producer.get(table)) and producer.op in ("Identity", "Cast", "DequantizeLinear", "Mul"):
        table = producer.inputs[0]
    axis = graph.scalar(node.inputs[2]) if len(node.inputs) > 2 else node.attrs.get("axis", 0)
    shape = graph.constants[table].shape if table in graph.constants else (shapes or {}).get(table)
    return shape[int(axis)] if shape and axis is not None and -len(shape) <= axis < len(shape) else None


def _ids(port: Port, uses: Sequence[_Use], shapes: Mapping[str, Sequence[int | None]]) -> Domain | None:
    ranges, whole = [], True
    for use in uses:
        rows: float | None = None
        if use.node.op in GATHERS and use.slot == 1:
            rows = table_rows(use.graph, use.node, shapes)
        elif use.node.op == "OneHot" and use.slot == 0:
            rows = use.graph.scalar(use.node.inputs[1])
        if rows:
            ranges.append(sorted((edge - use.offset) / use.scale for edge in (0, rows - 1)))
            whole &= use.scale == 1
    if not ranges:
        return None
    low, high = np.max(ranges, 0)[0].item(), np.min(ranges, 0)[1].item()
    low, high = (low, high) if low <= high else ranges[0]
    if is_integer(port.dtype):
        limits, whole = integer_limits(port.dtype), True
        low, high = max(math.ceil(low), limits.min), min(math.floor(high), limits.max)
    return Domain("index" if whole else "range", low, high, whole, origin="it picks rows of a table")


def _mask_role(use: _Use, port: Port) -> str | None:
    """What a node that reads the input does with it, if that is something done with a mask."""
    op = use.node.op
    if abs(use.scale) >= 1e3 and abs(use.scale + use.offset) < 1e-3 * abs(use.scale):
        return "adds"  # as in `(1 - mask) * -1e9`
    if _casts_to_bool(use.node) or use.tests(0, 1):
        return "tests"
    if is_float(port.dtype):
        return None
    if op in COMPARISONS and use.other() in (0, 0.5):
        return "tests"
    return "weighs" if op == "Mul" and len(port.shape or ()) >= 2 else "counts" if op in ("Sum", "ReduceSum") else None


def _is_mask(port: Port, uses: Sequence[_Use]) -> bool:
    reads = [use for use in uses if not _passes(use) and use.node.op not in SHAPE_READERS and not use.node.bodies]
    roles = {_mask_role(use, port) for use in reads}
    declared = port.dtype == "bool" or "mask" in port.name.lower() or "adds" in roles
    return declared or (None not in roles and ("tests" in roles or roles >= {"weighs", "counts"}))


def _is_length(uses: Sequence[_Use]) -> bool:
    for use in uses:
        if _LENGTH_OPERANDS.get(use.node.op) == use.slot:
            return True
        if use.node.op in COMPARISONS:
            other = use.node.inputs[1 - use.slot]
            node, value = use.graph.source_of(other, RESHAPES | {"Cast"}), use.graph.value(other)
            counts_up = value is not None and value.size > 1 and np.array_equal(value.ravel(), np.arange(value.size))
            if counts_up or (node and node.op == "Range"):
                return True
    return False


def _keys(graph: Graph, node: Node, text: bool, vocabularies: Mapping[str, Array]) -> list[Array]:
    if node.op.startswith("LookupTableFind") and node.inputs[0] in vocabularies:
        return [vocabularies[node.inputs[0]]]
    if node.op in ("CategoryMapper", "LabelEncoder"):
        kind, convert = ("strings", as_strings) if text else ("int64s", np.array)
        return [convert(node.attrs.get(f"cats_{kind}") or node.attrs.get(f"keys_{kind}") or [])]
    compared = node.inputs if text and node.op in ("Equal", "NotEqual") else ()
    return [value for value in map(graph.value, compared) if value is not None]


def _words(graph: Graph, port: Port, vocabularies: Mapping[str, Array], direct: Sequence[_Use]) -> Domain | None:
    text = port.dtype == STRING
    nodes = graph.descendants([port.name]) if text else [use.node for use in direct]
    found = [keys.ravel() for node in nodes for keys in _keys(graph, node, text, vocabularies)]
    if found := [keys for keys in found if keys.size and (keys.dtype == object) == text]:
        sentences = any(node.op.startswith("StringSplit") for node in nodes)
        return Domain("words", values=np.concatenate(found), sentences=sentences, origin="its vocabulary")
    return Domain("words", sentences=True) if text else None


def from_graph(graph: Graph, port: Port, ports: Sequence[Port], vocabularies: Mapping[str, Array]) -> Domain:
    uses = _uses(graph, port.name)
    if words := _words(graph, port, vocabularies, uses):
        return words
    padded = any(use.tests(0) for use in uses)
    if ids := _ids(port, uses, {p.name: p.shape for p in ports if p.shape}):
        return replace(ids, padded=padded)
    if _is_mask(port, uses):
        return Domain("mask", 0, 1, whole=True)
    divides = any(use.node.op in _DIVISIONS and use.slot == 1 for use in uses)
    if is_integer(port.dtype):
        return _counts(port, uses) or Domain(low=_least(graph, port), whole=True, positive=divides)
    return Domain(positive=divides or any(use.node.op in _POSITIVE for use in uses), padded=padded)


def _counts(port: Port, uses: Sequence[_Use]) -> Domain | None:
    if _is_length(uses):
        return Domain("length", 1, whole=True)
    if port.dtype == "uint8":
        return Domain("range", 0, 255, whole=True, origin="its type")
    sizes = any(SIZE_OPERANDS.get(use.node.op) == use.slot or "While" in use.node.op for use in uses)
    return Domain("range", 1, SMALL_COUNT, whole=True, origin="it is a size or a count") if sizes else None


def _least(graph: Graph, port: Port) -> float:
    below = graph.descendants([port.name])
    reached = {port.name, *(name for node in below if node.op not in SHAPE_READERS for name in node.outputs)}
    indexes = any(n.op.startswith(("Gather", "OneHot")) and n.inputs[n.op != "OneHot"] in reached for n in below)
    return 0 if indexes or port.dtype.startswith("u") else -math.inf


def refine(
    inferred: Domain, port: Port, samples: Sequence[Array], bounds: tuple[float, float] | None, fixed: Array | None
) -> Domain:
    """The domain to use, given the user's data, --range and --value."""
    if fixed is not None:
        return Domain("fixed", values=fixed, origin="--value")
    whole = inferred.whole or not is_float(port.dtype)
    if bounds is not None:
        kind = "index" if inferred.kind == "index" else "range"
        return Domain(kind, *bounds, whole, padded=inferred.padded and bounds[0] <= 0, origin="--range")
    if port.dtype == STRING:
        if inferred.values is not None or not any(sample.size for sample in samples):
            return inferred
        texts = np.concatenate([sample.ravel()[:_KEPT_TEXTS] for sample in samples[:_KEPT_TEXTS]])
        return Domain("words", values=texts, origin="your data")
    return inferred if port.dtype.startswith("complex") else _from_data(inferred, port, samples, whole)


def _from_data(inferred: Domain, port: Port, samples: Sequence[Array], whole: bool) -> Domain:
    low, high, count, all_whole = math.inf, -math.inf, 0, True
    for sample in samples:  # one at a time, as they may be mapped files
        data = sample[np.isfinite(sample)].astype(np.float64)
        low, high = min(low, float(data.min(initial=math.inf))), max(high, float(data.max(initial=-math.inf)))
        count, all_whole = count + data.size, all_whole and bool((data == np.rint(data)).all())
    # A few sentences never use a whole vocabulary, and a mask of ones hides every fault in masking.
    if inferred.kind in ("index", "mask", "length", "words") and inferred.low <= low and high <= inferred.high:
        return inferred
    if not count or (low == high and count > 1 and is_float(port.dtype)):
        return inferred  # a dummy of zeros or ones says nothing of the real range
    whole = whole or (count >= 16 and all_whole)
    return Domain("range", low, high, whole, padded=inferred.padded, origin="your data")


def size_hints(graph: Graph, port: Port) -> list[tuple[int, ...]]:
    """Shapes that the input is reshaped to at once, which tell what its dynamic sizes must be."""
    reshapes = [use for use in _uses(graph, port.name) if use.node.op == "Reshape" and use.slot == 0]
    shapes = [use.graph.value(use.node.inputs[1]) for use in reshapes]
    return [tuple(map(int, shape.ravel())) for shape in shapes if shape is not None]
