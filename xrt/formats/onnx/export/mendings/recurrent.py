"""Recurrent layers, and other loops that count through a sequence."""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from typing import Any

import numpy as np
import tensorflow as tf

from xrt.formats.onnx.export import cells, direct, frames, loops
from xrt.formats.onnx.export.mending import Draft, Mending
from xrt.formats.onnx.export.splice import substitute, trace
from xrt.formats.onnx.export.weights import constant_steps
from xrt.sources.tensorflow.freeze import LOOPS, identity
from xrt.sources.tensorflow.frozen import Frozen, Port, static_specs, tensors_read, walk
from xrt.workers.stepping import Step, needed_steps

# After one of these a sequence may well be empty, which Loop can run and Scan cannot.
_FILTERS = ("Where", "NonMaxSuppression", "Unique", "DynamicPartition", "Ragged")


def _inputs(draft: Draft, loop: loops.CountedLoop, fixed: dict[str, str]) -> dict[str, Any]:
    specs = {state.before: draft.spec(state.initial) for state in loop.states}
    for item, sequence in loop.sequences.items():
        specs[item] = tf.TensorSpec(draft.spec(sequence).shape[1:], draft.spec(sequence).dtype)
    specs.update(dict.fromkeys(loop.counters, tf.TensorSpec([], tf.int32)))
    return {**specs, **{inner: draft.spec(outer) for inner, outer in fixed.items()}}


def _body(draft: Draft, step: Step, loop: loops.CountedLoop, ends: list[str]) -> tuple[Frozen, list[str]] | None:
    """The body as a graph of its own, and the outer tensors that it reads, bar constants, which move inside."""
    constant, fixed = set(draft.frozen.constants), dict(loop.fixed)
    computed = constant_steps(draft.frozen, constant)
    moved = {inner: fixed.pop(inner) for inner, outer in loop.fixed.items() if outer in constant}
    specs = _inputs(draft, loop, fixed)
    steps = needed_steps(computed, (), moved.values())
    steps += [dataclasses.replace(inner, inputs=[moved.get(n, n) for n in inner.inputs]) for inner in loop.steps]
    body = Frozen(steps, draft.frozen.constants, list(map(Port.of, specs, specs.values())))
    ends = [moved.get(name, name) for name in ends]
    body.outputs = [Port(name, "float32", None) for name in ends]
    inferred = static_specs(body)
    body.outputs = [Port.of(f"{step.name}/result_{index}", inferred[name]) for index, name in enumerate(ends)]
    body.steps += [identity(port.name, name, port) for port, name in zip(body.outputs, ends)]
    if any(port.shape is None for port in body.inputs + body.outputs):
        return None
    for state, before, after in zip(loop.states, body.inputs, body.outputs):
        # Scan's states keep their shape. One that Keras starts at an unknown batch may gain a known one.
        if inferred[state.after].shape.is_subtype_of(specs[state.before].shape):
            before.shape = after.shape
        elif draft.spec(state.final).shape.is_subtype_of(specs[state.before].shape):  # the loop itself declares it
            after.shape = before.shape
        else:
            return None
    return body.pruned(), list(fixed.values())


def _covers(draft: Draft, bound: str, sequence: str) -> bool:
    """Whether `bound` is known to be the length of `sequence`."""
    length = draft.spec(sequence).shape[0]
    if length is not None:
        return bool(draft.value(bound) == length)
    picked = draft.producer(bound, "StridedSlice")
    shape = picked and draft.producer(picked.inputs[0], "Shape")
    if not (picked and shape and np.array_equal(draft.value(picked.inputs[1]), [0])):  # type: ignore[arg-type]
        return False
    reverse = draft.producer(sequence, "ReverseV2")
    return shape.inputs[0] in (sequence, reverse and reverse.inputs[0])


def _length(draft: Draft, loop: loops.CountedLoop) -> int | None:
    known = [int(value) for value in map(draft.value, loop.bounds) if value is not None]
    return min(known) if len(known) == len(loop.bounds) else None


def _can_scan(loop: loops.CountedLoop, length: int | None, filtered: bool) -> bool:
    if not (loop.sequences or loop.counters):  # tract needs something to scan
        return False
    return not filtered and bool(loop.sequences or loop.collected) if length is None else length > 0


def _cell(loop: loops.CountedLoop, body: Frozen, fixed: list[str], items: list[str]) -> cells.Cell | None:
    stacks_state = set(items) <= {state.after for state in loop.states[:1]}
    simple = len(loop.sequences) == 1 and not (loop.counters or fixed) and stacks_state
    return cells.recognise(body) if simple else None


def _operands(loop: loops.CountedLoop, fixed: list[str]) -> list[list[str]]:
    firsts = [each.first for each in loop.collected if each.first]
    return [loop.bounds, [state.initial for state in loop.states], list(loop.sequences.values()), fixed, firsts]


def _new_specs(loop: loops.CountedLoop, body: Frozen, items: list[str], length: int | None) -> dict[str, Any]:
    specs = [tf.TensorSpec(port.shape, port.dtype) for port in body.outputs]
    new = {state.final: specs[i] for i, state in enumerate(loop.states) if state.final.endswith("/final")}
    for each in (each for each in loop.collected if not each.stack.op):
        spec = specs[len(loop.states) + items.index(each.item)]
        new[each.stack.name] = tf.TensorSpec([length, *spec.shape], spec.dtype)
    return new


