"""Read NumPy's `.npy` and `.npz` files, and ONNX's serialised tensors."""

from __future__ import annotations

import math
import re
import shutil
import tempfile
import zipfile
import zlib
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np

from xrt.core.errors import UsageError
from xrt.core.tensors import Array, as_strings
from xrt.readers import spill
from xrt.readers.wanted import UNNAMED, Wanted, output_key
from xrt.sources.forms import check_archive

TENSOR_FILE = re.compile(r"(input|output)_(\d+)\.pb")
_DAMAGE = (ValueError, EOFError, OverflowError, SyntaxError, TypeError, TokenError)
# zipfile raises the last two for a flipped bit that reads as encryption or as an unknown compression.
_ZIP_DAMAGE = (zipfile.BadZipFile, zlib.error, RuntimeError, NotImplementedError)


def _read(file: IO[bytes], size: int, path: Path, mappable: bool) -> Array:
    version = np.lib.format.read_magic(file)
    read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    shape, fortran, dtype = read_header(file)
    if dtype.hasobject:
        raise UsageError(
            f"{path} holds pickled objects, and unpickling can run code.",
            "Save plain arrays; for text, use numpy.array(texts, dtype=str).",
        )
    length = math.prod(shape) * dtype.itemsize
    if min(shape, default=0) < 0 or length > size - file.tell():
        raise EOFError
    if length < size - file.tell():
        raise UsageError(f"{path} is damaged, or has more data after its array.", "Save it again with numpy.savez.")
    if length < spill.MAPPED_FROM_BYTES:
        return np.ndarray(shape, dtype, bytearray(file.read()), order="F" if fortran else "C")
    if mappable:
        return np.asarray(np.memmap(file, dtype, "r", file.tell(), shape, "F" if fortran else "C"))
    with tempfile.TemporaryFile(prefix="xrt-") as copy:  # unpacking also tests the member's checksum
        shutil.copyfileobj(file, copy)
        copy.flush()
        return np.asarray(np.memmap(copy, dtype, "r", 0, shape, "F" if fortran else "C"))


def _fields(name: str, array: Array) -> dict[str, Array]:
    """A structured array is a table of named ones."""
    return {field: array[field] for field in array.dtype.names} if array.dtype.names else {name: array}


def read_npy(path: Path) -> dict[str, Array]:
    try:
        with path.open("rb") as file:
            return _fields(UNNAMED, _read(file, path.stat().st_size, path, mappable=True))
    except _DAMAGE as error:
        raise UsageError(f"{path} is truncated or damaged.", "Save it again with numpy.save.") from error


def read_npz(path: Path) -> dict[str, Array]:
    arrays: dict[str, Array] = {}
    try:
        with zipfile.ZipFile(path) as archive:
            check_archive(archive, path)
            for member in archive.infolist():
                if not member.filename.endswith(".npy"):
                    raise UsageError(
                        f"{path} is a zip archive that holds {member.filename}, which is no NumPy array.",
                        "Unpack it and give the folder, or save the arrays with numpy.savez.",
                    )
                with archive.open(member) as file:
                    array = _read(file, member.file_size, path, mappable=False)
                arrays |= _fields(member.filename.removesuffix(".npy"), array)
    except (*_DAMAGE, *_ZIP_DAMAGE) as error:
        raise UsageError(f"{path} is truncated or damaged.", "Save it again with numpy.savez.") from error
    return arrays


def read_tensor(path: Path) -> tuple[str, Array]:
    import onnx
    from google.protobuf.message import DecodeError

    hint = "Write it with onnx.save_tensor(onnx.numpy_helper.from_array(array), path)."
    try:
        tensor = onnx.load_tensor_from_string(path.read_bytes())
        if onnx.external_data_helper.uses_external_data(tensor):
            raise UsageError(f"{path} keeps its values in another file.", hint)
        if tensor.data_type == onnx.TensorProto.STRING:  # to_array would insist on UTF-8
            return str(tensor.name), as_strings(list(tensor.string_data)).reshape(tuple(tensor.dims))
        return str(tensor.name), onnx.numpy_helper.to_array(tensor)
    except (DecodeError, ValueError, TypeError, KeyError, AssertionError) as error:
        raise UsageError(f"{path} is no ONNX tensor, or is damaged.", hint) from error


def read_test_data_set(folder: Path, wanted: Wanted) -> dict[str, Array]:
    """`input_0.pb`, `output_0.pb` and so on: by each tensor's own name, or else by its number."""
    arrays = {}
    for path in sorted(folder.iterdir()):
        if not (match := TENSOR_FILE.fullmatch(path.name)):
            continue
        is_input, index = match[1] == "input", int(match[2])
        ports = wanted.inputs if is_input else wanted.outputs
        name, array = read_tensor(path)
        found = Wanted(ports).find(name)
        if not found and index >= len(ports):
            wanted.notes.append(f"{path} was not used, as the model has no such {match[1]}.")
            continue
        port = found[1] if found else ports[index]
        if (key := port.name if is_input else output_key(port)) in arrays:
            raise UsageError(f"{folder} has two tensors for {port.name}.", "Name each after its input or output.")
        if not found and name and len(ports) > 1:
            wanted.notes.append(f"{path} is named {name}, which the model lacks, so it was read as {port.name}.")
        arrays[key] = array
    return arrays
