"""The tract adapter. tract keeps no names, so inputs and outputs go by the order of the request's."""

from __future__ import annotations

from typing import Any

import numpy as np
import tract

from xrt.core.errors import Stopped
from xrt.core.tensors import Array, Tensors, dtype_name
from xrt.extend import About, LoadRequest, Setup

_TYPES = {"bool": "bool", "float16": "f16", "float32": "f32", "float64": "f64"}
_TYPES.update({f"{sign}int{bits}": f"{sign or 'i'}{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)})


def about() -> About:
    return About(tract.version())


def _fact(array: Array) -> str:
    if dtype_name(array) not in _TYPES:
        raise Stopped("unsupported", f"tract's Python API cannot take {dtype_name(array)} tensors")
    return ",".join([*map(str, array.shape), _TYPES[dtype_name(array)]])


def _to_numpy(tensor: Any) -> Array:
    try:
        tensor.datum_type()
    except (ValueError, tract.TractError):
        # Its API names no such type, but a tensor prints as its sizes and its type, and then its values.
        kind = str(tensor).split()[0].rpartition(",")[2]
        if kind != "TDim":
            raise Stopped("unsupported", f"tract's Python API cannot return {kind.lower()} tensors") from None
        # Shapes and casts to int64 have this symbolic integer type, which has no NumPy form.
        tensor = tensor.convert_to(tract.DatumType.I64)
    return np.asarray(tensor.to_numpy())


class Model:
    """Tries the file's own symbolic shapes first, as a deployment would, then each call's concrete ones."""

    def __init__(self, request: LoadRequest) -> None:
        self._path, self._inputs, self._outputs = request.path, request.inputs, request.outputs
        self._facts: list[str] | None = None
        self._runnable: Any = None
        self._symbolic = not request.part
        self._declared = True

    def setup(self) -> Setup:
        shapes = "the file's own shapes" if self._symbolic else "concrete input shapes (set_input_fact)"
        detail = shapes if self._declared else f"{shapes}, ignoring the file's value_info"
        return Setup(detail, None if self._symbolic and self._declared else f"tract needs {detail}")

    def prepare(self) -> None:
        if self._symbolic and not self._runnable:
            try:
                self._runnable = self._build(None, self._path)
            except tract.TractError:
                self._symbolic = False

    def run(self, feeds: Tensors) -> dict[str, Array]:
        if any(isinstance(value, (list, dict)) for value in feeds.values()):
            raise Stopped("unsupported", "tract's Python API cannot take sequences or maps")
        # tract misreads big-endian arrays.
        arrays = [np.asarray(feeds[name], feeds[name].dtype.newbyteorder("=")) for name in self._inputs]
        facts = [_fact(array) for array in arrays]
        results = self._run_symbolic(arrays) if self._symbolic else None
        if results is None:
            if facts != self._facts:
                self._runnable = self._facts = None
                self._runnable, self._facts = self._build_concrete(facts), facts
            results = self._call(arrays)
        return dict(zip(self._outputs, results))

    def _run_symbolic(self, arrays: list[Array]) -> list[Array] | None:
        self.prepare()
        try:
            return self._call(arrays) if self._symbolic else None
        except tract.TractError:
            self._symbolic = False
            return None

    def _call(self, arrays: list[Array]) -> list[Array]:
        if self._runnable.input_count() != len(arrays):  # too few would be a segmentation fault
            raise Stopped("cannot-run", f"tract expects {self._runnable.input_count()} inputs, not {len(arrays)}")
        # A returned size can still be a symbol. That raises here, and concrete shapes are tried.
        return [_to_numpy(result) for result in self._runnable.run(arrays)]

    def _build_concrete(self, facts: list[str]) -> Any:
        try:
            return self._build(facts, self._path)
        except tract.TractError as refusal:
            try:
                runnable = self._build_without_value_info(facts)
            except tract.TractError:
                raise refusal from None
            if runnable is None:
                raise
            self._declared = False
            return runnable

    def _build_without_value_info(self, facts: list[str]) -> Any:
        import os
        import tempfile

        import onnx

        model = onnx.load(self._path, load_external_data=False)
        if not model.graph.value_info:
            return None
        del model.graph.value_info[:]
        # External data is found only beside the original, whose folder may be the user's: nothing stays there.
        external = b"location" in model.SerializeToString()
        folder = os.path.dirname(self._path) if external else os.environ.get("XRT_SCRATCH")
        handle, path = tempfile.mkstemp(".onnx", ".xrt-bare-", folder)
        os.close(handle)
        try:
            onnx.save(model, path)
            return self._build(facts, path)
        finally:
            os.unlink(path)

    def _build(self, facts: list[str] | None, path: str) -> Any:
        model = tract.onnx().load(path)
        for index, fact in enumerate(facts or ()):
            model.set_input_fact(index, fact)
        for index in range(model.output_count()):
            model.set_output_fact(index, None)
        return model.into_model().into_runnable()


def load(request: LoadRequest) -> Model:
    return Model(request)
