"""Watchers of a stepped run: a survey of what each op saw, and taps of every result."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np

from xrt.core.tensors import Array, dtype_name, float_format, integer_limits, is_float, is_integer, largest
from xrt.workers.jitter import CONVOLUTIONS, PRODUCTS, RANKINGS, RUNNING_SUMS, SUMS, names, product_depth

if TYPE_CHECKING:
    from xrt.workers.stepping import Step, Stepper

# Ops that act differently on each side of a threshold.
GATES = names("Relu Relu6 LeakyRelu Elu Selu Celu PRelu Clip ClipByValue Maximum Minimum Max Min HardSigmoid")
LOOKUPS = names("Gather GatherV2")
_WATCHED = GATES | LOOKUPS | RANKINGS | PRODUCTS | CONVOLUTIONS
# No standard says what these make of a NaN, and runtimes differ.
_ORDERING = GATES | RANKINGS | names("ReduceMax ReduceMin MaxPool MaxPool3D GlobalMaxPool Sign Bucketize")
# Some runtimes add integers up in floats, so these do not wrap round alike.
_ADDING = SUMS | RUNNING_SUMS | PRODUCTS
_FRAGILE = _ORDERING | _ADDING | {"Cast", "OneHot"}
# Work is counted, not timed, so that the same model always gets the same cases. The unit is one multiply-add;
# touching an element and starting an op cost about this many.
ELEMENT_WORK, STEP_WORK = 40, 300_000
# A tensor's noise is pooled over its elements, so one probe would do for a large one; a scalar needs more.
TAP_PROBES = 2
# Recording a long loop's every pass would cost more than it could tell.
MAX_TAPPED_STEPS = 20_000


def _is_undefined(op: str, operands: Sequence[Array], result: Array) -> bool:
    """Whether runtimes may honestly differ on these operands."""
    if op == "OneHot":  # ONNX counts a negative index from the end, and not every runtime survives one past it
        return bool(operands[0].min() < 0 or operands[0].max() >= operands[1].max())
    if op in _ADDING:
        if not is_integer(dtype_name(result)) or not operands[0].size:
            return False
        factors = [largest(array) for array in operands[: 1 + (op in PRODUCTS)]]
        terms = max(operands[0].size // result.size, *operands[0].shape[-1:], 1)
        return math.prod(factors) * terms > min(integer_limits(dtype_name(result)).max, 2**53)
    if op != "Cast":
        return any(is_float(dtype_name(a)) and np.isnan(a.max(initial=0)) for a in operands)
    if not is_integer(dtype_name(result)) or operands[0].dtype.kind not in "iuf":
        return False
    limits = integer_limits(dtype_name(result))
    return not limits.min - 1 < operands[0].min().item() <= operands[0].max().item() < limits.max + 1


class Survey:
    """What coverage and the case budget need: arithmetic done, and the operands that gates and tables saw."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper
        self._work: dict[str, float] = defaultdict(float)
        self._steps: Counter[str] = Counter()
        self._empty: set[str] = set()
        self._undefined: set[str] = set()
        self._gates: dict[str, list[Array]] = {}
        self._truths: dict[str, list[bool]] = {}
        self._rows: dict[str, Array] = {}
        self._silent: dict[str, bool] = {}
        self._ranked: dict[str, tuple[int, ...]] = {}

    def watch(self, step: Step, operands: Sequence[Any], results: Sequence[Any]) -> None:
        result = self._stepper.array(results[0]) if results else None
        key = step.attrs.get("$origin", step.name)
        self._steps[key] += 1
        if result is None:
            return
        if not result.size:
            self._empty.update([key] if is_float(dtype_name(result)) else [])
            return
        self._work[key] += ELEMENT_WORK * result.size
        if step.op in _FRAGILE:
            if _is_undefined(step.op, [a for a in map(self._stepper.array, operands) if a is not None], result):
                self._undefined.add(key)
        if result.dtype == bool:
            seen = self._truths.get(key, [False, False])
            self._truths[key] = [seen[0] or not result.all(), seen[1] or bool(result.any())]
        if step.op in _WATCHED:
            self._operands(key, step, [a for a in map(self._stepper.array, operands) if a is not None], result)
        self._hear(key, step.op, result)

    def _hear(self, key: str, op: str, result: Array) -> None:
        if op in PRODUCTS or "MatMul" in op or "Conv" in op:  # those on integers too, and a vendor's own
            self._silent[key] = self._silent.get(key, True) and not result.any()

    def _operands(self, key: str, step: Step, arrays: Sequence[Array], result: Array) -> None:
        if step.op in GATES:
            self._gate(key, max(arrays, key=np.size))
        elif step.op in RANKINGS:
            self._ranked[key] = arrays[0].shape
        elif step.op in LOOKUPS:
            if step.inputs[0] in self._stepper.constants and is_integer(dtype_name(arrays[1])):
                self._rows[key] = np.union1d(self._rows.get(key, arrays[1].ravel()), arrays[1])
        else:
            self._work[key] += result.size * product_depth(step.op, arrays, result)

    def _gate(self, key: str, operand: Array) -> None:
        if not is_float(dtype_name(operand)):
            return
        axis = self._stepper.channel_axis if operand.ndim > 3 else -1
        values = np.moveaxis(np.atleast_2d(operand), axis, -1)
        values = values.reshape(-1, values.shape[-1]).astype(np.float32, copy=False)
        low, high = values.min(0), values.max(0)
        if (seen := self._gates.get(key)) and seen[0].shape == low.shape:
            low, high = np.fmin(low, seen[0]), np.fmax(high, seen[1])
        self._gates[key] = [low, high]

    def result(self) -> dict[str, Any]:
        return {
            "work": self._work,
            "steps": self._steps,
            "empty": sorted(self._empty),
            "undefined": sorted(self._undefined),
            "gates": self._gates,
            "truths": self._truths,
            "rows": self._rows,
            "silent": self._silent,
            "ranked": self._ranked,
        }


