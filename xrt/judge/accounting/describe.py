"""Say how the two sides of a region differ, at which of the file's nodes, and when it shows."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from xrt.core.cases import shape_text
from xrt.core.tensors import Array
from xrt.core.wording import listed
from xrt.graphs.graph import RESHAPES, Node, names
from xrt.graphs.layers import is_product
from xrt.judge.accounting.clues import unshared
from xrt.judge.accounting.regions import Region
from xrt.judge.accounting.sides import REDEFINED, Counterpart, Side, changed_attributes, value_key

MAX_QUOTED, MAX_OPS, MAX_CLAUSES = 8, 6, 3
# What an op does with its one constant.
_VERBS = {
    "Min": "caps at",
    "Max": "floors at",
    "Clip": "clips at",
    "Add": "adds",
    "Mul": "multiplies by",
    "Pow": "raises to",
    "Mod": "takes the remainder by",
    **dict.fromkeys(names("Greater GreaterOrEqual Less LessOrEqual Equal"), "compares with"),
}
_PLUMBING = RESHAPES | names("Transpose Expand Shape")


def shown(value: Any) -> str:
    if isinstance(value, np.ndarray):
        if value.size > MAX_QUOTED:
            return f"{value.dtype.name if value.dtype != object else 'string'}{shape_text(value.shape)}"
        return shown(value.flat[0] if value.size == 1 else list(value.ravel()))
    if isinstance(value, list):
        return f"[{', '.join(map(shown, value))}]" if len(value) <= MAX_QUOTED else f"{len(value)} values"
    if isinstance(value, float | np.floating):
        text = re.sub(r"e\+?(-?)0*", r"e\1", f"{value:.6g}").replace("nan", "NaN")
        return f"{text[:-5]}e5" if re.fullmatch(r"-?\d00000", text) else text
    return repr(value.decode(errors="replace")) if isinstance(value, bytes) else "none" if value is None else str(value)


def _array_change(what: str, ours: Array, theirs: Array) -> str:
    if ours.shape != theirs.shape:
        return f"{what} has shape {list(ours.shape)} in the source, {list(theirs.shape)} in the file"
    if ours.ndim > 1 and ours.shape[-1] == ours.shape[-2] and np.array_equal(ours.swapaxes(-1, -2), theirs):
        return f"{what} is transposed in the file"
    places = np.flatnonzero(ours != theirs)
    if not places.size:
        return f"{what} is {ours.dtype} in the source, {theirs.dtype} in the file"
    first = places[0]
    where = [int(index) for index in np.unravel_index(first, ours.shape)]
    example = f"at {where} the source has {shown(ours.flat[first])}, the file {shown(theirs.flat[first])}"
    return f"{what} differs in {places.size} of {ours.size} values: {example}"


def _change(what: str, ours: Any, theirs: Any) -> str:
    if ours is not None and theirs is not None and max(np.size(ours), np.size(theirs)) > MAX_QUOTED:
        return _array_change(what, np.asarray(ours), np.asarray(theirs))
    if np.shape(ours) == np.shape(theirs) and np.ndim(ours) == 1 < np.size(ours):
        if len(places := np.flatnonzero(np.not_equal(ours, theirs))) == 1:
            what, ours, theirs = f"{what}[{places[0]}]", ours[places[0]], theirs[places[0]]
    if shown(ours) == shown(theirs) and isinstance(ours, np.ndarray):
        return _array_change(what, ours, theirs)
    return f"{what} is {shown(ours)} in the source, {shown(theirs)} in the file"


def _attribute(key: str, value: Any) -> Any:
    return helper.tensor_dtype_to_np_dtype(value).name if key == "to" and isinstance(value, int) else value


def _constant_change(what: str, op: str, ours: Array | None, theirs: Array | None) -> str:
    quotable = ours is not None and theirs is not None and ours.size == theirs.size <= MAX_QUOTED
    if op not in _VERBS or not quotable or shown(ours) == shown(theirs):
        return _change(what, ours, theirs)
    again = "".join(f"{word} " for word in _VERBS[op].split()[1:][-1:])
    return f"the source {_VERBS[op]} {shown(ours)}, the file {again}{shown(theirs)}"


def _twin_changes(source: Counterpart, ours: Node, file: Counterpart, theirs: Node) -> Iterator[str]:
    own, other = source.attributes(ours), file.attributes(theirs)
    for key in changed_attributes(source, ours, file, theirs):
        yield _change(f"{ours.op}'s {key}", _attribute(key, own.get(key)), _attribute(key, other.get(key)))
    first, second = list(map(source.constant, source.operands(ours))), list(map(file.constant, file.operands(theirs)))
    keys, other_keys = list(map(value_key, first)), list(map(value_key, second))
    if keys != other_keys and sorted(keys) == sorted(other_keys):
        yield f"{ours.op}'s operands are in another order"
        return
    if [a is None for a in first] == [b is None for b in second][::-1] != [b is None for b in second]:
        second.reverse()
    for slot, (a, b) in enumerate(itertools.zip_longest(first, second)):
        if value_key(a) != value_key(b):
            yield _constant_change(f"{ours.op}'s {source.operand_name(ours, slot) or 'constant'}", ours.op, a, b)


def _ops(side: Counterpart, nodes: Sequence[Node]) -> str:
    """With the constants that are short enough to quote."""
    texts = []
    for node in nodes:
        values = [value for name in side.operands(node) if (value := side.constant(name)) is not None]
        quoted = [shown(value) for value in values if value.size <= 3] if node.op != "Gather" else []
        quoted += [f"to {_attribute('to', node.attrs['to'])}"] if node.op == "Cast" and "to" in node.attrs else []
        quoted += [shown(node.attrs[key]) for key in ("activation", "alpha", "axes", "axis") if node.attrs.get(key)]
        texts.append(node.op + (f"({', '.join(quoted)})" if quoted else ""))
    return listed(texts, MAX_OPS)


@dataclass(frozen=True)
class Description:
    # The file's nodes that differ or, if it only lacks some, the one at the gap.
    nodes: tuple[Node, ...]
    # The source's nodes that differ.
    source_nodes: tuple[Node, ...]
    text: str
    # Whether the file has nothing in the place of the source's nodes.
    lacks: bool = False
    # Whether the file's node is the source's, on another operand.
    misreads: bool = False


def _after_gap(region: Region, lost: Sequence[Node]) -> list[Node]:
    """The file's like of a node that reads what the lost ones make."""
    source, file = region.probes.source, region.probes.file
    made = {name for node in lost for name in node.outputs}
    after = {source.local_key(n) for n in source.flat(region.core[0]) if n not in lost and made.intersection(n.inputs)}
    return [node for node in file.flat(region.core[1]) if file.local_key(node) in after][:1]


