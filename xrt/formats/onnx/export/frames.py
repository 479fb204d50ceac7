"""Recognise a TensorFlow 1 loop that counts through sequences. It is a cycle of Merge and Switch, over TensorArrays."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from xrt.formats.onnx.export.loops import Carried, Collected, CountedLoop, drop_unread, is_plain
from xrt.formats.onnx.export.mending import Draft
from xrt.workers.stepping import Step, needed_steps

ARRAY_READERS = ("TensorArrayGatherV3", "TensorArrayReadV3", "TensorArraySizeV3")
_CONTROL = ("Enter", "Exit", "Merge", "Switch", "NextIteration", "TensorArray")


@dataclass
class Frame:
    """`exits` are replaced by the loop's results. `readers` read a written array, by the name of its stacked items."""

    loop: CountedLoop
    anchor: Step
    exits: list[Step]
    readers: dict[str, list[Step]]


class _Cycle:
    def __init__(self, draft: Draft, cond: Step) -> None:
        self._draft, self._steps = draft, draft.frozen.steps
        self._makers = {name: step for step in self._steps for name in step.outputs}
        self.slots: dict[str, Carried] = {}
        for switch in (s for s in self._steps if s.op == "Switch" and s.inputs[1] == cond.outputs[0]):
            merge = self._makers[switch.inputs[0]]
            enter, turn = sorted(map(self._makers.__getitem__, merge.inputs), key=lambda step: step.op)
            exit_ = next((s.outputs[0] for s in self._steps if s.op == "Exit" and s.inputs[0] == switch.outputs[0]), "")
            self.slots[merge.outputs[0]] = Carried(enter.inputs[0], switch.outputs[1], turn.inputs[0], exit_)

    def operands(self, tensor: str, *ops: str) -> list[str]:
        step = self._makers.get(self.origin(tensor))
        return [self.origin(name) for name in step.inputs] if step and step.op in ops else []

    def origin(self, tensor: str) -> str:
        while (step := self._makers.get(tensor)) and step.op == "Identity":
            tensor = step.inputs[0]
        return tensor

    def outer(self, tensor: str) -> str:
        return next(iter(self.operands(tensor, "Enter")), tensor)

    def counts(self, slot: Carried) -> bool:
        terms, constants = self.operands(slot.after, "Add", "AddV2"), self._draft.frozen.constants
        rises = terms[:1] == [slot.before] and np.array_equal(constants.get(terms[1], ()), 1)
        return rises and np.array_equal(constants.get(self.origin(slot.initial), ()), 0)

    def bounds(self, tensor: str) -> list[str] | None:
        if both := self.operands(tensor, "LogicalAnd"):
            first, second = map(self.bounds, both)
            return first and second and list(dict.fromkeys(first + second))
        pair = self.operands(tensor, "Less")
        if not pair or pair[0] not in self.slots or not self.counts(self.slots[pair[0]]):
            return None
        return (
            [self.outer(pair[1])]
            if self.operands(pair[1], "Enter") or pair[1] in self._draft.frozen.constants
            else None
        )

    def sequences(self, counters: list[str]) -> dict[str, str]:
        """Items of an array that holds a whole tensor, in order."""
        reads = [s for s in self._steps if s.op == "TensorArrayReadV3" and self.origin(s.inputs[1]) in counters]
        fills = {step.outputs[0]: self.operands(self.outer(step.inputs[2]), "TensorArrayScatterV3") for step in reads}
        return {item: fill[2] for item, fill in fills.items() if fill and self._is_in_order(fill[1])}

    def _is_in_order(self, indices: str) -> bool:
        known = self._draft.value(indices)
        return np.array_equal(known, range(len(known))) if known is not None else bool(self.operands(indices, "Range"))


def _sort_slots(cycle: _Cycle, loop: CountedLoop, steps: list[Step]) -> dict[str, list[Step]]:
    """Give the loop its states and what it collects. Returns the readers of each collected array."""
    readers = {}
    for slot in cycle.slots.values():
        written = cycle.operands(slot.after, "TensorArrayWriteV3")
        if written and written[1] in loop.counters and slot.final:
            readers[name := f"{slot.final}/stacked"] = [step for step in steps if slot.final in step.inputs]
            loop.collected.append(Collected(written[2], Step(name, "", [], [name]), last_only=False))
        elif not written and (slot.final or slot.before not in loop.counters):
            loop.states.append(slot)
    return readers


def _find_body(cycle: _Cycle, loop: CountedLoop, steps: list[Step]) -> None:
    loop.fixed = {
        step.outputs[0]: step.inputs[0] for step in steps if step.op == "Enter" and step.attrs["is_constant"].b
    }
    # A constant inside such a loop hangs on a control edge, which no other kind of loop needs.
    free = [dataclasses.replace(step, after=[]) for step in steps]
    starts = [*loop.fixed, *loop.sequences, *(slot.before for slot in cycle.slots.values())]
    loop.steps = needed_steps(free, starts, [*(s.after for s in loop.states), *(c.item for c in loop.collected)])


def _exits(loop: CountedLoop, steps: list[Step]) -> list[Step]:
    drop_unread(loop, Counter(slot.final for slot in loop.states if slot.final))
    for state in loop.states:
        state.final = state.final or f"{state.before}/final"
    finals = {state.final for state in loop.states}
    return [step for step in steps if step.op == "Exit" and step.outputs[0] in finals]


def _frame(draft: Draft, cond: Step) -> Frame | None:
    cycle, steps = _Cycle(draft, cond), draft.frozen.steps
    if not (bounds := cycle.bounds(cond.inputs[0])):
        return None
    counters = [slot.before for slot in cycle.slots.values() if cycle.counts(slot)]
    loop = CountedLoop(bounds, counters=counters, sequences=cycle.sequences(counters))
    readers = _sort_slots(cycle, loop, steps)
    _find_body(cycle, loop, steps)
    if any(step.op.startswith(_CONTROL) for step in loop.steps) or not _are_readers(readers):
        return None
    exits = _exits(loop, steps)
    return Frame(loop, cond, exits, readers) if is_plain(draft, loop) else None


def _are_readers(readers: dict[str, list[Step]]) -> bool:
    return all(step.op in ARRAY_READERS for steps in readers.values() for step in steps)


def frames(draft: Draft) -> Iterator[Frame]:
    for cond in [step for step in draft.frozen.steps if step.op == "LoopCond"]:
        if frame := _frame(draft, cond):
            yield frame
