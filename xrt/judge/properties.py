"""Properties that relate two cases. Each is held against the targets only if the source has it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from xrt.core.cases import Case
from xrt.core.tensors import Array, dtype_name, is_inexact, largest
from xrt.judge.compare import deviation
from xrt.judge.noise import Allowance, by_steps
from xrt.judge.oracle import Oracle, Outputs

ROWS = "rows of a batch are independent"
MASKS = "masked positions do not matter"
REPEATS = "a repeated call gives the same answer"
SIZES = "dynamic sizes are dynamic"
# Whether the source has a property is a gross question: rounding is far below this share of an output's size.
_GROSS = 1e-4


@dataclass(frozen=True, eq=False)
class Twin:
    """The outputs on `variant` should repeat those on `base`: in the first row, or wherever `keep` is true."""

    claim: str
    base: Case
    variant: Case
    keep: Array | None = None

    def _part(self, array: Array) -> Array:
        if self.claim == ROWS:
            return array[:1] if array.ndim else array
        fits = self.keep is not None and array.shape[: self.keep.ndim] == self.keep.shape
        return array[self.keep] if fits else array

    def holds(self, results: Mapping[Case, Outputs], oracle: Oracle | None = None) -> bool:
        """With an `oracle`, a difference that rounding can explain does not count."""
        for key, array in results[self.base].items():
            base, variant = self._part(np.asarray(array)), self._part(np.asarray(results[self.variant][key]))
            allowance = by_steps(base, 16)
            if is_inexact(dtype_name(base)):
                size = largest(base)
                allowance = Allowance(allowance.amount + _GROSS * size, allowance.unjudged)
            if deviation(variant, base, allowance).agrees:
                continue
            if oracle is None:
                return False
            measured = oracle.allowances(self.base, 2)[key]
            widened = Allowance(2 * self._part(measured.amount), self._part(measured.unjudged), measured.unstable)
            if widened.amount.shape != allowance.amount.shape or not deviation(variant, base, widened).agrees:
                return False
        return True


def of_source(twins: list[Twin], reference: Mapping[Case, Outputs]) -> Iterator[Twin]:
    return (twin for twin in twins if twin.base in reference and twin.variant in reference and twin.holds(reference))
