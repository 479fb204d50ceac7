"""Drive any tract from 0.19.15 on. Repros and verify.py hold this text, so it needs only NumPy, tract and onnx."""

from __future__ import annotations

import contextlib
import ctypes
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tract
from tract.bindings import TractError, check, lib

# 0.23 renamed most of the API.
MODERN = hasattr(tract, "Tensor")
# tract's code for a type is one of these plus its size in bytes.
_KINDS = {"b": 0x00, "u": 0x10, "i": 0x20, "f": 0x30}


class Unsupported(Exception):
    """A limit of the Python API, which says nothing of the model."""


def fact(array: np.ndarray) -> str:
    if array.dtype.kind not in _KINDS:
        kind = "string" if array.dtype.kind in "OSU" else array.dtype.name
        raise Unsupported(f"tract's Python API cannot take {kind} tensors")
    kind = "bool" if array.dtype == bool else f"{array.dtype.kind}{array.itemsize * 8}"
    return ",".join([*map(str, array.shape), kind])


def _native(*names: str) -> Any:
    return next(getattr(lib, name) for name in names if hasattr(lib, name))


def to_tract(array: np.ndarray) -> Any:
    """tract's own conversion misreads big-endian arrays, and in most releases gives a scalar an axis."""
    array = np.asarray(array, array.dtype.newbyteorder("="), order="C")
    made, shape = ctypes.c_void_p(), (ctypes.c_size_t * array.ndim)(*array.shape)
    create = _native("tract_tensor_from_bytes", "tract_value_from_bytes", "tract_value_create")
    code, data = _KINDS[array.dtype.kind] + array.itemsize, ctypes.c_void_p(array.ctypes.data)
    check(create(code, ctypes.c_size_t(array.ndim), shape, data, ctypes.byref(made)))
    return (tract.Tensor if MODERN else tract.Value)(made)


def to_numpy(tensor: Any) -> np.ndarray:
    """Before 0.23, tract's own conversion reads every tensor as float32."""
    code, rank, data = ctypes.c_int(), ctypes.c_size_t(), ctypes.c_void_p()
    sizes = ctypes.POINTER(ctypes.c_size_t)()
    inspect = _native("tract_tensor_as_bytes", "tract_value_as_bytes", "tract_value_inspect")
    check(inspect(tensor.ptr, *map(ctypes.byref, (code, rank, sizes, data))))
    kind = next(kind for kind, base in _KINDS.items() if base == code.value & 0xF0)
    array = np.empty(sizes[: rank.value], f"{kind}{code.value & 0x0F}")
    ctypes.memmove(array.ctypes.data, data, array.nbytes)
    return array


@contextlib.contextmanager
def edited(path: str, edit: Callable[[Any], None]) -> Iterator[str]:
    """A copy of the file with its graph edited."""
    import onnx

    model = onnx.load(path, load_external_data=False)
    edit(model.graph)
    # External data is found only beside the original, whose folder may be the user's: nothing stays there.
    folder = os.path.dirname(path) if b"location" in model.SerializeToString() else os.environ.get("XRT_SCRATCH")
    handle, copy = tempfile.mkstemp(".onnx", ".xrt-edited-", folder)
    os.close(handle)
    try:
        onnx.save(model, copy)
        yield copy
    finally:
        os.unlink(copy)


def load(path: str, facts: Sequence[str] | None) -> Any:
    """With no `facts`, the file's own shapes apply."""
    reader = tract.onnx()
    model = reader.load(path) if MODERN else reader.model_for_path(path)
    for index, text in enumerate(facts or ()):
        model.set_input_fact(index, text)
    for index in range(model.output_count()):
        model.set_output_fact(index, None)
    return model.into_model() if MODERN else model.into_typed().into_decluttered()


def _sizes_as_floats(graph: Any, kinds: Sequence[str]) -> None:
    import onnx

    for output, kind in zip(graph.output, kinds):
        if kind == "tdim":
            graph.node.append(onnx.helper.make_node("Cast", [output.name], [output.name + "/f64"], to=11))
            output.name, output.type.tensor_type.elem_type = output.name + "/f64", 11


class Plan:
    """A file that is ready to run. Inputs and outputs go by position."""

    def __init__(self, path: str, facts: Sequence[str] | None, device: str | None, settings: Any) -> None:
        model = load(path, facts)
        self.kinds = [
            str(model.output_fact(i)).split(" ")[0].split(",")[-1].lower() for i in range(model.output_count())
        ]
        if "string" in self.kinds:
            raise Unsupported("tract's Python API cannot return string tensors")
        # Shapes and casts to int64 have a symbolic integer type, which old releases cannot hand over.
        if "tdim" in self.kinds and not MODERN:
            with edited(path, lambda graph: _sizes_as_floats(graph, self.kinds)) as copy:
                model = load(copy, facts)
        self.inputs, model = model.input_count(), self.transformed(model)
        if device:
            self.runnable = tract.runtime_for_name(device).prepare(model)
        else:
            self.runnable = (model if MODERN else model.into_optimized()).into_runnable()

    def transformed(self, model: Any) -> Any:
        return model

    def call(self, runnable: Any, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        if len(arrays) != self.inputs:  # too few would be a segmentation fault
            raise TractError(f"tract expects {self.inputs} inputs, not {len(arrays)}")
        results = runnable.run([to_tract(array) for array in arrays])
        return [
            to_numpy(result.convert_to(tract.DatumType.I64) if MODERN else result).astype(np.int64)
            if kind == "tdim"
            else to_numpy(result)
            for result, kind in zip(results, self.kinds)
        ]

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self.call(self.runnable, arrays)
