"""Build real forward and backward passes, from scratch or round the operands that the user gave."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from xrt.core.errors import UsageError
from xrt.core.tensors import Array, Tensors, dtype_name, float_format, is_inexact
from xrt.sources.tensorflow import private
from xrt.sources.tensorflow.ops import gradients, operands
from xrt.sources.tensorflow.ops.calls import Call
from xrt.sources.tensorflow.ops.gradients import UPSTREAM, Pass
from xrt.sources.tensorflow.ops.operands import REJECTIONS, Wishes
from xrt.sources.tensorflow.ops.recipes import UP_TO_SIGN, recipe

# These gradients take the forward output and not its input, so all that can be wrong with it is its range.
# Relu's are left out on purpose: TensorFlow documents that they take either.
_IMAGES = {"Sigmoid": (0.0, 1.0), "Tanh": (-1.0, 1.0), "Sqrt": (0.0, math.inf), "Rsqrt": (0.0, math.inf)}
_IMAGES.update({"Elu": (-1.0, math.inf), "Selu": (-1.7581, math.inf)})
# Attributes that switch a forward op's gradient to another kernel.
_SWITCHES: tuple[dict[str, Any], ...] = ({}, {"sparse_gradient": True})


def call_for(op: str, attrs: Mapping[str, Any], dtypes: Mapping[str, str]) -> Call:
    own = {attr.name for attr in private.op_def(op).attr}
    return Call.of(op, {name: value for name, value in {**recipe(op)[1], **attrs}.items() if name in own}, dtypes)


def _upstream(forward: Call, values: Tensors, rng: Any) -> dict[str, Array]:
    # No gradient is sent back through an output whose sign is free, or a loss's own by-product for its gradient.
    skipped = (*UP_TO_SIGN.get(forward.op, ()), *(["backprop"] if "CrossEntropy" in forward.op else []))
    found = {
        UPSTREAM + name: operands.random_values(rng, dtype_name(array), array.shape, "normal")
        for name, array in forward.run(values).items()
        if is_inexact(dtype_name(array)) and name not in skipped
    }
    if not found:
        raise UsageError(f"{forward.op} has no output with one right gradient.", "Compare the op itself.")
    return found


def passes(forward: Call, op: str | None, wishes: Wishes, rng: Any, count: int) -> list[tuple[str, Pass]]:
    """`count` passes through `forward`, each with its style. `wishes` are by the names in `Pass.values`."""
    if gradients.is_gradient(forward.op) and (inner := find_forward(forward.op, forward.attrs, rng)):
        # A second derivative: the forward op's own operands must come from a real pass too.
        found = passes(inner.forward, forward.op, _renamed(wishes, inner), rng, count)
        forward, drawn = inner.call or forward, [(style, each.operands) for style, each in found]
    else:
        own = {name: array for name, array in wishes.values.items() if name in forward.operands}
        drawn = operands.draws(forward, dataclasses.replace(wishes, values=own), rng, count)
    made = []
    for style, values in drawn:
        upstream = _upstream(forward, values, rng)
        for name, array in upstream.items():
            if name in wishes.values and wishes.values[name].shape == array.shape:
                upstream[name] = wishes.values[name].astype(array.dtype)
        made.append((style, gradients.run_pass(forward, {**values, **upstream}, op)))
    return made


def find_forward(op: str, attrs: Mapping[str, Any], rng: Any) -> Pass | None:
    """A pass that uses `op`, or None if no registered gradient does."""
    refusal = None
    for name in gradients.forward_candidates(op):
        for switch in _SWITCHES:
            try:
                found = passes(call_for(name, {**attrs, **switch}, {}), op, Wishes(), rng, 1)[0][1]
            except UsageError as error:
                refusal = refusal or error
            except (*REJECTIONS, LookupError) as error:
                reason = getattr(error, "message", error)
                refusal = refusal or UsageError(f"The gradient of {name} does not run: {reason}", "Check --attr.")
            else:
                if found.call:
                    return found
    if refusal:
        raise refusal
    return None


def _renamed(wishes: Wishes, example: Pass) -> Wishes:
    """Wishes for the gradient op's operands, as wishes for the pass that makes them."""

    def rename(items: Mapping[str, Any]) -> dict[str, Any]:
        return {example.roles[n][1]: v for n, v in items.items() if example.roles.get(n, ("",))[0] == "value"}

    values, shapes, ranges = map(rename, (wishes.values, wishes.shapes, wishes.ranges))
    sizes = [array.shape for array in wishes.values.values() if is_inexact(dtype_name(array))]
    sizes += [tuple(shape) for shape in wishes.shapes.values()]
    return Wishes(values, shapes, ranges, sizes[0] if sizes else None)


