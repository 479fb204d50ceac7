"""What a target's difference costs the user."""

from __future__ import annotations

import numpy as np

from xrt.core.cases import Case, output_of
from xrt.core.tensors import Array, dtype_name, is_float, largest
from xrt.judge.compare import decisions, deviation
from xrt.judge.noise import fixed
from xrt.judge.oracle import GROSS
from xrt.judge.standard import Standard
from xrt.judge.trials import Trial


def effect(standard: Standard, trial: Trial) -> str | None:
    """Decisions that flip, and rows that are off."""
    failing = trial.failing_case
    parts = [_flips(standard, trial), _rows_off(standard, trial, failing) if failing else None]
    return "; ".join(filter(None, parts)) or None


def _flips(standard: Standard, trial: Trial) -> str | None:
    probabilities = {
        i.output for i in standard.invariants if i.kind == "sum" or (i.kind == "range" and (i.low, i.high) == (0, 1))
    }
    embeddings = {i.output for i in standard.invariants if i.kind == "norm"}
    flipped = total = 0

    def decides(key: str, expected: Array) -> bool:
        scores = expected.ndim == 2 and expected.shape[1] > 1 and output_of(key) not in embeddings
        return (output_of(key) in probabilities or scores) and is_float(dtype_name(expected))

    for case, outputs in trial.outputs.items():
        for key, actual in outputs.items() if not case.extreme else ():
            expected = standard.oracle.reference[case][key]
            if decides(key, expected) and np.shape(actual) == expected.shape:
                ours, theirs = (decisions(array, probability=True) for array in (expected, actual))
                flipped, total = flipped + int(np.sum(ours != theirs)), total + np.size(ours)  # type: ignore[arg-type]
    proviso = ", if a row's largest value is its decision" * (not probabilities)
    return f"{flipped:,} of {total:,} decisions flip{proviso}" if total else None


def _rows_off(standard: Standard, trial: Trial, failing: Case) -> str | None:
    """Noise was measured on the failing case only, so elsewhere just the gross errors are counted."""
    key, found = trial.worst(failing)
    off = total = 0
    for case, outputs in trial.outputs.items():
        expected = standard.oracle.reference[case].get(key)
        if expected is not None and (case is failing or not case.extreme):
            size = largest(expected) if expected.dtype != object else 0
            gross = deviation(outputs[key], expected, fixed(expected, GROSS * size + (found.allowed or 0), 0))
            off += found.wrong_rows if case is failing else gross.wrong_rows
            total += len(expected) if expected.ndim else 1
    return f"{'all' if off == total else f'at least {off:,} of'} {total:,} rows of {key} are off" if off else None
