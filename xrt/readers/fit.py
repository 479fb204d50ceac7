"""Make a user's array fit an input's type and shape, or say why it cannot."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from xrt.core import spill
from xrt.core.cases import Port, shape_text
from xrt.core.errors import UsageError
from xrt.core.tensors import STRING, Array, as_strings, dtype_name, is_inexact, numpy_dtype


def _cast(array: Array, port: Port, origin: str) -> Array:
    have = dtype_name(array)
    wrong = UsageError(f"{origin} gives {have} values for {port}.", f"Save them as {port.dtype}.")
    if (have == STRING) != (port.dtype == STRING) or array.dtype.kind in "Mm" or array.dtype.names:
        raise wrong
    if array.dtype.kind == "V" and have.startswith("void"):  # how NumPy reads bfloat16 back
        raise UsageError(f"{origin} gives values of no known type for {port}.", "Save them as float32.")
    if have == STRING and all(isinstance(item, str | bytes) for item in array.ravel()):
        return as_strings(array)
    if have == STRING or (array.dtype.kind == "c" and not port.dtype.startswith("complex")):
        raise wrong
    with np.errstate(all="ignore"):
        result = array.astype(numpy_dtype(port.dtype))
        if is_inexact(have) and is_inexact(port.dtype):
            lost = np.isfinite(array) & ~np.isfinite(result)  # rounding float64 is what the user expects
        else:
            lost = (result.astype(array.dtype) != array) | ((result < 0) != (array < 0))
    if lost.any():
        raise UsageError(
            f"{origin} gives {have} values for {port}, and {array[lost].flat[0]} does not fit that type.",
            f"Convert them to {port.dtype} yourself, the way your application does.",
        )
    return result


def cast(values: Any, port: Port, origin: str) -> Array:
    """`values` in the port's type. A large array is not copied if it has that type, and is cast in parts if not."""
    try:
        array = np.asarray(values)
        if array.dtype.kind in "SU" and not isinstance(values, np.ndarray):
            array = np.asarray(values, object)  # NumPy's own string types drop trailing zero bytes
    except (ValueError, TypeError) as error:
        raise UsageError(f"{origin} gives no array for {port}: {error}", "Give rows of equal length.") from error
    dtype = numpy_dtype(port.dtype)
    if array.dtype == dtype and port.dtype != STRING:
        return array
    if array.size <= spill.CHUNK_ELEMENTS:
        return _cast(array, port, origin)
    return spill.gather((_cast(part, port, origin) for part in spill.chunks(array)), array.shape, dtype)


def _holds_batches(port: Port, shape: Sequence[int]) -> bool:
    """Whether the data has more rows than a fixed batch size. A vector's only axis is no batch, unless it is 1."""
    if not port.shape or not (size := port.shape[0]) or len(shape) != len(port.shape):
        return False
    return shape[0] > size and (len(shape) > 1 or size == 1) and port.accepts((size, *shape[1:]))


def is_stack(port: Port, array: Array) -> bool:
    """Whether the array has a whole input for each of several calls, for a model with no batch axis."""
    return port.shape is not None and port.shape[:1] != (None,) and array.ndim == len(port.shape) + 1


def fit(values: Any, port: Port, origin: str, notes: list[str]) -> Array:
    """The port accepts the result, or each batch of it, or each item if it `is_stack`."""
    array = cast(values, port, origin)
    if port.accepts(array.shape) or _holds_batches(port, array.shape):
        return array
    if port.accepts((1, *array.shape)):
        notes.append(f"{origin}: {port.name} has no batch axis, so it was read as a batch of one.")
        return array[None]
    if is_stack(port, array) and len(array) and port.accepts(array.shape[1:]):
        return array
    if (port.shape or ())[-1:] == (1,):  # a column of numbers, or grey images
        for shape in ((*array.shape, 1), (1, *array.shape, 1)):
            if port.accepts(shape) or _holds_batches(port, shape):
                notes.append(f"{origin}: {port.name} was read as {shape_text(shape)}, adding axes of size 1.")
                return array.reshape(shape)
    raise misshapen(array, port, origin)


def misshapen(array: Array, port: Port, origin: str) -> UsageError:
    hint = "Reshape it to the input's shape."
    if array.ndim == 4 and any(port.accepts(array.transpose(o).shape) for o in ((0, 2, 3, 1), (0, 3, 1, 2))):
        hint = "Its channels are on another axis: transpose it."
    return UsageError(f"{origin} gives shape {shape_text(array.shape)} for {port}.", hint)


def fixed_value(items: Sequence[Any], port: Port, shape: Sequence[int] | None) -> Array:
    """The array that `--value NAME=a,b,c` means. One number fills the input."""
    origin = f"--value {port.name}"
    items = np.ravel(np.asarray(items, object)).tolist()
    try:
        numbers = [{"true": 1, "false": 0}.get(str(item).lower(), item) for item in items]
        array = _cast(np.array(items, object) if port.dtype == STRING else np.array(numbers, float), port, origin)
    except ValueError:
        raise UsageError(f"{origin} is no list of numbers.", f"Write it as {origin}=0.6,0.7.") from None
    free: tuple[int | None, ...] = (None,) * (array.size > 1)
    sizes: list[int | None] = list(shape or (port.shape if port.shape is not None else free))
    known = math.prod(size for size in sizes if size)
    if None in sizes and array.size > 1 and array.size % known == 0:
        sizes[len(sizes) - 1 - sizes[::-1].index(None)] = array.size // known
    full = [size or 1 for size in sizes]
    if array.size != 1 and math.prod(full) % array.size:
        raise UsageError(
            f"{origin} has {array.size} values, which do not fill {port}.", "Give one value, or one for each element."
        )
    return np.resize(array, full)