def _rewrite_loop(
    draft: Draft, step: Step, loop: loops.CountedLoop, filtered: bool, new: dict[str, Any]
) -> list[Step] | None:
    """`new` gains the specs of results that the source has no tensor for."""
    length = _length(draft, loop)
    afters = [state.after for state in loop.states]
    items = list(dict.fromkeys(c.item for c in loop.collected if not (c.last_only and c.item in afters)))
    made = _body(draft, step, loop, afters + items) if _can_scan(loop, length, filtered) else None
    if made is None:
        return None
    body, fixed = made
    cell = _cell(loop, body, fixed, items)
    if cell is None:
        converted = draft.build(body)
        if converted.blockers:
            return None
        draft.bodies[step.name] = converted
    whole = all(any(_covers(draft, bound, name) for name in loop.sequences.values()) for bound in loop.bounds)
    groups = _operands(loop, fixed)

    def write(*operands: Any) -> list[Any]:
        bounds, states, sequences, others, firsts = tf.nest.pack_sequence_as(groups, operands)
        count = functools.reduce(tf.minimum, bounds) if length is None else length
        sequences = sequences if whole else [sequence[:count] for sequence in sequences]
        sequences = [tf.concat([each[1:], each[:1]], 0) for each in sequences] if loop.skips_first else sequences
        if cell:
            every, finals = cell.write(sequences[0], states)
            stacked = [every]
        else:
            sequences += [tf.range(count) + 1 if loop.skips_first else tf.range(count) for _ in loop.counters]
            specs = [tf.TensorSpec(port.shape, port.dtype) for port in body.outputs]
            specs[len(states) :] = [tf.TensorSpec([length, *s.shape], s.dtype) for s in specs[len(states) :]]
            results = direct.scan(step.name, states, sequences, others, specs)
            finals, stacked = results[: len(states)], results[len(states) :]

        def collect(each: loops.Collected) -> Any:
            if each.last_only and each.item in afters:
                return tf.expand_dims(finals[afters.index(each.item)], 0)
            return stacked[items.index(each.item)][-1:] if each.last_only else stacked[items.index(each.item)]

        collected = list(map(collect, loop.collected))
        collected = [tf.concat([first[None], each[:-1]], 0) for first, each in zip(firsts, collected)] or collected
        return [*finals, *collected]

    outputs = [state.final for state in loop.states] + [each.stack.outputs[0] for each in loop.collected]
    new |= _new_specs(loop, body, items, length)
    return trace(draft, step, write, tf.nest.flatten(groups), outputs, new)


def _array_reader(draft: Draft, step: Step, stacked: str, new: dict[str, Any]) -> list[Step]:
    """What a TensorArray op reads of the stacked items."""
    if step.op == "TensorArraySizeV3":
        return trace(draft, step, lambda items: tf.shape(items)[0], [stacked], step.outputs, new)
    if step.op == "TensorArrayGatherV3" and draft.producer(step.inputs[1], "Range"):
        return trace(draft, step, tf.identity, [stacked], step.outputs, new)
    return trace(draft, step, tf.gather, [stacked, step.inputs[1]], step.outputs, new)


def _rewrite_frames(draft: Draft) -> bool:
    parts: dict[int, list[Step]] = {}
    for frame in frames.frames(draft):
        if part := _rewrite_loop(draft, frame.anchor, frame.loop, False, new := dict[str, Any]()):
            parts |= {id(step): [] for step in frame.exits} | {id(frame.anchor): part}
            parts |= {id(s): _array_reader(draft, s, name, new) for name, steps in frame.readers.items() for s in steps}
    if parts:
        substitute([draft.frozen.steps], parts)
        draft.frozen = draft.frozen.pruned()
        draft.forget_shapes()
    return bool(parts)


def _rewrite(draft: Draft) -> bool:
    found = list(draft.find(*LOOPS))
    if not found:
        return _rewrite_frames(draft)
    filtered = any(word in step.op for step in walk(draft.frozen.steps) for word in _FILTERS)
    readers = Counter([*tensors_read(draft.frozen.steps), *draft.frozen.ends])
    parts: dict[int, list[Step]] = {}
    done: set[int] = set()
    for steps, step in found:
        loop = None if id(step) in done else loops.recognise(draft, steps, step, readers)
        part = loop and _rewrite_loop(draft, step, loop, filtered, {})
        if loop and part:
            parts.update({id(step): part, **{id(each.stack): [] for each in loop.collected}})
            done.update(map(id, walk([step])))  # inner loops were mended with the body
    substitute([steps for steps, _ in found], parts)
    if parts:
        _rewrite_items(draft)
    return bool(parts)


def _rewrite_items(draft: Draft) -> None:
    """A tf.scan with no initialiser reads its first item from the list, outside the loop."""
    steps, parts = draft.frozen.steps, {}
    for _, step in draft.find("TensorListGetItem"):
        if step in steps and (made := draft.producer(step.inputs[0], "TensorListFromTensor")):
            parts[id(step)] = trace(draft, step, tf.gather, [made.inputs[0], step.inputs[1]], step.outputs)
    substitute([steps], parts)


MENDING = Mending(
    "recurrent",
    "tf2onnx writes most recurrent layers as Loop, which tract lacks, or with activations that tract ignores. "
    "They are written as LSTM, GRU, RNN or Scan, with the batch and length still dynamic.",
    before=_rewrite,
    since=11,
)
