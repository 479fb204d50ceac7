"""Plan a check's memory before it runs, so that what cannot fit is refused and not killed."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx

from xrt.core.errors import UsageError
from xrt.core.tensors import numpy_dtype
from xrt.formats.onnx.containers import dtype_of
from xrt.formats.onnx.model import OnnxModel
from xrt.storage.digests import files_under
from xrt.workers import memory

# Lower bounds, as a refusal must never hit a check that would have fitted.
BASE, TENSORFLOW, TENSOR_COPIES = 2**28, 2**29, 2
# What is really taken: further copies of the weights, and a row with the runtimes' buffers, in its largest tensors.
WEIGHT_COPIES, ROOMY_COPIES = 2, 8
# A batch beyond this adds nothing to what two rows show, and every process would hold it several times.
BATCH_BYTES = 2**27


def _require(needed: float, what: str, advice: str) -> None:
    if needed > (limit := memory.limit()):
        raise UsageError(
            f"{what} needs at least {needed / 2**30:.1f} GiB of memory, and the limit here is {limit / 2**30:.1f} GiB.",
            f"{advice}, or use a larger machine. To try all the same, as with swap, set {memory.VARIABLE}.",
        )


@dataclass(frozen=True)
class Room:
    """`weights` are the bytes of a model's files, and `base` is what its processes need before any case."""

    weights: int
    base: int

    @classmethod
    def of(cls, name: str, files: Iterable[Path], tensorflow: bool) -> Room:
        weights = sum(file.stat().st_size for path in files for file in files_under(path) if file.is_file())
        base = BASE + TENSORFLOW * tensorflow + weights
        _require(base, f"Checking {name}", "Free some memory")
        return cls(weights, base)

    def most_rows(self, model: OnnxModel | None, shapes: Mapping[str, tuple[int, ...]], inputs: int) -> int:
        """How many rows a generated batch may have. `shapes` are one row's, as `model` names its inputs."""
        largest = max(inputs, _largest_tensor(model, shapes) if model else 0, 1)
        _require(self.base + TENSOR_COPIES * largest, "One row of this model", "Pass a smaller --shape")
        spare = memory.limit() - self.base - WEIGHT_COPIES * self.weights
        return int(max(1, min(spare / (ROOMY_COPIES * largest), max(2, BATCH_BYTES / largest))))


def _largest_tensor(model: OnnxModel, shapes: Mapping[str, tuple[int, ...]]) -> int:
    """In bytes, among those whose size ONNX can infer."""
    proto = model.edited().proto
    del proto.graph.value_info[:]
    for value in proto.graph.input:
        for dim, size in zip(value.type.tensor_type.shape.dim, shapes.get(value.name, ())):
            dim.dim_value = dim.dim_value or size
    try:
        graph = onnx.shape_inference.infer_shapes(proto).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return 0
    varying = model.graph.varying
    tensors = [value.type.tensor_type for value in (*graph.value_info, *graph.output) if value.name in varying]
    return max(
        (
            math.prod(max(dim.dim_value, 1) for dim in each.shape.dim) * numpy_dtype(dtype_of(each.elem_type)).itemsize
            for each in tensors
            if each.elem_type in onnx.helper.get_all_tensor_dtypes()
        ),
        default=0,
    )
