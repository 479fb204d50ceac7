"""How far the inputs move an output."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from xrt.core.tensors import Array, real

# A spread under this share of an output's size is worth a search for livelier inputs.
FAINT = 0.003


def spreads(outputs: Sequence[Array], batched: bool) -> list[float]:
    """For each output, how much its elements differ between inputs.

    A batch with several rows is held against itself, so that a case of another scale does not flatter it.
    """
    groups: dict[tuple[int, ...], list[Array]] = defaultdict(list)
    stacks = [_as_rows(output, batched) for output in outputs]
    for stack in stacks:
        groups[stack.shape[1:]].append(stack)
    found = []
    for stack in stacks:
        own = _spread(stack)
        if not own and len(others := [s for s in groups[stack.shape[1:]] if s is not stack]) > 0:
            own = min(filter(None, (_spread(np.concatenate([stack[:1], s[:1]])) for s in others)), default=0.0)
        found.append(own or (0.0 if batched else _ragged_spread(stack, stacks)))
    return found


def _ragged_spread(stack: Array, stacks: Sequence[Array]) -> float:
    """For an output whose length depends on the values, such as detections: the part that two cases both have."""
    alike = [s for s in stacks if s.ndim > 1 and s.shape[2:] == stack.shape[2:] and s.shape[1:] != stack.shape[1:]]
    shared = [(other, min(stack.shape[1], other.shape[1])) for other in alike if stack.ndim > 1]
    found = [_spread(np.concatenate([stack[:1, :size], other[:1, :size]])) for other, size in shared]
    return min(filter(None, found), default=0.0)


def is_faint(outputs: Sequence[Array], batched: bool) -> bool:
    """Whether, on every case, the inputs move an output by only a sliver of its size."""
    sizes = [_spread(np.stack([values, -values])) for values in map(real, outputs)]
    return all(spread <= FAINT * size for spread, size in zip(spreads(outputs, batched), sizes))


def _as_rows(output: Array, batched: bool) -> Array:
    if output.dtype == object:
        output = np.array([hash(item) % 2**20 for item in output.ravel()]).reshape(output.shape)
    values = real(output)
    return values if batched and output.ndim else values[None]


def _spread(rows: Array) -> float:
    if len(rows) < 2 or not rows.size:
        return 0.0
    with np.errstate(all="ignore"):
        variances = np.var(rows - np.nan_to_num(rows[:1], posinf=0.0, neginf=0.0), axis=0)
    finite = np.ravel(variances)[np.isfinite(np.ravel(variances))]
    return float(np.sqrt(finite.mean())) if finite.size else 0.0