def around(example: Pass, wishes: Wishes, rng: Any, count: int) -> list[tuple[str, Pass]]:
    assert example.call is not None
    return passes(example.forward, example.call.op, _renamed(wishes, example), rng, count)


def _mismatch(given: Array, real: Array) -> str | None:
    if given.shape != real.shape:
        return f"its shape is {list(given.shape)}, not {list(real.shape)}"
    wrong = given != real
    if is_inexact(dtype_name(real)):
        # Half of the digits: a forward pass on any device keeps those, and unrelated values do not.
        slack, wide = math.sqrt(float_format(dtype_name(real))[0]), real.astype(np.complex128)
        typical = float(np.abs(wide[np.isfinite(wide)]).mean()) if np.isfinite(wide).any() else 0.0
        wrong = ~np.isclose(given.astype(np.complex128), wide, slack, slack * typical, equal_nan=True)
    if not wrong.any():
        return None
    at = tuple(int(i) for i in np.argwhere(wrong)[0])
    example = f"{given[at].item():.4g} at {list(at)}, which should be {real[at].item():.4g}"
    return f"{wrong.sum():,} of {wrong.size:,} values differ, such as {example}"


def _out_of_range(given: Array, forward: str) -> str | None:
    low, high = _IMAGES.get(forward, (-math.inf, math.inf))
    if forward not in _IMAGES or given.dtype.kind == "c":
        return None
    slack, values = 16 * float_format(dtype_name(given))[0], given.astype(np.float64)
    outside = values[(values < low - slack) | (values > high + slack)]
    return f"it holds {outside[0]:.4g}, and {forward} stays within [{low:g}, {high:g}]" if outside.size else None


def _objection(example: Pass, name: str, given: Array, real: Array, other: Array) -> str | None:
    # Two passes that differ only in what the user left open agree on what the user's operands determine.
    if not _mismatch(other, real) or given.shape != real.shape:
        return _mismatch(given, real)
    return _out_of_range(given, example.forward.op) if example.roles[name][0] == "output" else None


def _fault(example: Pass, given: Tensors, name: str, sources: list[str]) -> str:
    op, roles = example.forward.op, example.roles
    if roles[name][0] == "output":
        return f"is not the forward output of {op}" + (f" on {', '.join(sources)}" if sources else "")
    if len(given) < len(roles) and not sources:
        raise UsageError(f"xrt cannot build a pass of {op} round {name}.", f"Give all of {', '.join(roles)}.")
    return f"does not fit a forward pass of {op} on the other operands"


def reconcile(example: Pass, wishes: Wishes, rng: Any) -> tuple[dict[str, Array], list[str], Pass | None]:
    """The user's operands, completed; what no forward pass could have made of them, replaced; and why."""
    given, roles, forward = wishes.values, example.roles, example.forward
    results = [name for name in given if roles[name][0] == "output"]
    if len(given) == len(roles) and not results:
        return dict(given), [], None  # any such operands are consistent, if the kernel takes their shapes
    sources = [name for name, (kind, own) in roles.items() if kind == "value" and own in forward.operands]
    if results and (missing := [name for name in sources if name not in given]):
        raise UsageError(
            f"{results[0]} is a result of {forward.op}, and means nothing without {', '.join(missing)}.",
            f"Give {', '.join(missing)} too, or leave {results[0]} out.",
        )
    (_, first), (_, second) = around(example, wishes, rng, 2)
    settled, problems = dict(first.operands), []
    for name, array in given.items():
        if reason := _objection(example, name, array, first.operands[name], second.operands[name]):
            problems.append(f"{name} {_fault(example, given, name, sources)}: {reason}")
        else:
            settled[name] = array
    return settled, problems, first
