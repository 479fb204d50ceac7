"""Properties that relate two cases. Each is held against the targets only if the source has it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from xrt.cases.twins import Twin
from xrt.core.cases import Case
from xrt.core.tensors import dtype_name, is_inexact, largest
from xrt.judge.compare import deviation
from xrt.judge.noise import Allowance, by_steps
from xrt.judge.oracle import Oracle, Outputs

# Whether the source has a property is a gross question: rounding is far below this share of an output's size.
_GROSS = 1e-4


def holds(twin: Twin, results: Mapping[Case, Outputs], oracle: Oracle | None = None) -> bool:
    """With an `oracle`, a difference that rounding can explain does not count."""
    for key, array in results[twin.base].items():
        base, variant = twin.part(np.asarray(array)), twin.part(np.asarray(results[twin.variant][key]))
        allowance = by_steps(base, 16, _GROSS * largest(base) if is_inexact(dtype_name(base)) else 0)
        if deviation(variant, base, allowance).agrees:
            continue
        if oracle is None:
            return False
        measured = oracle.allowances(twin.base, 2)[key]
        widened = Allowance(2 * twin.part(measured.amount), twin.part(measured.unjudged), measured.unstable)
        if widened.amount.shape != allowance.amount.shape or not deviation(variant, base, widened).agrees:
            return False
    return True


def of_source(twins: list[Twin], reference: Mapping[Case, Outputs]) -> Iterator[Twin]:
    return (twin for twin in twins if twin.base in reference and twin.variant in reference and holds(twin, reference))
