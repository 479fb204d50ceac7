"""Read NumPy's `.npy` and `.npz` files, and ONNX's serialised tensors."""

import math
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from tokenize import TokenError
from typing import IO, Literal

import numpy as np

from xrt.core import spill
from xrt.core.errors import UsageError
from xrt.core.tensors import Array, as_strings
from xrt.readers.wanted import UNNAMED, Wanted, output_key
from xrt.sources.forms import check_archive

TENSOR_FILE = re.compile(r"(input|output)_(\d+)\.pb")
# zipfile raises RuntimeError for a flipped bit that reads as encryption or as an unknown compression.
_ZIP_DAMAGE = (zipfile.BadZipFile, zlib.error, RuntimeError)
_DAMAGE = (ValueError, EOFError, OverflowError, SyntaxError, TypeError, TokenError, *_ZIP_DAMAGE)


def _read(file: IO[bytes], size: int, path: Path) -> Array:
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
    order: Literal["C", "F"] = "F" if fortran else "C"
    if length < spill.MAPPED_FROM_BYTES:
        return np.ndarray(shape, dtype, bytearray(file.read()), order=order)
    if isinstance(file, zipfile.ZipExtFile):  # unpacking also tests the member's checksum
        return spill.mapped(iter(lambda: file.read(spill.CHUNK_ELEMENTS), b""), dtype).reshape(shape, order=order)
    return np.asarray(np.memmap(file, dtype, "r", file.tell(), shape, order))


def _members(path: Path) -> Iterator[tuple[str, Array]]:
    with zipfile.ZipFile(path) as archive:
        check_archive(archive, path)
        for member in archive.infolist():
            if not member.filename.endswith(".npy"):
                raise UsageError(
                    f"{path} is a zip archive that holds {member.filename}, which is no NumPy array.",
                    "Unpack it and give the folder, or save the arrays with numpy.savez.",
                )
            with archive.open(member) as file:
                yield member.filename.removesuffix(".npy"), _read(file, member.file_size, path)


def read_numpy(path: Path, zipped: bool) -> dict[str, Array]:
    """A structured array is a table of named ones."""
    try:
        with path.open("rb") as file:
            found = list(_members(path)) if zipped else [(UNNAMED, _read(file, path.stat().st_size, path))]
    except _DAMAGE as error:
        hint = f"Save it again with numpy.{'savez' if zipped else 'save'}."
        raise UsageError(f"{path} is truncated or damaged.", hint) from error
    return {field or name: a[field] if field else a for name, a in found for field in a.dtype.names or [""]}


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
