"""Decide whether agreement on these cases means anything: do the outputs move more than they are allowed to err?"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from xrt.core.tensors import Array, dtype_name, is_inexact, real
from xrt.judge.noise import Allowance

# An allowance above this share of an output's spread could hide a fault that matters.
WIDE = 0.01
# A spread under this share of an output's size is worth a search for livelier inputs.
FAINT = 0.003


@dataclass(frozen=True)
class Signal:
    """`width` is the allowance as a share of the spread, on the case where that is smallest."""

    varies: bool
    empty: bool = False
    # It varies, but rounding alone decides every element, so none was compared.
    tied: bool = False
    width: float = 0.0
    spread: float = 0.0
    best: int = 0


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


def measure(
    outputs: Sequence[Array], allowances: Sequence[Allowance], companions: Sequence[Array], batched: bool
) -> Signal:
    """One output over the cases. `companions` are its values on further inputs, which no target ran."""
    if not any(output.size for output in outputs):
        return Signal(varies=False, empty=True)
    widths = []
    for index, (output, allowance, spread) in enumerate(
        zip(outputs, allowances, spreads([*outputs, *companions], batched))
    ):
        judged = ~allowance.unjudged
        if is_inexact(dtype_name(output)):
            judged = judged & np.isfinite(real(output))
        if spread and not allowance.unstable and judged.any():
            widths.append((float(np.sqrt(np.mean(allowance.amount[judged] ** 2))) / spread, index, spread))
    if not widths:
        shapes = {output.shape[1 if batched else 0 :] for output in outputs if output.size}
        tied = all(allowance.unstable or allowance.unjudged.all() for allowance in allowances)
        return Signal(varies=not tied and len(shapes) == len(outputs) > 1, tied=tied)
    width, best, spread = min(widths)
    return Signal(varies=True, width=width, spread=spread, best=best)