def _at_gap(region: Region, lost: Sequence[Node]) -> Node | None:
    """An Identity in the place of the lost nodes, or else the node before them or, at an input, the one after."""
    source, file, readers = region.probes.source, region.probes.file, _after_gap(region, lost)
    read = [name for name in readers[0].inputs if not file.is_constant(name)] if readers else []
    operands = {source.original(name) for node in lost for name in node.inputs}
    fed = {link.file for link in region.file_feeds if link.source in operands}
    gap = min(read, key=lambda name: (file.original(name) == name, name not in fed), default=region.end.file)
    makers = {name: node for node in file.graph.walk() for name in node.outputs}
    following, before = file.graph.consumers.get(gap, []), makers.get(gap)
    while before and before.op in _PLUMBING and not file.is_copy(before):
        before = makers.get(before.inputs[0])
    return next(filter(None, [*filter(file.is_copy, following), before, *readers, *following]), None)


def _misread(region: Region, nodes: Sequence[Node]) -> tuple[Node, str] | None:
    """The first of the file's nodes that reads a paired tensor which the source's nodes do not."""
    source, file = region.probes.source, region.probes.file
    read = {region.source_feeds.get(name, name) for n in region.core[0] for name in map(source.original, n.inputs)}
    made = {name for node in region.core[1] for name in node.outputs}
    pairs = {link.file: link.source for link in region.file_feeds}
    for node in nodes:
        for name in map(file.original, node.inputs):
            if name in file.graph.varying and name not in made and pairs.get(name) not in read:
                return node, name
    return None


def _reordered(ours: Sequence[Node], theirs: Sequence[Node]) -> Description | None:
    first = next((index for index, (a, b) in enumerate(zip(ours, theirs)) if a.op != b.op), None)
    if first is None:
        return None
    own, other = (listed([node.op for node in nodes[first:]], MAX_OPS) for nodes in (ours, theirs))
    return Description((*theirs[first:],), (*ours[first:],), f"the source runs {own}, the file {other}")


def _rewired(region: Region) -> Description:
    """Both sides have the same nodes, so they run in another order or read something else."""
    source, file = region.probes.source, region.probes.file
    own = _on_values(source, region.core[0]) or region.core[0]
    nodes = _on_values(file, region.core[1]) or [node for node in region.core[1] if node.outputs[0] in file.data]
    if not nodes:
        return Description((), (), "the file gives another tensor here")
    if nodes[0].bodies:
        return Description((nodes[0],), (*own[-1:],), f"the nodes inside {nodes[0].op} are connected differently")
    if misread := _misread(region, nodes):
        like = [node for node in own if node.op == misread[0].op][:1]
        return Description(
            misread[:1], (*like,), f"{misread[0].op} reads {misread[1]}, which the source's does not", misreads=True
        )
    if reordered := _reordered(own, nodes):
        return reordered
    swapped = region.has_same_operands and len(region.theirs) == 1
    text = "operands are in another order" if swapped else "operands are not the source's"
    return Description((nodes[0],), (*own[:1],), f"{nodes[0].op}'s {text}", misreads=not swapped)


