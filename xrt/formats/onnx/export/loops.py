"""Recognise a TensorFlow loop that counts through sequences, as every Keras recurrent layer does."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from xrt.formats.onnx.export.mending import Draft
from xrt.sources.tensorflow.frozen import Body, tensors_read, walk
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
    # The outer tensor that is its first item, in a loop that starts at the second.
    first: str | None = None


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
    # Its counters start at 1, as in a tf.scan with no initialiser.
    skips_first: bool = False


class _Function:
    def __init__(self, body: Body) -> None:
        self.inputs, self.steps = body.inputs, body.steps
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


def _bounds(draft: Draft, loop: Step, counters: list[int], fixed: list[int]) -> list[str] | None:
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


def _counts(draft: Draft, body: _Function, index: int, initial: str, start: int) -> bool:
    terms = body.operands(body.outputs[index], "AddV2", "Add")
    rises = terms[:1] == [body.inputs[index]] and _equals(draft, terms[1], 1)
    return rises and _equals(draft, initial, start) and draft.frozen.constants[initial].dtype == np.int32


def recognise(draft: Draft, outer: list[Step], loop: Step, readers: Counter[str]) -> CountedLoop | None:
    """`outer` holds `loop`, and `readers` counts the uses of each tensor. None if the loop is of another kind."""
    body = _Function(loop.bodies["body"])
    slots = list(map(Carried, loop.inputs, body.inputs, body.outputs, loop.outputs))
    fixed = [index for index, slot in enumerate(slots) if slot.before == slot.after]
    plain, late = (
        [i for i, slot in enumerate(slots) if _counts(draft, body, i, slot.initial, start)] for start in (0, 1)
    )
    bounds, counters = _bounds(draft, loop, plain, fixed), plain
    if bounds is None:
        bounds, counters = _bounds(draft, loop, plain + late, fixed), late
    if bounds is None or (counters is late and not _is_length(draft, bounds[0], bounds)):
        return None
    found = CountedLoop(bounds, body.steps, counters=[body.inputs[i] for i in counters], skips_first=counters is late)
    return _sorted_out(draft, found, loop, (body, slots, fixed, counters), outer, readers)


def _sorted_out(
    draft: Draft,
    found: CountedLoop,
    loop: Step,
    parts: tuple[_Function, list[Carried], list[int], list[int]],
    outer: list[Step],
    readers: Counter[str],
) -> CountedLoop | None:
    body, slots, fixed, counters = parts
    found.fixed = {body.inputs[index]: loop.inputs[index] for index in fixed}
    for index, slot in enumerate(slots):
        if written := body.operands(slot.after, "TensorListSetItem"):
            stacks = _stacks(draft, found, slot, written, outer)
            if stacks is None or len(stacks) != readers[slot.final]:
                return None
            found.collected += stacks
        elif index not in fixed + counters or readers[slot.final]:
            found.states.append(slot)
    found.sequences = _items(draft, body, found)
    drop_unread(found, readers)
    # Such a loop is given one step too many, so that it is never empty, and that step spoils its final states.
    spoilt = found.skips_first and any(readers[state.final] for state in found.states)
    return found if is_plain(draft, found) and not spoilt else None


def _stacks(
    draft: Draft, loop: CountedLoop, slot: Carried, written: list[str], outer: list[Step]
) -> list[Collected] | None:
    """What stacks the list in `slot`, if each step sets its own item of it, or its only one."""
    begun = draft.producer(slot.initial, "TensorListSetItem") if loop.skips_first else None
    reserve = draft.producer(begun.inputs[0] if begun else slot.initial, "TensorListReserve")
    if (
        written[0] != slot.before
        or not reserve
        or loop.skips_first != bool(begun and _equals(draft, begun.inputs[1], 0))
    ):
        return None
    last_only = _equals(draft, written[1], 0) and _equals(draft, reserve.inputs[1], 1)
    if not last_only and not (written[1] in loop.counters and _is_length(draft, reserve.inputs[1], loop.bounds)):
        return None
    stacks = [step for step in outer if (step.op, step.inputs[:1]) == ("TensorListStack", [slot.final])]
    return [Collected(written[2], stack, last_only, begun.inputs[2] if begun else None) for stack in stacks]


def _items(draft: Draft, body: _Function, loop: CountedLoop) -> dict[str, str]:
    lists = {inner: draft.producer(outer, "TensorListFromTensor") for inner, outer in loop.fixed.items()}
    return {
        step.outputs[0]: made.inputs[0]
        for step in body.steps
        if step.op == "TensorListGetItem" and (made := lists.get(body.origin(step.inputs[0])))
        if body.origin(step.inputs[1]) in loop.counters
    }


def drop_unread(loop: CountedLoop, readers: Counter[str]) -> None:
    steps, carried, loop.states = loop.steps, loop.states, []
    while True:  # a state matters if it is read after the loop, or by anything that matters
        wanted = [state.after for state in loop.states] + [each.item for each in loop.collected]
        loop.steps = needed_steps(steps, loop.sequences, wanted)
        read = {*wanted, *tensors_read(loop.steps)}
        live = [state for state in carried if readers[state.final] or state.before in read]
        if len(live) == len(loop.states):
            break
        loop.states = live
    read -= {state.before for state in loop.states}
    loop.sequences = {item: sequence for item, sequence in loop.sequences.items() if item in read}
    loop.fixed = {inner: outer for inner, outer in loop.fixed.items() if inner in read}
    loop.counters = list(filter(read.__contains__, loop.counters))


def is_plain(draft: Draft, loop: CountedLoop) -> bool:
    passed = [*loop.fixed.values(), *(state.initial for state in loop.states)]
    tensors = all(draft.spec(name).dtype.name not in ("variant", "resource") for name in passed)
    return tensors and bool(loop.states or loop.collected) and not any("Random" in step.op for step in walk(loop.steps))


def _through_identities(draft: Draft, tensor: str) -> str:
    made = draft.producer(tensor, "StridedSlice", "Minimum", "Maximum")
    return made.outputs[0] if made else tensor


def _is_length(draft: Draft, tensor: str, bounds: list[str]) -> bool:
    """Whether `tensor` is the number of steps. Otherwise a stacked list would have unwritten items."""
    if {_through_identities(draft, name) for name in bounds} == {_through_identities(draft, tensor)}:
        return True
    values = [draft.value(name) for name in [tensor, *bounds]]
    numbers = [int(value) for value in values if value is not None]
    return len(numbers) == len(values) and numbers[0] == min(numbers[1:])
