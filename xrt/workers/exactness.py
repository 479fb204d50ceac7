"""Tell a tie from a rule. Where nothing has rounded an operand, every runtime must decide alike.

A probe moves the inputs, so it would flip `round(2.5)` and excuse a file that rounds half up. Beside the moved
values, this keeps the unmoved ones on the way to each decision, with NaN for every element that was rounded.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from xrt.core.tensors import Array, Tensors, dtype_name, is_float
from xrt.workers.jitter import names

if TYPE_CHECKING:
    from xrt.workers.stepping import Step, Stepper

_DECISIONS = names("""
    Equal NotEqual Greater GreaterEqual GreaterOrEqual Less LessEqual LessOrEqual Floor Ceil Round Rint Sign Cast
    Bucketize UpperBound LowerBound
""")
_COPIES = names("""
    Abs BroadcastTo Concat ConcatV2 Constant Expand ExpandDims Fill Flatten Identity Neg Pack Reshape Select SelectV2
    Slice Split SplitV Squeeze StridedSlice Tile Transpose Unpack Unsqueeze Where
""")
_CLAMPS = names("Clip ClipByValue Max Maximum Min Minimum Relu")
# Division is not here, as a runtime may multiply by the reciprocal.
_ARITHMETIC = {"Add": np.add, "AddV2": np.add, "Sub": np.subtract, "Mul": np.multiply, "Cast": np.asarray}


def _is_float(array: Array | None) -> bool:
    return array is not None and is_float(dtype_name(array))


def _need_not_round(step: Step) -> bool:
    reduces = "keep_dims" in step.attrs  # as TensorFlow's Max and Min do
    return step.op in _COPIES or step.op in _ARITHMETIC or (step.op in _CLAMPS and not reduces)


def _any_nan(arrays: Sequence[Array | None]) -> Array:
    masks = [np.isnan(array) for array in arrays if array is not None and _is_float(array)]
    return np.asarray(np.any(np.broadcast_arrays(False, *masks), 0))


def _rounded(op: str, operands: Sequence[Any], result: Array) -> Array:
    if op in _COPIES:
        return np.array(False)
    if op in _CLAMPS:  # runtimes differ in whether these hand a NaN on
        return _any_nan(operands)
    with np.errstate(all="ignore"):
        wide = _ARITHMETIC[op](*(array.astype(np.float64) for array in operands))  # type: ignore[operator]
        # No type is wider than float64, so a float64 result counts as exact only if float32 could hold it.
        return np.asarray(wide != result.astype(np.float32))


class Unmoved:
    def __init__(self, stepper: Stepper, feeds: Tensors) -> None:
        self._stepper, self._values = stepper, dict(feeds)
        self._wanted: set[str] = set()
        for step in reversed(stepper.steps):
            if step.op in _DECISIONS or (_need_not_round(step) and not self._wanted.isdisjoint(step.outputs)):
                self._wanted.update(step.inputs)

    def settle(self, step: Step, operands: Sequence[Any], results: list[Any]) -> list[Any]:
        """A probe's results for one step, with each decision that no rounding led to put back."""
        stepper = self._stepper
        if not self._wanted.issuperset(step.inputs) or not results or (moved := stepper.array(results[0])) is None:
            return results
        decides = step.op in _DECISIONS and not (step.op == "Cast" and _is_float(moved))
        carries = _need_not_round(step) and _is_float(moved) and not self._wanted.isdisjoint(step.outputs)
        if not (decides or carries) or (arrays := self._operands(step, operands)) is None:
            return results
        return self._redone(step, arrays, results, decides)

    def _redone(self, step: Step, arrays: Sequence[Array | None], results: list[Any], decides: bool) -> list[Any]:
        stepper, moved = self._stepper, np.asarray(results[0])
        exact = [np.asarray(value) for value in stepper.execute(step, [stepper.native(array) for array in arrays])]
        if exact[0].shape != moved.shape:
            return results
        if decides:
            rounded = _any_nan(arrays[1:] if step.op.endswith("Bound") else arrays)
            return [stepper.native(np.where(rounded, moved, exact[0]))]
        for name, result in zip(step.outputs, exact):
            self._values[name] = np.where(_rounded(step.op, arrays, result), np.array(np.nan, result.dtype), result)
        return results

    def _operands(self, step: Step, operands: Sequence[Any]) -> list[Array | None] | None:
        """The unmoved operands, if each float among them has been followed."""
        arrays = []
        for name, array in zip(step.inputs, map(self._stepper.array, operands)):
            if _is_float(array):
                array = self._values[name] if name in self._values else self._stepper.constants.get(name)
            if array is None and name:
                return None
            arrays.append(array)
        return arrays
