"""Whether two results of one runtime differ by more than rounding."""

from __future__ import annotations

import math

import numpy as np

from xrt.core.tensors import Array, dtype_name, float_format, is_float, largest

# Of a result's largest magnitude, in steps of its type: 1.5e-5 in float32. Fused and unfused kernels stay below 20.
STEPS = 128
# Half precision has too few steps for that.
MAX_SHARE = 0.01


def errors(actual: Array, wanted: Array, strict: bool = False) -> Array:
    """Each element's distance. Unless `strict`, a NaN or an overflow in the source means a bad operand."""
    if not is_float(dtype_name(wanted)) or not is_float(dtype_name(actual)):
        return np.where(actual == wanted, 0.0, np.inf)
    with np.errstate(all="ignore"):
        distance = np.nan_to_num(np.abs(actual.astype(np.float64) - wanted), nan=np.inf, posinf=np.inf)
    excused = np.isnan(wanted) & np.isnan(actual) if strict else np.isnan(wanted) | np.isposinf(wanted)
    return np.where((actual == wanted) | excused, 0.0, distance)


def allowance(wanted: Array, floor: float = 0.0) -> float:
    if not is_float(dtype_name(wanted)):
        return 1.0
    step, tiny = float_format(dtype_name(wanted))
    # Constants are often folded in float32, whatever the type.
    return min(STEPS * max(step, float_format("float32")[0]), MAX_SHARE) * largest(wanted) + floor + tiny


def excess(actual: Array | None, wanted: Array, floor: float = 0.0, strict: bool = False) -> float:
    """The worst error in units of what rounding and `floor` allow."""
    if actual is None or actual.shape != wanted.shape:
        return math.inf
    return float(errors(actual, wanted, strict).max(initial=0)) / allowance(wanted, floor)
