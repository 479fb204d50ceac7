"""Pairs of cases whose outputs should repeat each other."""

from dataclasses import dataclass

from xrt.core.cases import Case
from xrt.core.tensors import Array

ROWS = "rows of a batch are independent"
MASKS = "masked positions do not matter"
REPEATS = "a repeated call gives the same answer"
SIZES = "dynamic sizes are dynamic"


@dataclass(frozen=True, eq=False)
class Twin:
    """The outputs on `variant` should repeat those on `base`: in the first row, or wherever `keep` is true."""

    claim: str
    base: Case
    variant: Case
    keep: Array | None = None

    def part(self, array: Array) -> Array:
        if self.claim == ROWS:
            return array[:1] if array.ndim else array
        fits = self.keep is not None and array.shape[: self.keep.ndim] == self.keep.shape
        return array[self.keep] if fits else array
