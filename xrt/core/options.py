"""A check's options, and the parsing of their command-line spellings."""

from __future__ import annotations

import math
import os
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from xrt.core.errors import UsageError

T = TypeVar("T")
StrPath = str | os.PathLike[str]

DEFAULT_OPSET = 18
# The opsets that tf2onnx can write and every runtime here can read.
OPSETS = range(7, 19)
DEFAULT_TIMEOUT = 600.0
DEFAULT_DIAGNOSIS_SECONDS = 120.0


@dataclass(frozen=True)
class Options:
    """Each field is the command-line option of the same name; docs/commands.md describes them."""

    onnx: StrPath | None = None
    # Each is PATH, NAME=PATH, or a mapping from input names to arrays.
    inputs: Sequence[StrPath | Mapping[str, Any]] = ()
    only_inputs: bool = False
    on: Sequence[str] = ()
    shape: Mapping[str, Sequence[int]] = field(default_factory=dict)
    range: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    value: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    expect: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    from_: Sequence[str] = ()
    to: Sequence[str] = ()
    map: Mapping[str, str] = field(default_factory=dict)
    state: Mapping[str, str] = field(default_factory=dict)
    stock: bool = False
    thorough: bool = False
    strict: bool = False
    python: StrPath | None = None
    out: StrPath | None = None
    atol: float | None = None
    rtol: float | None = None
    signature: str | None = None
    opset: int = DEFAULT_OPSET
    seed: int = 0
    timeout: float = DEFAULT_TIMEOUT
    diagnosis_time: float = DEFAULT_DIAGNOSIS_SECONDS
    no_cache: bool = False
    trust: bool = False
    # Known findings, from the configuration. Each has the keys of `Acceptance`.
    accepted: Sequence[Mapping[str, Any]] = ()

    def __post_init__(self) -> None:
        for name in ("inputs", "on", "from_", "to"):
            if isinstance(given := getattr(self, name), str | os.PathLike | Mapping):
                object.__setattr__(self, name, (given,))
        if self.opset not in OPSETS:
            raise UsageError(f"--opset {self.opset} is out of range.", f"tf2onnx writes {OPSETS[0]} to {OPSETS[-1]}.")
        for name in ("atol", "rtol", "seed", "diagnosis_time"):
            if (number := getattr(self, name)) is not None and not 0 <= number < math.inf:
                raise UsageError(f"--{name.replace('_', '-')} {number} is out of range.", "Give a number from 0 up.")
        if not self.timeout > 0:
            raise UsageError(f"--timeout {self.timeout:g} leaves no time.", "Give the seconds that one step may take.")
        if self.only_inputs and not self.inputs:
            raise UsageError("--only-inputs leaves nothing to run.", "Add --inputs PATH, or drop --only-inputs.")
        if self.stock and self.onnx:
            raise UsageError("--stock asks for an export, and --onnx for none.", "Drop one of them.")
        for option, ranges in (("range", self.range), ("expect", self.expect)):
            for name, (low, high) in ranges.items():
                if not low <= high:
                    raise UsageError(f"--{option} {name}={low:g}:{high:g} is empty.", "Put the lower bound first.")

    @property
    def interpreter(self) -> str | None:
        """--python as an absolute path. Links are kept, as a virtual environment's interpreter is one."""
        return os.path.abspath(shutil.which(self.python) or self.python) if self.python else None

    @property
    def tolerance(self) -> tuple[float, float] | None:
        return None if self.atol is None and self.rtol is None else (self.atol or 0.0, self.rtol or 0.0)


def _shape(text: str) -> tuple[int, ...]:
    sizes = tuple(int(size) for size in text.strip("[]() ").replace("x", ",").split(",") if size.strip())
    if any(size < 1 for size in sizes):
        raise ValueError(text)
    return sizes


def _interval(text: str) -> tuple[float, float]:
    low, high = text.split(":")
    return float(low or "-inf"), float(high or "inf")


def _name(text: str) -> str:
    if not text:
        raise ValueError(text)
    return text


_SPELLINGS: dict[str, tuple[Callable[[str], Any], str]] = {
    "shape": (_shape, "x=1,224,224,3"),
    "range": (_interval, "x=0:255"),
    "expect": (_interval, "y=0:1"),
    "value": (lambda text: tuple(text.split(",")), "x=0.6,0.7"),
    "map": (_name, "source_name=onnx_name"),
    "state": (_name, "output=input"),
}


def parse_pairs(option: str, texts: Iterable[str]) -> dict[str, Any]:
    """The NAME=... values of a repeatable option."""
    parse, example = _SPELLINGS[option]
    parsed = {}
    for text in texts:
        name, equals, rest = text.partition("=")
        try:
            parsed[_name(name if equals else "")] = parse(rest)
        except ValueError:
            raise UsageError(f"--{option} {text} cannot be read.", f"Write it as --{option} {example}.") from None
    return parsed
