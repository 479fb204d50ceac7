"""Make up the operands of a forward op: from its recipe, or by trying likely shapes until its kernel accepts."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from xrt.core.errors import UsageError
from xrt.core.tensors import STRING, Array, Tensors, as_strings, dtype_name, is_inexact, is_integer, numpy_dtype
from xrt.sources.tensorflow.ops.calls import Call
from xrt.sources.tensorflow.ops.recipes import IMAGE, MATRIX, SQUARES, VOLUME, recipe

# Between them, these fall inside the domain of every elementwise op: log, asin and acosh too.
STYLES = {"normal": (0.0, 1.0), "0.1..0.9": (0.1, 0.9), "1.1..4": (1.1, 4.0), "normal x 4": (0.0, 4.0)}
REJECTIONS = (tf.errors.OpError, ValueError, TypeError)
_AXES = ("axis", "dim", "dimension", "concat_dim", "shift")
_MAX_TRIES = 200
_WORDS = ("", "a", "Tensor", "flow 42", "3.5", "naïve")


@dataclass(frozen=True)
class Wishes:
    """What the user fixed, by operand name. `like` is a shape to try first."""

    values: Tensors = field(default_factory=dict)
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    ranges: Mapping[str, Sequence[float]] = field(default_factory=dict)
    like: tuple[int, ...] | None = None


def random_values(rng: Any, dtype: str, shape: Sequence[int], style: str, bounds: Any = None) -> Array:
    low, high = bounds or STYLES[style]
    if dtype == STRING:
        return as_strings(rng.choice(_WORDS, tuple(shape)))
    if dtype == "bool":
        return np.asarray(rng.random(tuple(shape)) < 0.5)
    if is_integer(dtype):  # never zero by default, as it may be a divisor
        low, high = bounds or (1, 7)
        return np.asarray(rng.integers(int(low), int(high) + 1, tuple(shape)), dtype)
    draw = rng.normal if style.startswith("normal") and not bounds else rng.uniform
    values = draw(low, high, tuple(shape))
    if dtype.startswith("complex"):
        values = values + 1j * draw(low, high, tuple(shape))
    return np.asarray(values).astype(numpy_dtype(dtype))


def _guesses(call: Call, wishes: Wishes) -> Iterator[list[Any]]:
    """Lists of recipe entries, the likeliest first."""
    operands = call.operands
    known = [array.shape for array in wishes.values.values()] + [tuple(s) for s in wishes.shapes.values()]
    known += [] if wishes.like is None else [wishes.like]
    if entries := recipe(call.op)[0]:
        if known and isinstance(entries[0], tuple):
            yield [known[0], *entries[1:]]
        yield entries
    data = next(iter(operands.values()))
    for shape in dict.fromkeys([*known, MATRIX, SQUARES, IMAGE, MATRIX[1:], VOLUME]):
        choices: list[list[Any]] = []
        for name, dtype in operands.items():
            if is_integer(dtype) and name in _AXES:
                choices.append([len(shape) - 1, [len(shape) - 1]])
            elif is_integer(dtype) and dtype != data:
                choices.append([2, [1], [0, 2, 1], list(shape), shape])
            else:
                choices.append([shape, (), shape[-1:]] if choices else [shape])
        yield from map(list, itertools.islice(itertools.product(*choices), _MAX_TRIES))


def _fill(call: Call, entries: Sequence[Any], wishes: Wishes, rng: Any, style: str) -> dict[str, Array]:
    operands: dict[str, Array] = {}
    for (name, dtype), entry in zip(call.operands.items(), entries):
        entry = tuple(wishes.shapes[name]) if name in wishes.shapes else entry
        if name in wishes.values:
            entry = wishes.values[name]
        elif isinstance(entry, tuple):
            first = (1, 1, 1, *next(iter(operands.values())).shape) if operands else ()
            shape = [size if size >= 0 else first[size] for size in entry]
            entry = random_values(rng, dtype, shape, style, wishes.ranges.get(name))
        elif callable(entry):
            entry = entry(rng)
        operands[name] = np.asarray(entry).astype(numpy_dtype(dtype))
    return operands


def is_finite(arrays: Tensors) -> bool:
    # A reserve space may hold anything.
    meant = [a for name, a in arrays.items() if is_inexact(dtype_name(a)) and not name.startswith("reserve_space")]
    return all(np.isfinite(array).all() for array in meant)


def draws(call: Call, wishes: Wishes, rng: Any, count: int) -> list[tuple[str, dict[str, Array]]]:
    """`count` sets of operands that the kernel accepts, each with its style. They give finite results if any do."""
    if unset := call.unset:
        raise UsageError(f"{call.op} has no default for {', '.join(unset)}.", f"Give each as --attr {unset[0]}=VALUE.")
    complaint = None
    for entries in _guesses(call, wishes):
        try:
            tried = [(style, _fill(call, entries, wishes, rng, style)) for style in STYLES]
            styles = [style for style, operands in tried if is_finite(call.run(operands))] or list(STYLES)
        except REJECTIONS as error:
            complaint = complaint or error
            continue
        return [(s, _fill(call, entries, wishes, rng, s)) for s in itertools.islice(itertools.cycle(styles), count)]
    reason = str(getattr(complaint, "message", complaint))
    if set(call.operands) <= set(wishes.values):
        raise UsageError(f"{call.op} rejects these operands: {reason}", "Check their shapes and values, and --attr.")
    raise UsageError(
        f"xrt could not make operands that {call.op} accepts: {reason}",
        f"Give {', '.join(call.operands)} with --inputs, and its attributes with --attr.",
    )
