"""Recognise a TensorFlow loop that counts through sequences, as every Keras recurrent layer does."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from xrt.formats.onnx.export.mending import Draft
from xrt.sources.tensorflow.frozen import Body, walk
from xrt.workers.stepping import Step, needed_steps


@dataclass
class Carried:
    """A value that each step hands to the next. `before` and `after` are the body's tensors; the rest are outside."""

    initial: str
    before: str
    after: str
    final: str


@dataclass
class Collected:
    """The body's `item`, stacked by the outer step `stack`: for every step, or for the last alone."""

    item: str
    stack: Step
    last_only: bool


@dataclass
class CountedLoop:
    # The loop runs as many times as the least of these outer tensors says.
    bounds: list[str]
    steps: list[Step] = field(default_factory=list)
    states: list[Carried] = field(default_factory=list)
    collected: list[Collected] = field(default_factory=list)
    # These three are by the body's tensor: an item of an outer sequence, an outer tensor, and the step's number.
    sequences: dict[str, str] = field(default_factory=dict)
    fixed: dict[str, str] = field(default_factory=dict)
    counters: list[str] = field(default_factory=list)


class _Function:
    def __init__(self, body: Body) -> None:
        self.inputs = body.inputs
        self._producers = {name: step for step in body.steps for name in step.outputs}
        self.outputs = [self.origin(name) for name in body.outputs]

    def origin(self, tensor: str) -> str:
        while (step := self._producers.get(tensor)) and step.op in ("Identity", "StopGradient"):
            tensor = step.inputs[0]
        return tensor

    def operands(self, tensor: str, *ops: str) -> list[str]:
        step = self._producers.get(self.origin(tensor))
        return [self.origin(name) for name in step.inputs] if step and step.op in ops else []


def _equals(draft: Draft, tensor: str, number: int) -> bool:
    return tensor in draft.frozen.constants and np.array_equal(draft.frozen.constants[tensor], number)


def _bounds(draft: Draft, loop: Step, counters: set[int], fixed: set[int]) -> list[str] | None:
    cond = _Function(loop.bodies["cond"])
    limits = {cond.inputs[index]: loop.inputs[index] for index in fixed}
    found, pending = [], [cond.outputs[0]]
    while pending:
        tensor = pending.pop()
        if both := cond.operands(tensor, "LogicalAnd"):
            pending += both
            continue
        pair = cond.operands(tensor, "Less")
        if not pair or pair[0] not in [cond.inputs[index] for index in counters]:
            return None
        if pair[1] not in limits and pair[1] not in draft.frozen.constants:
            return None
        found.append(limits.get(pair[1], pair[1]))
    return list(dict.fromkeys(found))


def recognise(draft: Draft, outer: list[Step], loop: Step, readers: Counter[str]) -> CountedLoop | None:
    """`outer` holds `loop`, and `readers` counts the uses of each tensor. None if the loop is of another kind."""
    body = _Function(loop.bodies["body"])
    slots = list(enumerate(zip(body.inputs, body.outputs)))
    fixed = {index for index, (before, after) in slots if before == after}
    counters = {
        index
        for index, (before, after) in slots
        if (terms := body.operands(after, "AddV2", "Add"))[:1] == [before]
        and _equals(draft, terms[1], 1)
        and _equals(draft, loop.inputs[index], 0)
        and draft.frozen.constants[loop.inputs[index]].dtype == np.int32
    }
    bounds = _bounds(draft, loop, counters, fixed)
    if bounds is None:
        return None
    found, times = CountedLoop(bounds), [body.inputs[index] for index in sorted(counters)]
    carried = []
    for index, (before, after) in slots:
        initial, final = loop.inputs[index], loop.outputs[index]
        if written := body.operands(after, "TensorListSetItem"):
            stacks = [step for step in outer if step.op == "TensorListStack" and step.inputs[0] == final]
            reserve = draft.producer(initial, "TensorListReserve")
            if written[0] != before or not reserve or len(stacks) != readers[final]:
                return None
            last_only = _equals(draft, written[1], 0) and _equals(draft, reserve.inputs[1], 1)
            if not last_only and not (written[1] in times and _is_length(draft, reserve.inputs[1], bounds)):
                return None
            found.collected += [Collected(written[2], stack, last_only) for stack in stacks]
        elif index not in fixed | counters or readers[final]:
            carried.append(Carried(initial, before, after, final))
    lists = {body.inputs[i]: made for i in fixed if (made := draft.producer(loop.inputs[i], "TensorListFromTensor"))}
    items = {
        step.outputs[0]: lists[body.origin(step.inputs[0])].inputs[0]
        for step in loop.bodies["body"].steps
        if step.op == "TensorListGetItem" and body.origin(step.inputs[0]) in lists
        if body.origin(step.inputs[1]) in times
    }
    while True:  # a state matters if it is read after the loop, or by anything that matters
        wanted = [state.after for state in found.states] + [each.item for each in found.collected]
        found.steps = needed_steps(loop.bodies["body"].steps, items, wanted)
        read = {*wanted, *(name for step in found.steps for name in step.inputs)}
        live = [state for state in carried if readers[state.final] or state.before in read]
        if len(live) == len(found.states):
            break
        found.states = live
    read -= {state.before for state in found.states}
    found.sequences = {item: sequence for item, sequence in items.items() if item in read}
    found.fixed = {body.inputs[i]: loop.inputs[i] for i in sorted(fixed) if body.inputs[i] in read}
    found.counters = [name for name in times if name in read]
    passed = [*found.fixed.values(), *(state.initial for state in found.states)]
    plain = all(draft.spec(name).dtype.name not in ("variant", "resource") for name in passed)
    return found if plain and wanted and not any("Random" in step.op for step in walk(found.steps)) else None


def _is_length(draft: Draft, tensor: str, bounds: list[str]) -> bool:
    """Whether `tensor` is the number of steps. Otherwise a stacked list would have unwritten items."""
    if bounds == [tensor]:
        return True
    values = [draft.value(name) for name in [tensor, *bounds]]
    numbers = [int(value) for value in values if value is not None]
    return len(numbers) == len(values) and numbers[0] == min(numbers[1:])
