"""Pair the source's inputs and outputs with the ONNX file's: by name, then by unique shape and dtype."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from xrt.core.cases import Port, match_port
from xrt.core.tensors import is_float, is_integer


@dataclass(frozen=True)
class Link:
    """`perm` turns the source's layout into the file's. `how` is name, option, shape or value."""

    source: Port
    onnx: Port
    how: str
    perm: tuple[int, ...] | None = None


@dataclass
class Side:
    links: list[Link] = field(default_factory=list)
    # Ports that could each be several of the file's, with those candidates; only values can decide.
    ambiguous: list[tuple[list[Port], list[Port]]] = field(default_factory=list)
    missing: list[Port] = field(default_factory=list)
    extra: list[Port] = field(default_factory=list)


def channels_first(port: Port) -> tuple[int, ...] | None:
    rank = len(port.shape or ())
    return (0, rank - 1, *range(1, rank - 1)) if 3 <= rank <= 5 else None


def link(source: Port, onnx: Port, how: str, may_transpose: bool) -> Link:
    perm = channels_first(source)
    if may_transpose and perm and source.shape and onnx.shape:
        moved = tuple(source.shape[axis] for axis in perm)
        # With dynamic height and width both layouts fit, but only one has the channels in the same place.
        if onnx.accepts(moved) and (not onnx.accepts(source.shape) or moved == onnx.shape != source.shape):
            return Link(source, onnx, how, perm)
    return Link(source, onnx, how)


def _fits(source: Port, onnx: Port, may_transpose: bool, same_dtype: bool) -> bool:
    alike = any(kind(source.dtype) and kind(onnx.dtype) for kind in (is_float, is_integer))
    typed = source.dtype == onnx.dtype or (alike and not same_dtype)
    return typed and (onnx.accepts(source.shape) or link(source, onnx, "", may_transpose).perm is not None)


def pair(sources: Sequence[Port], files: Sequence[Port], chosen: Mapping[str, str], may_transpose: bool) -> Side:
    """`chosen` holds the pairs from --map, by exact names."""
    side = Side()
    left, right = list(sources), list(files)

    def join(source: Port, onnx: Port, how: str) -> None:
        side.links.append(link(source, onnx, how, may_transpose))
        left.remove(source)
        right.remove(onnx)

    for source in list(left):
        if onnx := next((port for port in right if port.name == chosen.get(source.name)), None):
            join(source, onnx, "option")
    for exact in (True, False):
        for onnx in list(right):
            found = next((p for p in left if p.name == onnx.name), None) if exact else match_port(onnx.name, left)
            if found and (exact or _fits(found, onnx, may_transpose, same_dtype=False)):
                join(found, onnx, "name")
    for same_dtype in (True, False):
        progress = True
        while progress:
            options = {s: [o for o in right if _fits(s, o, may_transpose, same_dtype)] for s in left}
            sure = [
                (s, c[0]) for s, c in options.items() if len(c) == 1 and sum(c[0] in d for d in options.values()) == 1
            ]
            for source, onnx in sure:
                join(source, onnx, "shape")
            progress = bool(sure)
        if any(options.values()):
            group = [source for source, candidates in options.items() if candidates]
            candidates = [onnx for onnx in right if any(onnx in found for found in options.values())]
            side.ambiguous.append((group, candidates))
            left, right = [s for s in left if s not in group], [o for o in right if o not in candidates]
    if len(left) == 1 and len(right) == 1:  # nothing else it could be; its shape or type is then reported
        join(left[0], right[0], "shape")
    side.missing, side.extra = left, right
    return side


def may_be(source: Port, onnx: Port, may_transpose: bool) -> bool:
    return _fits(source, onnx, may_transpose, same_dtype=False)
