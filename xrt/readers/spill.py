"""Keep large arrays on disk, so that a data set need not fit in memory."""

import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from xrt.core.tensors import Array

# A mapping holds a file descriptor, so only arrays that matter to memory get one.
MAPPED_FROM_BYTES = 32 * 2**20
CHUNK_ELEMENTS = 2**20


def chunks(array: Array) -> Iterator[Array]:
    """Slices along the first axis that are small enough to copy."""
    step = max(1, CHUNK_ELEMENTS // max(1, math.prod(array.shape[1:])))
    return (array[start : start + step] for start in range(0, len(array), step))


def gather(parts: Iterable[Array], shape: Sequence[int], dtype: np.dtype) -> Array:
    """The parts, joined along their first axis. A large result is backed by a file that goes when it does."""
    if dtype.hasobject or math.prod(shape) * dtype.itemsize < MAPPED_FROM_BYTES:
        return np.concatenate(list(parts))
    return mapped((part.tobytes() for part in parts), dtype).reshape(shape)


def mapped(blocks: Iterable[bytes], dtype: np.dtype) -> Array:
    with tempfile.TemporaryFile(prefix="xrt-") as file:
        file.writelines(blocks)  # written, not assigned to a mapping, so that a full disk is an error and no SIGBUS
        file.flush()
        return np.asarray(np.memmap(file, dtype, "r"))
