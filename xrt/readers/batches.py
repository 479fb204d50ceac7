"""Split a data set into the calls that the model, and memory, can take."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from xrt.core.cases import Port
from xrt.core.errors import UsageError
from xrt.core.tensors import Array, Tensors, dtype_name, is_inexact
from xrt.core.wording import listed
from xrt.readers.fit import is_stack, misshapen
from xrt.readers.wanted import Wanted

# A batch of 13 ImageNet images. Activations, which every target and the noise probes hold, are far larger.
BATCH_ELEMENTS = 2**21
BATCH_ROWS = 4096
# An index or a string usually becomes a vector of hundreds of floats.
EXPANSION = 256


def _row_cost(array: Array) -> int:
    indices = not is_inexact(dtype_name(array)) and array.ndim < 3
    return math.prod(array.shape[1:]) * (EXPANSION if indices else 1)


def _spans(arrays: Sequence[Array], stored: Tensors, size: int | None) -> list[slice] | None:
    """The rows of each batch, or None to run the data whole. `size` is the one that the model insists on."""
    rows = len(arrays[0])
    if size:
        # The last batch overlaps the one before it, so that every row runs and none is made up.
        return [slice(min(start, rows - size), min(start + size, rows)) for start in range(0, rows, size)]
    if any(array.shape[:1] != (rows,) for array in stored.values()):
        return None  # they were computed from all the rows at once
    size = max(1, BATCH_ELEMENTS // max(1, sum(map(_row_cost, arrays))))
    if not stored and any(array.ndim > 1 for array in arrays):  # one axis alone may be a signal's time
        size = min(size, BATCH_ROWS)
    edges = np.linspace(0, rows, math.ceil(rows / size) + 1).round().astype(int).tolist()
    return [slice(start, stop) for start, stop in itertools.pairwise(edges)] if rows > size else None


def _split(feeds: Tensors, stored: Tensors, ports: Sequence[Port]) -> tuple[list[str], Sequence[Any]]:
    """The inputs to split, if any, and each call's index into them. There is none if their rows differ."""
    if stacked := [port.name for port in ports if is_stack(port, feeds[port.name])]:
        return stacked, range(len(feeds[stacked[0]]))
    sizes = {port.name: (port.shape or [None])[0] for port in ports if feeds[port.name].ndim}
    sizes = {name: size for name, size in sizes.items() if size != len(feeds[name])}
    size = next(filter(None, sizes.values()), None)
    spans = _spans([feeds[n] for n in sizes], stored, size) if len({len(feeds[n]) for n in sizes}) == 1 else None
    return list(sizes) if spans or size else [], spans or []


def _count(origin: str, split: Tensors, stored: Tensors) -> int:
    counts = {name: len(array) for name, array in split.items()}
    if len(set(counts.values())) == 1:
        counts |= {f"the output {name}": len(array) if array.ndim else 1 for name, array in stored.items()}
    if len(set(counts.values())) > 1:
        rows = listed(f"{count} of {name}" for name, count in counts.items())
        raise UsageError(f"{origin} cannot be split into batches: its rows are {rows}.", "Give each the same number.")
    return min(counts.values())


def calls(origin: str, feeds: Tensors, stored: Tensors, wanted: Wanted) -> Iterator[tuple[str, Tensors, Any]]:
    """The name, feeds and index into the stored outputs of each call."""
    ports = [port for port in wanted.inputs if port.name in feeds]
    names, indices = _split(feeds, stored, ports)
    split = {name: feeds[name] for name in names}
    if not split or (indices == range(1) and set(map(len, split.values())) == {1}):
        yield origin, {**feeds, **{name: array[0, ...] for name, array in split.items()}}, ...
        return
    wanted.notes.append(f"{origin}: its {_count(origin, split, stored):,} rows were run in {len(indices):,} batches.")
    for index in indices:
        first, last = (index.start + 1, index.stop) if isinstance(index, slice) else (index + 1, index + 1)
        part = {**feeds, **{name: array[index, ...] for name, array in split.items()}}
        for port in ports:
            if not port.accepts(part[port.name].shape):
                raise misshapen(feeds[port.name], port, origin)
        yield f"{origin} " + (f"row {last}" if first == last else f"rows {first}-{last}"), part, (index, ...)
