"""How far the inputs move an output."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from xrt.core import spill
from xrt.core.tensors import Array, or_zero, real

# A spread under this share of an output's size is worth a search for livelier inputs.
FAINT = 0.003


def spreads(outputs: Sequence[Array], batched: bool) -> Iterator[float]:
    """For each output, how much its elements differ between inputs.

    A batch with several rows is held against itself, so that a case of another scale does not flatter it.
    """
    groups: dict[tuple[int, ...], list[Array]] = defaultdict(list)
    stacks = [_as_rows(output, batched) for output in outputs]
    for stack in stacks:
        groups[stack.shape[1:]].append(stack)
    for stack in stacks:
        own = _spread(stack)
        if not own and len(others := [s for s in groups[stack.shape[1:]] if s is not stack]) > 0:
            own = min(filter(None, (_spread(stack[:1], s[:1]) for s in others)), default=0.0)
        yield own or (0.0 if batched else _ragged_spread(stack, stacks))


def _ragged_spread(stack: Array, stacks: Sequence[Array]) -> float:
    """For an output whose length depends on the values, such as detections: the part that two cases both have."""
    alike = [s for s in stacks if s.ndim > 1 and s.shape[2:] == stack.shape[2:] and s.shape[1:] != stack.shape[1:]]
    shared = [(other, min(stack.shape[1], other.shape[1])) for other in alike if stack.ndim > 1]
    found = [_spread(stack[:1, :size], other[:1, :size]) for other, size in shared]
    return min(filter(None, found), default=0.0)


def is_faint(outputs: Sequence[Array], batched: bool) -> bool:
    """Whether, on every case, the inputs move an output by only a sliver of its size."""
    sizes = (_root_mean(real(part) ** 2 for (part,) in spill.blocks(output)) for output in outputs)
    return all(spread <= FAINT * size for spread, size in zip(spreads(outputs, batched), sizes))


def _as_rows(output: Array, batched: bool) -> Array:
    if output.dtype == object:
        output = np.array([hash(item) % 2**20 for item in output.ravel()]).reshape(output.shape)
    values = real(output) if output.dtype.kind == "c" else output
    return values if batched and output.ndim else values[None]


def _root_mean(parts: Iterable[Array]) -> float:
    """Of the finite values."""
    total, count = 0.0, 0
    with np.errstate(all="ignore"):
        for part in map(np.ravel, parts):
            finite = part[np.isfinite(part)]
            total, count = total + float(finite.sum()), count + finite.size
    return math.sqrt(total / count) if count else 0.0


def _spread(*stacks: Array) -> float:
    """Over the rows of all the stacks."""
    if sum(map(len, stacks)) < 2 or not stacks[0].size:
        return 0.0
    huge = spill.is_large(stacks[0][:1])
    parts = map(np.stack, spill.blocks(*itertools.chain(*stacks))) if huge else [np.concatenate(stacks)]
    return _root_mean(np.var(part - or_zero(part[:1]), axis=0) for part in map(real, parts))
