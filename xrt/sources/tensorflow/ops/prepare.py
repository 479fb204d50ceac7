"""The requests of `xrt op`: name an op's operands, then make its cases and save it as a source."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

import numpy as np
import tensorflow as tf

from xrt.core.errors import UsageError
from xrt.core.tensors import Tensors, dtype_name
from xrt.sources.tensorflow import private
from xrt.sources.tensorflow.ops import calls, differences, gradients, operands, passes
from xrt.sources.tensorflow.ops.calls import Call
from xrt.sources.tensorflow.ops.gradients import UPSTREAM, Pass
from xrt.sources.tensorflow.ops.operands import STYLES, Wishes
from xrt.sources.tensorflow.ops.recipes import UP_TO_SIGN

# Each device keeps what it likes in these, so they are neither compared nor carried from one to another.
_RESERVED = "reserve_space"


@dataclass
class Plan:
    title: str
    function: Callable[[Mapping[str, Any]], dict[str, Any]]
    # Each case's style, or None for one of the user's, and its operands.
    cases: list[tuple[str | None, Tensors]]
    passes: list[Pass] = field(default_factory=list)
    # For each of the user's cases, why no forward pass could have made it.
    problems: list[list[str]] = field(default_factory=list)
    # A gradient op that no registered gradient uses.
    orphan: bool = False


class Prepared(TypedDict):
    op: str
    title: str
    forward: str | None
    cases: list[tuple[str | None, Tensors]]
    problems: list[list[str]]
    orphan: bool
    exemption: str | None
    differences: dict[str, Any] | None


def _call(name: str, attrs: Mapping[str, str], dtypes: Mapping[str, str]) -> Call:
    op = calls.find(name)
    call = passes.call_for(op, calls.parse_attrs(op, attrs), {})
    # An array with no name is for the first operand.
    dtypes = {**{next(iter(call.operands)): dtypes[key] for key in dtypes if key == "arr_0"}, **dtypes}
    return passes.call_for(op, calls.parse_attrs(op, attrs), dtypes)


def describe(name: str, attrs: dict[str, str], dtypes: dict[str, str]) -> tuple[dict[str, str], list[str]]:
    """Its operands with their types, and its outputs."""
    call = _call(name, attrs, dtypes)
    return call.operands, [argument.name for argument in private.op_def(call.op).output_arg]


def _compared(op: str, results: Mapping[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in results.items() if not name.startswith(_RESERVED)}
    return {name: tf.abs(value) if name in UP_TO_SIGN.get(op, ()) else value for name, value in kept.items()}


def _plain(call: Call, wishes: Wishes, given: Sequence[Wishes], rng: Any) -> Plan:
    cases: list[tuple[str | None, Tensors]] = [(None, operands.draws(call, own, rng, 1)[0][1]) for own in given]
    cases += [] if given else operands.draws(call, wishes, rng, len(STYLES))
    return Plan(str(call), lambda values: _compared(call.op, call.apply(values)), cases)


def _whole(example: Pass, op: str | None) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
    """The forward op and its gradient as one program, from operands and upstream gradients."""

    def function(values: Mapping[str, Any]) -> dict[str, Any]:
        backward = gradients.differentiate(example.forward, values, op)
        if op is None:
            return {f"d_{name}": value for name, value in backward.gradients.items()}
        return _compared(op, {a.name: t for a, t in zip(private.op_def(op).output_arg, backward.node.outputs)})

    return function


def _fed(found: Pass) -> Tensors:
    return {name: found.values[name] for name in [*found.forward.operands, *(UPSTREAM + key for key in found.used)]}


def _registered(call: Call, wishes: Wishes, given: Sequence[Wishes], rng: Any) -> Plan:
    none = UsageError(f"TensorFlow registers no gradient for {call.op} on these types.", "Drop --gradient.")
    try:
        made: list[tuple[str | None, Pass]] = [(None, passes.passes(call, None, own, rng, 1)[0][1]) for own in given]
        made += [] if given else passes.passes(call, None, wishes, rng, len(STYLES))
    except LookupError as error:
        raise none from error
    if not made[0][1].gradients:
        raise none
    cases = [(style, _fed(found)) for style, found in made]
    return Plan(f"the gradient of {call}", _whole(made[0][1], None), cases, [found for _, found in made])


def _require_free(asked: Call, chosen: Sequence[str], call: Call, forward: str) -> None:
    for name in set(chosen) - {attr.name for attr in private.op_def(forward).attr}:
        if asked.attrs[name] != (value.decode() if isinstance(value := call.attrs[name], bytes) else value):
            raise UsageError(f"--attr {name}: a forward pass of {forward} decides this.", "Leave it out.")


def _gradient_op(asked: Call, chosen: Sequence[str], wishes: Wishes, given: Sequence[Wishes], rng: Any) -> Plan:
    example = passes.find_forward(asked.op, asked.attrs, rng)
    if example is None or example.call is None:
        return dataclasses.replace(_plain(asked, wishes, given, rng), orphan=True)
    call = example.call
    _require_free(asked, chosen, call, example.forward.op)
    whole = any(name.startswith(_RESERVED) for name in call.operands)
    function = _whole(example, call.op) if whole else lambda values: _compared(call.op, call.apply(values))
    plan = Plan(f"{call}, from a forward pass of {example.forward.op}", function, [])
    for each in given:
        settled, problems, found = passes.reconcile(example, each, rng)
        plan.cases.append((None, _fed(found) if whole and found else settled))
        plan.problems.append(problems)
        plan.passes += [found] if found else []
    made = passes.around(example, wishes, rng, len(STYLES))
    plan.cases += [] if given else [(style, _fed(found) if whole else found.operands) for style, found in made]
    plan.passes += [found for _, found in made]
    return plan


def _save(plan: Plan, path: str) -> None:
    specs = []
    for name, first in plan.cases[0][1].items():
        shapes = [values[name].shape for _, values in plan.cases]
        sizes = [own[0] if len(set(own)) == 1 else None for own in zip(*shapes)]
        specs.append(tf.TensorSpec(sizes if len(set(map(len, shapes))) == 1 else None, dtype_name(first), name))
    names = list(plan.cases[0][1])
    module = tf.Module()
    module.op = tf.function(lambda *values: plan.function(dict(zip(names, values))), specs, autograph=False)
    tf.saved_model.save(module, path, signatures=module.op)


def prepare(
    name: str,
    attrs: dict[str, str],
    dtypes: dict[str, str],
    gradient: bool,
    given: list[Tensors],
    shapes: dict[str, list[int]],
    ranges: dict[str, list[float]],
    seed: int,
    path: str,
) -> Prepared:
    """Save the op at `path` as a SavedModel, and return its cases and what finite differences say."""
    call, rng = _call(name, attrs, dtypes), np.random.default_rng(seed)
    wishes = Wishes({}, shapes, ranges)
    own = [Wishes(values, shapes, ranges) for values in given]
    if gradient:
        plan = _registered(call, wishes, own, rng)
    elif gradients.is_gradient(call.op):
        plan = _gradient_op(call, list(attrs), wishes, own, rng)
    else:
        plan = _plain(call, wishes, own, rng)
    _save(plan, path)
    forward = plan.passes[0].forward if plan.passes else None
    exemption = differences.exemption(plan.passes[0]) if forward else None
    return {
        "op": call.op,
        "title": plan.title,
        "forward": forward.op if forward else None,
        "cases": plan.cases,
        "problems": plan.problems,
        "orphan": plan.orphan,
        "exemption": exemption,
        "differences": differences.compare(plan.passes, rng) if forward and not exemption else None,
    }
