"""How a worker finds and opens a TensorFlow source."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import TypedDict

from xrt.core.tensors import Array


@dataclass(frozen=True)
class SourceSpec:
    """`form` is saved-model, keras, frozen, builder or bundle. A worker keeps one source open, known by `token`."""

    form: str
    path: str
    token: str = ""
    function: str = ""
    keras: int = 0
    modules: tuple[str, ...] = ()
    signature: str | None = None
    trust: bool = False
    float32: bool = False
    seed: int = 0
    from_: tuple[str, ...] = ()
    to: tuple[str, ...] = ()
    shapes: dict[str, list[int | None]] = field(default_factory=dict)
    # Each of its files as the check found it. A worker may have to open them again, and must find the same model.
    stamps: dict[str, list[int]] = field(default_factory=dict)

    @property
    def runs_code(self) -> bool:
        return self.form == "builder" or self.trust


def stamp(path: str) -> list[int]:
    try:
        status = os.stat(path)
    except OSError:
        return []
    return [status.st_size, status.st_mtime_ns]


class State(TypedDict):
    """A variable that the model writes: its tensors before and after a call, its first value, and the op."""

    input: str
    output: str
    initial: Array
    writer: str
