"""Decide whether agreement on these cases means anything: do the outputs move more than they are allowed to err?"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from xrt.cases.spread import spreads
from xrt.core import spill
from xrt.core.tensors import Array, dtype_name, is_inexact, real
from xrt.judge.noise import Allowance

# An allowance above this share of an output's spread could hide a fault that matters.
WIDE = 0.01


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


def _usual_amount(output: Array, allowance: Allowance) -> float | None:
    """The root mean square over the elements that are judged, if any are."""
    total, count = 0.0, 0
    for values, amount, unjudged in spill.blocks(output, allowance.amount, allowance.unjudged):
        judged = ~unjudged & np.isfinite(real(values)) if is_inexact(dtype_name(values)) else ~unjudged
        total, count = total + float(np.sum(amount[judged] ** 2)), count + int(judged.sum())
    return math.sqrt(total / count) if count else None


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
        if spread and not allowance.unstable and (usual := _usual_amount(output, allowance)) is not None:
            widths.append((usual / spread, index, spread))
    if not widths:
        shapes = {output.shape[1 if batched else 0 :] for output in outputs if output.size}
        tied = all(allowance.unstable or allowance.unjudged.all() for allowance in allowances)
        return Signal(varies=not tied and len(shapes) == len(outputs) > 1, tied=tied)
    width, best, spread = min(widths)
    return Signal(varies=True, width=width, spread=spread, best=best)
