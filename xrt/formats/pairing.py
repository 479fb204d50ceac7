"""Pair the source's inputs and outputs with the ONNX file's: by name, then by unique shape and dtype."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from xrt.core.cases import Port, match_port
from xrt.core.tensors import Array, is_float, is_integer


@dataclass(frozen=True)
class Link:
    """`perm` turns the source's layout into the file's. `how` is name, option, shape or value."""

    source: Port
    onnx: Port
    how: str
    perm: tuple[int, ...] | None = None

    @property
    def shape_as_source(self) -> tuple[int | None, ...] | None:
        shape = self.onnx.shape
        return tuple(shape[axis] for axis in np.argsort(self.perm)) if shape and self.perm else shape

    def forward(self, array: Array) -> Array:
        return array.transpose(self.perm) if self.perm and np.ndim(array) == len(self.perm) else array

    def back(self, array: Array) -> Array:
        return array.transpose(np.argsort(self.perm)) if self.perm and np.ndim(array) == len(self.perm) else array


@dataclass
class Side:
    links: list[Link] = field(default_factory=list)
    # Ports that could each be several of the file's, with those candidates; only values can decide.
    ambiguous: list[tuple[list[Port], list[Port]]] = field(default_factory=list)
    missing: list[Port] = field(default_factory=list)
    extra: list[Port] = field(default_factory=list)


def link(source: Port, onnx: Port, how: str, may_transpose: bool) -> Link:
    if may_transpose and source.shape and onnx.shape and 3 <= (rank := len(source.shape)) <= 5:
        perm = (0, rank - 1, *range(1, rank - 1))
        moved = tuple(source.shape[axis] for axis in perm)
        # With dynamic height and width both layouts fit, but only one has the channels in the same place.
        if onnx.accepts(moved) and (not onnx.accepts(source.shape) or moved == onnx.shape != source.shape):
            return Link(source, onnx, how, perm)
    return Link(source, onnx, how)


def _fits(source: Port, onnx: Port, may_transpose: bool, same_dtype: bool) -> bool:
    alike = any(kind(source.dtype) and kind(onnx.dtype) for kind in (is_float, is_integer))
    typed = source.dtype == onnx.dtype or (alike and not same_dtype)
    return typed and (onnx.accepts(source.shape) or link(source, onnx, "", may_transpose).perm is not None)


def _join(side: Side, source: Port, onnx: Port, how: str, may_transpose: bool) -> None:
    side.links.append(link(source, onnx, how, may_transpose))
    side.missing.remove(source)
    side.extra.remove(onnx)


def _pair_by_name(side: Side, exact: bool, may_transpose: bool) -> None:
    left = side.missing
    for onnx in list(side.extra):
        found = next((p for p in left if p.name == onnx.name), None) if exact else match_port(onnx.name, left)
        if found and (exact or may_be(found, onnx, may_transpose)):
            _join(side, found, onnx, "name", may_transpose)


def _pair_by_shape(side: Side, same_dtype: bool, may_transpose: bool) -> dict[Port, list[Port]]:
    """Joins ports that fit only each other, and returns the candidates of those that are left."""
    while True:
        options = {s: [o for o in side.extra if _fits(s, o, may_transpose, same_dtype)] for s in side.missing}
        sure = [(s, c[0]) for s, c in options.items() if len(c) == 1 and sum(c[0] in d for d in options.values()) == 1]
        if not sure:
            return options
        for source, onnx in sure:
            _join(side, source, onnx, "shape", may_transpose)


def _set_aside(side: Side, options: Mapping[Port, list[Port]]) -> None:
    if group := [source for source, found in options.items() if found]:
        candidates = [onnx for onnx in side.extra if any(onnx in found for found in options.values())]
        side.ambiguous.append((group, candidates))
        side.missing = [source for source in side.missing if source not in group]
        side.extra = [onnx for onnx in side.extra if onnx not in candidates]


def pair(sources: Sequence[Port], files: Sequence[Port], chosen: Mapping[str, str], may_transpose: bool) -> Side:
    """`chosen` holds the pairs from --map, by exact names."""
    side = Side(missing=list(sources), extra=list(files))
    for source in sources:
        if onnx := next((port for port in side.extra if port.name == chosen.get(source.name)), None):
            _join(side, source, onnx, "option", may_transpose)
    for exact in (True, False):
        _pair_by_name(side, exact, may_transpose)
    for same_dtype in (True, False):
        _set_aside(side, _pair_by_shape(side, same_dtype, may_transpose))
    if len(side.missing) == len(side.extra) == 1:  # nothing else it could be; its shape or type is then reported
        _join(side, side.missing[0], side.extra[0], "shape", may_transpose)
    return side


def may_be(source: Port, onnx: Port, may_transpose: bool) -> bool:
    return _fits(source, onnx, may_transpose, same_dtype=False)
