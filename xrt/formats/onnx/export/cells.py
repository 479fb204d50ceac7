"""Tell whether a loop's body is ONNX's LSTM, GRU or RNN cell, which runtimes run far faster than a Scan.

Keras has a dozen spellings of these cells, so the body is recognised by what it computes. Its ops are all analytic,
and two analytic functions that agree on random operands and random weights are the same function.
"""

from __future__ import annotations

import dataclasses
import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from xrt.core.tensors import Array
from xrt.formats.onnx.export.direct import onnx_node
from xrt.sources.tensorflow.frozen import Frozen, as_function

_ANALYTIC = {"MatMul", "BiasAdd", "Add", "AddV2", "Sub", "Mul", "Sigmoid", "Tanh"}
_ANALYTIC |= {"Identity", "Split", "SplitV", "StridedSlice", "Squeeze", "Unpack", "Reshape"}
# Where ONNX's gates are among Keras's: i, o, f, c against i, f, c, o for the LSTM.
_GATES = {"RNN": [0], "GRU": [0, 1, 2], "LSTM": [0, 3, 1, 2]}
# Rounding moves the probe's results by about 1e-7, and another formula by about 0.1.
_SAME = 1e-5


@dataclass(frozen=True)
class Cell:
    """Weights in Keras's layout. `bias` has a row for the input and one for the state."""

    op: str
    kernel: Array
    recurrent: Array
    bias: Array
    reset_after: bool

    def step(self, x: Array, states: list[Array]) -> list[Array]:
        h, gates = states[0], len(_GATES[self.op])
        given = np.split(x @ self.kernel + self.bias[0], gates, 1)
        kept = np.split(h @ self.recurrent + self.bias[1], gates, 1)
        sums = [a + b for a, b in zip(given, kept)]
        opened = [1 / (1 + np.exp(-total)) for total in sums]
        if self.op == "RNN":
            return [np.tanh(sums[0])]
        if self.op == "LSTM":
            c = opened[1] * states[1] + opened[0] * np.tanh(sums[2])
            return [opened[3] * np.tanh(c), c]
        reset = opened[1] * kept[2] if self.reset_after else (opened[1] * h) @ np.split(self.recurrent, 3, 1)[2]
        return [opened[0] * h + (1 - opened[0]) * np.tanh(given[2] + reset)]

    def write(self, sequence: Any, states: list[Any]) -> tuple[Any, list[Any]]:
        """Every step's output, and the final states."""
        order, units = _GATES[self.op], len(self.recurrent)

        def arranged(weight: Array) -> Array:
            return np.concatenate([np.split(weight, len(order), -1)[gate] for gate in order], -1)

        weights = [arranged(self.kernel).T[None], arranged(self.recurrent).T[None], arranged(self.bias).reshape(1, -1)]
        initial = [tf.expand_dims(state, 0) for state in states]  # without one, tract aborts on a symbolic batch
        operands = [sequence, *map(tf.constant, weights), None, *initial]
        length, batch = sequence.shape[:2]
        specs = [tf.TensorSpec([length, 1, batch, units])] + [tf.TensorSpec([1, batch, units])] * len(states)
        extra = {"linear_before_reset": int(self.reset_after)} if self.op == "GRU" else {}
        every, *finals = onnx_node(self.op, operands, specs, hidden_size=units, **extra)
        return tf.squeeze(every, 1), [tf.squeeze(final, 0) for final in finals]


def _readings(weights: dict[str, Array], features: int, units: int, states: int) -> list[Cell]:
    """Each cell that has exactly these weights, in an order that depends only on their shapes."""
    found = []
    for op, names in itertools.product(["LSTM"] if states == 2 else ["GRU", "RNN"], itertools.permutations(weights)):
        width = units * len(_GATES[op])
        kernel, recurrent, *rest = (weights[name] for name in names)
        bias = rest[0] if rest else np.zeros(width, np.float32)
        fits = (kernel.shape, recurrent.shape) == ((features, width), (units, width))
        if fits and bias.shape in ((width,), (2, width)):
            bias = np.stack([bias, np.zeros_like(bias)]) if bias.ndim == 1 else bias
            found += [Cell(op, kernel, recurrent, bias, after) for after in (True, False)]
    return found


def _sizes(body: Frozen) -> list[int] | None:
    """A batch that fits, then the widths of one or two equal states and of the item."""
    shapes = [port.shape or [] for port in body.inputs if port.dtype == "float32"]
    sizes = [shape[1] for shape in shapes if len(shape) == 2 and shape[1]]
    if len(sizes) != len(body.inputs) or len(sizes) not in (2, 3) or len(set(sizes[:-1])) > 1:
        return None
    return [next((shape[0] for shape in shapes if shape[0]), 3), *sizes]


def _weights(body: Frozen) -> dict[str, Array] | None:
    floats = {name: value for name, value in body.constants.items() if value.dtype.kind == "f"}
    weights = {name: value for name, value in floats.items() if value.ndim}
    plain = all(value.ndim or value == 1 for value in floats.values()) and {s.op for s in body.steps} <= _ANALYTIC
    return weights if plain and len(weights) in (2, 3) else None


def recognise(body: Frozen) -> Cell | None:
    """`body` maps the states and one item to the new states."""
    sizes, weights = _sizes(body), _weights(body)
    if not (sizes and weights):
        return None
    batch, *sizes = sizes
    layout = sizes[-1], sizes[0], len(sizes) - 1
    if not (cells := _readings(weights, *layout)):
        return None
    rng = np.random.default_rng(0)
    drawn = {name: rng.standard_normal(w.shape, np.float32) / len(w) ** 0.5 / 2 for name, w in weights.items()}
    *states, x = operands = [rng.standard_normal((batch, width), np.float32) for width in sizes]
    probe = dataclasses.replace(body, constants={**body.constants, **drawn}, variables=set(drawn))
    try:
        with tf.device("/cpu:0"):
            results = as_function(probe, [port.name for port in body.outputs])(*map(tf.constant, operands))
    except (tf.errors.OpError, ValueError):
        return None
    for cell, trial in zip(cells, _readings(drawn, *layout)):
        pairs = zip(trial.step(x, states), results)
        if all(ours.shape == theirs.shape and np.abs(ours - theirs.numpy()).max() < _SAME for ours, theirs in pairs):
            return cell
    return None
