"""Split a data set into the calls that the model, and memory, can take."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from xrt.core.cases import Port
from xrt.core.tensors import Array, dtype_name, is_inexact

# A batch of 13 ImageNet images. Activations, which every target and the noise probes hold, are far larger.
BATCH_ELEMENTS = 2**21
BATCH_ROWS = 4096
# An index or a string usually becomes a vector of hundreds of floats.
EXPANSION = 256


def _row_cost(array: Array) -> int:
    indices = not is_inexact(dtype_name(array)) and array.ndim < 3
    return math.prod(array.shape[1:]) * (EXPANSION if indices else 1)


def fixed_size(feeds: Mapping[str, Array], ports: Sequence[Port]) -> int | None:
    """The batch size that the model insists on, if the data has more rows than that."""
    sizes = (port.shape[0] for port in ports if port.shape and port.shape[0] not in (None, len(feeds[port.name])))
    return next(sizes, None)


def spans(feeds: Mapping[str, Array], stored: Mapping[str, Array], ports: Sequence[Port]) -> list[slice] | None:
    """The rows of each batch, or None to run the data whole."""
    batched = [feeds[port.name] for port in ports if is_batched(port, feeds[port.name])]
    if len({len(array) for array in batched}) != 1:
        return None
    rows = len(batched[0])
    if size := fixed_size(feeds, ports):
        # The last batch overlaps the one before it, so that every row runs and none is made up.
        return [slice(min(start, rows - size), min(start + size, rows)) for start in range(0, rows, size)]
    if any(array.shape[:1] != (rows,) for array in stored.values()):
        return None  # they were computed from all the rows at once
    size = max(1, BATCH_ELEMENTS // max(1, sum(map(_row_cost, batched))))
    if not stored and any(array.ndim > 1 for array in batched):  # one axis alone may be a signal's time
        size = min(size, BATCH_ROWS)
    edges = np.linspace(0, rows, math.ceil(rows / size) + 1).round().astype(int).tolist()
    return [slice(start, stop) for start, stop in itertools.pairwise(edges)] if rows > size else None


def is_batched(port: Port, array: Array) -> bool:
    return array.ndim > 0 and (not port.shape or port.shape[0] != len(array))
