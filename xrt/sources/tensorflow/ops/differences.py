"""Hold a registered gradient against finite differences of its forward op."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from xrt.core.tensors import Array, dtype_name, float_format, is_float
from xrt.sources.tensorflow.ops.calls import Call
from xrt.sources.tensorflow.ops.gradients import UPSTREAM, Pass
from xrt.sources.tensorflow.ops.operands import REJECTIONS

SAMPLES = 24
# Some kernels compute in float32 whatever their type, so the step suits that: about the cube root of its epsilon.
STEP = 2.0**-8
# The gradient's own rounding, and that of a forward op which approximates. A wrong formula is off by far more.
MIN_SLACK, SLACK_STEPS, CANCELLED_STEPS = 1e-3, 16, 2
# An element whose allowance exceeds this share of a typical slope, as at a kink, is not judged.
MAX_ALLOWANCE = 0.25
# Operands of which the op reads one triangle, while its gradient is defined for a symmetric move.
_SYMMETRIC = ("Cholesky",)


def exemption(found: Pass) -> str | None:
    forward = found.forward
    if "Quant" in forward.op:
        return f"{forward.op} is a staircase, and its gradient is by design not its slope"
    if any(array.dtype.kind == "c" for array in found.values.values()):
        return "xrt takes no differences of complex numbers"
    return None


def _widest(found: Pass) -> tuple[Call, dict[str, Array]]:
    """The forward op in the widest float type that it has a kernel for."""
    forward = found.forward
    for dtype in ("float64", "float32"):
        attrs = {name: dtype if isinstance(v, str) and is_float(v) else v for name, v in forward.attrs.items()}
        wide = Call(forward.op, attrs)
        values = {name: found.values[name].astype(own) for name, own in wide.operands.items() if is_float(own)}
        values = {name: values.get(name, found.values[name]) for name in wide.operands}
        try:
            wide.run(values)
        except REJECTIONS:
            continue
        return wide, values
    return forward, {name: found.values[name] for name in forward.operands}


def _slope(found: Pass, call: Call, values: dict[str, Array], name: str, at: tuple[int, ...]) -> tuple[float, float]:
    """The slope along one element, and how far that estimate can be from the truth."""
    centre, base = values[name], call.run(values)
    step = STEP * max(min(abs(float(centre[at])), 1.0), 1 / 8)

    def rise(by: float) -> tuple[float, float]:
        moved = centre.copy()
        moved[at] += by
        if call.op in _SYMMETRIC:
            moved[(*at[:-2], at[-1], at[-2])] = moved[at]
        outputs, total, rounding = call.run({**values, name: moved}), 0.0, 0.0
        for key in found.used:
            if outputs[key].shape != base[key].shape:
                return np.nan, np.nan
            # Outputs that the element does not reach cancel exactly, and add no rounding.
            weight, ours = found.values[UPSTREAM + key].astype(np.float64), outputs[key].astype(np.float64)
            change = ours - base[key].astype(np.float64)
            total += float(np.sum(weight * change))
            sizes = np.maximum(np.abs(ours), np.abs(ours).mean()) * (change != 0) if ours.size else ours
            rounding += 4 * float_format(dtype_name(base[key]))[0] * float(np.linalg.norm(weight * sizes))
        run = (float(moved[at]) - float(centre[at])) * (2 if call.op in _SYMMETRIC and at[-1] != at[-2] else 1)
        return total / run, rounding / abs(run)

    (right, _), (left, _), (near_right, rounding), (near_left, _) = map(rise, (step, -step, step / 2, -step / 2))
    slope = (near_right + near_left) / 2
    # Curvature halves the gap between the two sides when the step is halved. A kink does not.
    kink = abs(2 * (near_right - near_left) - (right - left))
    return slope, 2 * kink + 4 * abs(slope - (right + left) / 2) + rounding


def _elements(found: Pass, rng: Any) -> Iterator[dict[str, Any]]:
    call, values = _widest(found)
    upstream = max((float(np.abs(found.values[UPSTREAM + key]).max(initial=0)) for key in found.used), default=0)
    for name, gradient in found.gradients.items():
        if not gradient.size or gradient.shape != values[name].shape:
            continue
        epsilon = float_format(dtype_name(gradient))[0]
        slack = max(MIN_SLACK, SLACK_STEPS * epsilon)
        # Most slopes of a pooling or a slice are zero, so half of the sample is where the gradient is not.
        live, order = gradient.astype(np.float64).ravel() != 0, rng.permutation(gradient.size)
        chosen = dict.fromkeys([*order[live[order]][: SAMPLES // 2], *order[:SAMPLES]])
        places = [tuple(int(i) for i in np.unravel_index(flat, gradient.shape)) for flat in list(chosen)[:SAMPLES]]
        slopes = np.array([_slope(found, call, values, name, at) for at in places])
        # A gradient such as 1 - y * y cancels, and then errs by a step of the upstream gradient, not of its own size.
        slopes[:, 1] += CANCELLED_STEPS * epsilon * upstream
        claimed = np.array([float(gradient[at]) for at in places])
        sizes = np.fmax(np.abs(slopes[:, 0]), np.abs(claimed))
        sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
        typical = float(np.median(sizes)) if sizes.size else 0.0
        for at, (slope, doubt), value in zip(places, slopes, claimed):
            if np.isfinite(slope) and doubt <= MAX_ALLOWANCE * max(typical, abs(slope)) and typical:
                allowed = doubt + slack * (abs(slope) + typical)
                score = abs(value - slope) / allowed if np.isfinite(value) else np.inf
                yield {"operand": name, "index": at, "slope": slope, "gradient": value, "score": score}


def compare(passes: list[Pass], rng: Any) -> dict[str, Any]:
    """How many elements were judged, how many of them disagree, and the worst."""
    with np.errstate(all="ignore"):
        judged = [element for found in passes for element in _elements(found, rng)]
    worst = max(judged, key=lambda element: element["score"], default=None)
    return {"judged": len(judged), "wrong": sum(int(element["score"] > 1) for element in judged), "worst": worst}
