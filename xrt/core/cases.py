"""A model's interface, and the cases that are run through it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from xrt.core.errors import UsageError
from xrt.core.tensors import Array, Tensors

Shape = tuple[int | None, ...]


@dataclass(frozen=True)
class Port:
    """An input or output. None stands for a dynamic size, or for an unknown rank."""

    name: str
    dtype: str
    shape: Shape | None
    aliases: tuple[str, ...] = ()
    # An ONNX file's names for its dynamic sizes; equal names mean equal sizes.
    symbols: tuple[str | None, ...] = ()
    # For an ONNX value that is only shown as a tensor: its `Container`'s kinds and keys.
    held_in: tuple[str, ...] = ()
    keys: tuple[str | int, ...] = ()

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> Port:
        shape = None if plain["shape"] is None else tuple(plain["shape"])
        return cls(plain["name"], plain["dtype"], shape, tuple(plain.get("aliases", ())))

    def accepts(self, shape: Sequence[int | None] | None) -> bool:
        if self.shape is None or shape is None:
            return True
        return len(shape) == len(self.shape) and all(None in (a, b) or a == b for a, b in zip(self.shape, shape))

    def __str__(self) -> str:
        return f"{self.name} {self.dtype}{shape_text(self.shape)}"


@dataclass(frozen=True, eq=False)
class Case:
    """Inputs for one call or, for a model with state, for consecutive calls."""

    name: str
    calls: tuple[Tensors, ...]
    given: bool = False
    # It leaves a known domain, or holds NaN or infinity. A difference on it alone is a warning.
    extreme: bool = False
    # Its scale is xrt's guess, so an overflow on it alone counts as extreme.
    stretched: bool = False
    # Outputs that the user stored beside these inputs.
    stored: Tensors = field(default_factory=dict)
    # How far each of those may be off for having been written with few digits.
    stored_slack: Tensors = field(default_factory=dict)
    # It was made by changing another case, which may be the user's.
    derived: bool = False
    # The user's file, of which it is one batch.
    origin: str = ""

    @property
    def feeds(self) -> Tensors:
        return self.calls[0]

    @property
    def size(self) -> int:
        return sum(array.size for array in self.feeds.values())


def shape_text(shape: Sequence[int | None] | None) -> str:
    if shape is None:
        return "[any shape]"
    return "[" + ",".join(("N" if i == 0 else "?") if size is None else str(size) for i, size in enumerate(shape)) + "]"


def by_call(results: Iterable[Tensors]) -> dict[str, Array]:
    """The outputs of consecutive calls as one mapping. Later calls' names say which call they are."""
    return {
        f"{name} (call {index + 1})" if index else name: array
        for index, outputs in enumerate(results)
        for name, array in outputs.items()
    }


def output_of(key: str) -> str:
    """The output that a key of `by_call` belongs to."""
    return re.sub(r" \(call \d+\)$", "", key)


def plain_name(name: str) -> str:
    """A name without the decorations that exporters add."""
    return name.removesuffix(":output").removesuffix(":0").removeprefix("serving_default_").lower()


def match_port(name: str, ports: Sequence[Port]) -> Port | None:
    for same in (
        lambda port: port.name == name,
        lambda port: name in port.aliases,
        lambda port: plain_name(name) in map(plain_name, (port.name, *port.aliases)),
    ):
        if len(found := [port for port in ports if same(port)]) == 1:
            return found[0]
    return None


def require_port(name: str, ports: Sequence[Port], option: str, side: str) -> Port:
    if port := match_port(name, ports):
        return port
    raise UsageError(f"{option} names {name}, which is no {side}.", f"Choose from: {', '.join(map(str, ports))}.")