def _widens_a_size(side: Counterpart, node: Node) -> bool:
    is_whole = node.op == "Cast" and node.attrs.get("to") in (TensorProto.INT32, TensorProto.INT64)
    maker = side.graph.producer.get(node.inputs[0]) if is_whole else None
    return maker is not None and maker.op in _PLUMBING | {"Concat"} and node.outputs[0] not in side.data


def differing_nodes(region: Region) -> tuple[list[Node], list[Node]]:
    """Each side's nodes that have no like on the other, in any opset."""
    source, file = region.probes.source, region.probes.file
    ours, theirs = unshared(source, region.core[0], file, region.core[1])
    if isinstance(source, Side) and source.model.opset != file.model.opset:
        for node in [node for node in theirs if node.op not in REDEFINED and not node.bodies]:
            if like := next(
                (n for n in ours if n.op == node.op and not any(_twin_changes(source, n, file, node))), None
            ):
                ours.remove(like)
                theirs.remove(node)
    return [n for n in ours if not _widens_a_size(source, n)], [n for n in theirs if not _widens_a_size(file, n)]


def _on_values(side: Counterpart, nodes: Sequence[Node]) -> list[Node]:
    sizes = {name for node in side.graph.nodes for name in node.outputs} - side.data
    return [node for node in nodes if node.op not in _PLUMBING and node.outputs[0] not in sizes]


def _telling(side: Counterpart, nodes: Sequence[Node]) -> list[Node]:
    """Each converter moves values and works out sizes in its own way, so arithmetic on values is named first."""
    working = [node for node in nodes if node.op not in _PLUMBING and node.op != "Cast"]
    return _on_values(side, nodes) or working or list(nodes)


def _lost(region: Region, ours: Sequence[Node]) -> Description:
    source, file = region.probes.source, region.probes.file
    before, after = (Counter(map(s.local_key, s.flat(s.working(s.graph.outputs)))) for s in (source, file))
    kept = [node for node in ours if before[source.local_key(node)] <= after[source.local_key(node)]]
    moved = any(map(is_product, kept))
    # A node that changes nothing on the probes can fall on either side of a pair.
    lost = ours if moved else [node for node in ours if node not in kept] or ours
    own = _telling(source, lost)
    text = f"the source has {_ops(source, own)} here, which the file {'has elsewhere' if moved else 'lacks'}"
    return Description(tuple(filter(None, [_at_gap(region, lost)])), tuple(own), text, lacks=not moved)


def _moved_wrongly(region: Region, ours: Sequence[Node], theirs: Sequence[Node]) -> Description:
    """The file's nodes only move values. A wrong Transpose before them was paired as a mere change of layout."""
    source, file = region.probes.source, region.probes.file
    own = [node for node in ours if node.outputs[0] in source.data] or _telling(source, ours)
    for link in region.file_feeds:
        if link.axes and (maker := file.graph.producer.get(link.file)) and maker.op == "Transpose":
            text = (
                f"the file gives {_ops(file, theirs)} the source's operand with its axes in the order {list(link.axes)}"
            )
            return Description((maker, *theirs), tuple(own), text)
    return contrasted(source, own, file, theirs)


def describe(region: Region) -> Description:
    source, file = region.probes.source, region.probes.file
    ours, theirs = differing_nodes(region)
    if not ours and not theirs:
        return _rewired(region)
    if not theirs or (_on_values(source, ours) and not _on_values(file, theirs)):
        return _lost(region, ours)
    other = _telling(file, theirs)
    if not ours or (_on_values(file, theirs) and not _on_values(source, ours)):
        return Description(tuple(other), (), f"the file has {_ops(file, other)} here, which the source does not")
    if all(node.op in _PLUMBING for node in other):
        return _moved_wrongly(region, ours, other)
    return contrasted(source, _telling(source, ours), file, other)


def contrasted(source: Counterpart, own: Sequence[Node], file: Counterpart, other: Sequence[Node]) -> Description:
    twins = zip(own, other) if [node.op for node in own] == [node.op for node in other] else ()
    changes = list(dict.fromkeys(text for a, b in twins for text in _twin_changes(source, a, file, b)))
    text = "; ".join(changes[:MAX_CLAUSES]) or f"the source computes {_ops(source, own)}, the file {_ops(file, other)}"
    return Description(tuple(other), tuple(own), text)
