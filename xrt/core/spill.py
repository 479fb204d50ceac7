"""Keep large arrays on disk and work through them in blocks, so that they need not fit in memory."""

from __future__ import annotations

import contextlib
import math
import mmap
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any

import numpy as np

Array = np.ndarray
# A mapping holds a file descriptor, so only arrays that matter to memory get one.
MAPPED_FROM_BYTES = 32 * 2**20
CHUNK_ELEMENTS = 2**20
# Arithmetic of many passes is several times faster on a block that stays in the CPU's cache.
CACHED_ELEMENTS = 2**15
_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
_lock = threading.Lock()


def is_large(array: Array) -> bool:
    return array.nbytes >= MAPPED_FROM_BYTES and array.dtype.kind not in "OSUc"


def view(file: IO[bytes], dtype: Any, shape: Sequence[int] = (-1,), offset: int = 0) -> Array:
    """A read-only array over part of a file, which outlives the file's name."""
    mapping, count = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), math.prod(shape)
    with _lock:
        _mappings.add(mapping)
    return np.frombuffer(mapping, dtype, count, offset).reshape(shape)


def release() -> None:
    """Hand back the pages that have been read. They stay in the system's cache for as long as it has room."""
    with _lock:
        for mapping in _mappings if hasattr(mmap, "MADV_DONTNEED") else ():
            mapping.madvise(mmap.MADV_DONTNEED)


def chunks(array: Array) -> Iterator[Array]:
    """Slices along the first axis that are small enough to copy."""
    step = max(1, CHUNK_ELEMENTS // max(1, math.prod(array.shape[1:])))
    for start in range(0, len(array), step):
        yield array[start : start + step]
        release()


def blocks(*arrays: Array, unit: int = 1, size: int = CACHED_ELEMENTS) -> Iterator[tuple[Array, ...]]:
    """Arrays of one shape, as they are if small, or else flat and a multiple of `unit` elements at a time."""
    if not is_large(arrays[0]):
        yield arrays
        return
    flat, step = [array.reshape(-1) for array in arrays], max(1, size // unit) * unit
    for start in range(0, arrays[0].size, step):
        yield tuple(array[start : start + step] for array in flat)
        if start % (4 * CHUNK_ELEMENTS) < step:
            release()
    release()


def blockwise(function: Callable[..., Sequence[Array]], *arrays: Array, size: int = CACHED_ELEMENTS) -> Sequence[Array]:
    """`function` of arrays of one shape, which gives arrays of that shape. Large results are backed by files."""
    if not is_large(arrays[0]):
        return function(*arrays)
    return [
        each.reshape(arrays[0].shape) for each in _on_disk(function(*parts) for parts in blocks(*arrays, size=size))
    ]


def _on_disk(rows: Iterable[Sequence[Array]]) -> list[Array]:
    """Each column of `rows`, joined flat in a file that goes when the array does."""
    with contextlib.ExitStack() as stack:
        files: list[IO[bytes]] = []
        for row in rows:
            files = files or [stack.enter_context(tempfile.TemporaryFile(prefix="xrt-")) for _ in row]
            for file, part in zip(files, row):
                file.write(part.tobytes())  # not assigned to a mapping, so that a full disk is an error and no SIGBUS
        for file in files:
            file.flush()
        return [view(file, part.dtype) for file, part in zip(files, row)]


def kept(array: Array) -> Array:
    """The same values, on disk if they are many."""
    return blockwise(lambda part: [part], array, size=CHUNK_ELEMENTS)[0]


def gather(parts: Iterable[Array], shape: Sequence[int], dtype: np.dtype) -> Array:
    """The parts, joined along their first axis. A large result is backed by a file that goes when it does."""
    if dtype.hasobject or math.prod(shape) * dtype.itemsize < MAPPED_FROM_BYTES:
        return np.concatenate(list(parts))
    return mapped((part.tobytes() for part in parts), dtype).reshape(shape)


def mapped(parts: Iterable[bytes], dtype: np.dtype) -> Array:
    return _on_disk([np.frombuffer(part, np.uint8)] for part in parts)[0].view(dtype)
