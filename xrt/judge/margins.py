"""A case's right outputs with their allowances, for a script that judges them without xrt."""

from __future__ import annotations

import contextlib

import numpy as np

from xrt.core.cases import Case
from xrt.core.errors import Stopped
from xrt.core.tensors import Tensors
from xrt.formats.paired import Paired
from xrt.graphs.precision import is_quantised
from xrt.judge.quantised.simulation import Simulation
from xrt.judge.standard import Standard


def margins(standard: Standard, paired: Paired, case: Case) -> tuple[Tensors, Tensors]:
    """An element that rounding alone can change outright is allowed infinity."""
    if is_quantised(paired.file.graph) and (simulation := Simulation.of(paired)):
        with contextlib.suppress(Stopped), simulation.runner():
            return simulation.margins(case)
    oracle, allowed = standard.oracle.in_unit(paired.unit), {}
    for key, allowance in oracle.allowances(case, 2).items():
        amount = np.where(allowance.unjudged | allowance.unstable, np.inf, allowance.amount)
        allowed[key] = amount.sum(-1) if oracle.reference[case][key].dtype.kind == "c" else amount
    return oracle.reference[case], allowed
