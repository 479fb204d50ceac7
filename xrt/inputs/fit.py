"""Make a user's array fit an input's type and shape, or say why it cannot."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from xrt.cases import Port, shape_text
from xrt.errors import UsageError
from xrt.tensors import STRING, Array, as_strings, dtype_name, is_inexact, numpy_dtype


def _cast(array: Array, port: Port, origin: str) -> Array:
    have = dtype_name(array)
    wrong = UsageError(f"{origin} gives {have} values for {port}.", f"Save them as {port.dtype}.")
    if (have == STRING) != (port.dtype == STRING) or array.dtype.kind in "Mm" or array.dtype.names:
        raise wrong
    if have == STRING:
        if not all(isinstance(item, str | bytes) for item in array.ravel()):
            raise wrong
        return as_strings(array)
    if array.dtype.kind == "c" and not port.dtype.startswith("complex"):
        raise wrong
    with np.errstate(all="ignore"):
        cast = array.astype(numpy_dtype(port.dtype))
        if is_inexact(have) and is_inexact(port.dtype):
            lost = np.isfinite(array) & ~np.isfinite(cast)  # rounding float64 is what the user expects
        else:
            lost = (cast.astype(array.dtype) != array) | ((cast < 0) != (array < 0))
    if lost.any():
        raise UsageError(
            f"{origin} gives {have} values for {port}, and {array[lost].flat[0]} does not fit that type.",
            f"Convert them to {port.dtype} yourself, the way your application does.",
        )
    return cast


def fit(values: Any, port: Port, origin: str, notes: list[str]) -> Array:
    array = _cast(np.asarray(values), port, origin)
    if not port.accepts(array.shape) and port.accepts((1, *array.shape)):
        notes.append(f"{origin}: {port.name} has no batch axis, so it was read as a batch of one.")
        return array[None]
    if not port.accepts(array.shape):
        raise UsageError(
            f"{origin} gives shape {shape_text(array.shape)} for {port}.", "Reshape it to the input's shape."
        )
    return array


def fixed_value(items: Sequence[Any], port: Port, shape: Sequence[int] | None) -> Array:
    """The array that `--value NAME=a,b,c` means. One number fills the input."""
    origin = f"--value {port.name}"
    items = np.ravel(np.asarray(items, object)).tolist()
    try:
        words = {"true": 1, "false": 0}
        flat = np.array(items if port.dtype == STRING else [words.get(str(i).lower(), i) for i in items], object)
        array = _cast(flat if port.dtype == STRING else flat.astype(np.float64), port, origin)
    except ValueError:
        raise UsageError(f"{origin} is no list of numbers.", f"Write it as {origin}=0.6,0.7.") from None
    sizes = list(shape or (port.shape if port.shape is not None else [None] * (array.size > 1)))
    known = math.prod(size for size in sizes if size)
    if None in sizes and array.size > 1 and array.size % known == 0:
        sizes[len(sizes) - 1 - sizes[::-1].index(None)] = array.size // known
    full = [size or 1 for size in sizes]
    if array.size != 1 and math.prod(full) % array.size:
        raise UsageError(
            f"{origin} has {array.size} values, which do not fill {port}.", "Give one value, or one for each element."
        )
    return np.resize(array, full)