class Tapped(TypedDict):
    steps: list[dict[str, Any]]
    values: dict[str, Array]
    noise: dict[str, float]


class Taps:
    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper
        self._steps: list[dict[str, Any]] = []
        self._values: dict[str, Array] = {}
        self._noise: dict[str, float] = {}

    def record(self, step: Step, _: Sequence[Any], results: Sequence[Any]) -> None:
        inner = "$origin" in step.attrs
        if inner and len(self._steps) > MAX_TAPPED_STEPS:
            return
        if step.bodies and len(self._steps) <= MAX_TAPPED_STEPS:
            return  # its passes were recorded, and they end in its outputs
        origin = step.attrs.get("$origin", step.name)
        self._steps.append(
            {"name": step.name, "op": step.op, "inputs": step.inputs, "outputs": step.outputs, "origin": origin}
        )
        for name, array in zip(step.outputs, map(self._stepper.shown, step.outputs, results)):
            if array is not None and name:
                self._values[name] = array

    def measure(self, step: Step, results: Sequence[Any], units: float) -> None:
        for name, moved in zip(step.outputs, map(self._stepper.shown, step.outputs, results)):
            value = self._values.get(name)
            if moved is None or value is None or moved.shape != value.shape or not is_float(dtype_name(value)):
                continue
            wide = np.float64 if value.dtype == np.float64 else np.float32
            with np.errstate(all="ignore"):
                change = np.abs(np.atleast_1d(moved).astype(wide, copy=False) - value.astype(wide, copy=False))
                # What an element's own float step explains is left out, or one huge element would hide the rest.
                change -= np.abs(value).astype(wide, copy=False) * (2 * units * float_format(dtype_name(value))[0])
                excess = float(change.max(initial=0, where=np.isfinite(change))) / units
            self._noise[name] = max(self._noise.get(name, 0.0), excess)

    def result(self) -> Tapped:
        return {"steps": self._steps, "values": self._values, "noise": self._noise}
