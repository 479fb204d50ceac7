"""What a target's difference costs the user."""

from __future__ import annotations

from xrt.core.cases import Case
from xrt.core.tensors import largest
from xrt.judge.compare import deviation
from xrt.judge.decisions import flips
from xrt.judge.noise import fixed
from xrt.judge.oracle import GROSS
from xrt.judge.standard import Standard
from xrt.judge.trials import Trial


def effect(standard: Standard, trial: Trial) -> str | None:
    """Decisions that flip, and rows that are off."""
    failing = trial.failing_case
    pairs = [(outputs, standard.oracle.reference[case]) for case, outputs in trial.outputs.items() if not case.extreme]
    parts = [flips(pairs, standard.invariants), _rows_off(standard, trial, failing) if failing else None]
    return "; ".join(str(part) for part in parts if part) or None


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
