"""Store arrays without pickle, and carry them inside JSON messages.

A tensor is an `.npy` record plus a dtype tag. The tag is needed because NumPy reads bfloat16 back as
void, and its bytes dtype drops trailing zero bytes, so strings are stored with their lengths.
"""

from __future__ import annotations

import functools
import io
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np

from xrt.core import spill

Array = np.ndarray
Tensors = Mapping[str, np.ndarray]
STRING = "string"
ALIGNMENT = 64
# An `.npy` record's magic string, version and header length.
_PREAMBLE_BYTES = 10
_NATIVE_FLOATS = ("float16", "float32", "float64")


def dtype_name(array: Array) -> str:
    return _name(array.dtype)


@functools.lru_cache(maxsize=256)  # `dtype.name` is computed on each use, and costs more than a small op
def _name(dtype: np.dtype) -> str:
    return STRING if dtype.kind in "OSU" else str(dtype.name)


def numpy_dtype(name: str) -> np.dtype:
    if name == STRING:
        return np.dtype(object)
    try:
        return np.dtype(name)
    except TypeError:
        return np.dtype(getattr(_ml_dtypes(), name))


def _ml_dtypes() -> Any:
    import ml_dtypes

    return ml_dtypes


def is_float(dtype: str) -> bool:
    return "float" in dtype


def is_inexact(dtype: str) -> bool:
    return is_float(dtype) or dtype.startswith("complex")


def is_integer(dtype: str) -> bool:
    return dtype.startswith(("int", "uint"))


def integer_limits(dtype: str | np.dtype) -> Any:
    """`numpy.iinfo`, which itself knows no type of under 8 bits."""
    kind = numpy_dtype(str(dtype))
    return np.iinfo(kind) if kind.kind in "iu" else _ml_dtypes().iinfo(kind)


@functools.cache
def float_format(dtype: str) -> tuple[float, float]:
    """The step at 1 and the smallest normal number."""
    if dtype == "bfloat16":
        return 2.0**-7, 2.0**-126
    if dtype.startswith("float8"):
        return 2.0**-3, 2.0**-6
    info = _ml_dtypes().finfo(numpy_dtype(dtype)) if "_" in dtype else np.finfo(dtype)
    return float(info.eps), float(info.tiny)


def as_strings(values: Any) -> Array:
    """Text of any kind as an object array of bytes, which is how xrt holds strings."""
    source = np.asarray(values, dtype=object)
    result = np.empty(source.size, object)
    result[:] = [v.encode("utf-8", "surrogateescape") if isinstance(v, str) else bytes(v) for v in source.ravel()]
    return result.reshape(source.shape)


def write_tensor(file: BinaryIO, array: Array) -> str:
    """Append `array` to `file` and return its dtype tag."""
    tag = dtype_name(array)
    if tag == STRING:
        items = as_strings(array).ravel()
        lengths = np.array([len(item) for item in items], np.int64).reshape(array.shape)
        parts = [lengths, np.frombuffer(b"".join(items), np.uint8)]
    elif array.dtype.kind in "biuc" or tag in _NATIVE_FLOATS:
        parts = [array]
    else:
        parts = [array.view(f"u{array.dtype.itemsize}")]
    for part in parts:
        # Not `write_array`, which goes through C's stdio and can drop a short write on a full disk in silence.
        part = np.asarray(part, order="C")
        header = {**np.lib.format.header_data_from_array_1_0(part), "fortran_order": False}
        np.lib.format.write_array_header_1_0(file, header)
        for (block,) in spill.blocks(part, size=spill.CHUNK_ELEMENTS):
            file.write(block.reshape(-1).view(np.uint8).data)
    return tag


@functools.lru_cache(maxsize=1024)  # a tapped run sends thousands of arrays in a few shapes
def _parse_header(header: bytes) -> tuple[tuple[int, ...], np.dtype]:
    file = io.BytesIO(header)
    np.lib.format.read_magic(file)
    shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    if dtype.hasobject:
        raise ValueError("an array of objects would need pickle")
    return shape, dtype


def _read_array(file: BinaryIO, mapped: bool = False) -> Array:
    start = file.read(_PREAMBLE_BYTES)
    array = np.empty(*_parse_header(start + file.read(int.from_bytes(start[-2:], "little"))))
    if mapped and spill.is_large(array):
        return spill.view(file, array.dtype, array.shape, file.tell())
    if file.readinto(array.reshape(-1).view(np.uint8).data) != array.nbytes:  # type: ignore[attr-defined]
        raise ValueError("an array is cut short")
    return array


def read_tensor(file: BinaryIO, tag: str, mapped: bool = False) -> Array:
    """With `mapped`, a large one stays in the file, which must never be written again."""
    array = _read_array(file, mapped and tag != STRING)
    if tag != STRING:
        return array.view(numpy_dtype(tag))
    data = _read_array(file).tobytes()
    ends = np.cumsum(array.ravel())
    return as_strings([data[end - size : end] for size, end in zip(array.ravel(), ends)]).reshape(array.shape)


def pack(message: Any, file: BinaryIO) -> Any:
    """`message` as plain JSON values, with its arrays moved to `file`."""
    if isinstance(message, np.ndarray):
        return {"$at": file.tell(), "$dtype": write_tensor(file, message)}
    if isinstance(message, np.generic):
        return message.item()
    if isinstance(message, Mapping):
        return {key: pack(value, file) for key, value in message.items()}
    if isinstance(message, (list, tuple)):
        return [pack(value, file) for value in message]
    return message


def unpack(message: Any, file: BinaryIO) -> Any:
    if isinstance(message, dict):
        if message.keys() == {"$at", "$dtype"} and isinstance(message["$at"], int):
            file.seek(message["$at"])
            return read_tensor(file, message["$dtype"])
        return {key: unpack(value, file) for key, value in message.items()}
    if isinstance(message, list):
        return [unpack(value, file) for value in message]
    return message


def real(array: Array) -> Array:
    """Numbers as float64, with a complex number's two parts on a new last axis."""
    if array.dtype.kind == "c":
        return np.stack([array.real, array.imag], -1).astype(np.float64)
    return array.astype(np.float64)


def or_zero(values: Array) -> Array:
    """With 0 for NaN and infinity. `numpy.nan_to_num` takes five passes."""
    return values if (finite := np.isfinite(values)).all() else np.where(finite, values, 0)


def largest(array: Array) -> float:
    """The largest finite magnitude, or zero."""
    parts = (or_zero(real(part)) for (part,) in spill.blocks(array))
    return max(float(np.abs(part).max(initial=0)) for part in parts)


def is_finite(array: Array) -> bool:
    return not is_inexact(dtype_name(array)) or all(np.isfinite(part).all() for (part,) in spill.blocks(array))


def aligned(size: int, dtype: np.dtype) -> Array:
    """An empty vector that TensorFlow can take without a copy."""
    room = np.empty(size * dtype.itemsize + ALIGNMENT, np.uint8)
    return room[-room.ctypes.data % ALIGNMENT :][: size * dtype.itemsize].view(dtype)
