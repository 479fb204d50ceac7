"""Carry typed values between processes as JSON, with their arrays in a file beside it.

Every container travels as a list that starts with its type, so no name in a model can be taken for one.
"""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import os
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np

from xrt.core.tensors import read_tensor, write_tensor

_SEQUENCES = {"list": list, "tuple": tuple}
# Windows cannot remove a file that is mapped.
_CAN_MAP = os.name == "posix"


def create(path: str | os.PathLike[str]) -> BinaryIO:
    """A new file for a message, as arrays of the last one may still be mapped from the old."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    return open(path, "wb")


def encode(value: Any, file: BinaryIO) -> Any:
    if isinstance(value, np.ndarray):
        return ["array", file.tell(), write_tensor(file, value)]
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Mapping):
        return ["dict", {key: encode(item, file) for key, item in value.items()}]
    if isinstance(value, (list, tuple)):
        return ["list" if isinstance(value, list) else "tuple", [encode(item, file) for item in value]]
    if dataclasses.is_dataclass(value):
        fields = {field.name: encode(getattr(value, field.name), file) for field in dataclasses.fields(value)}
        return [f"{type(value).__module__}:{type(value).__name__}", fields]
    return value


def decode(value: Any, file: BinaryIO) -> Any:
    if not isinstance(value, list):
        return value
    kind, content = value[:2]
    if kind == "array":
        file.seek(content)
        return read_tensor(file, value[2], _CAN_MAP)
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](decode(item, file) for item in content)
    fields = {key: decode(item, file) for key, item in content.items()}
    if kind == "dict":
        return fields
    module, name = kind.split(":")
    return getattr(importlib.import_module(module), name)(**fields)
