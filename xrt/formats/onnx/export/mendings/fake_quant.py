"""The FakeQuant ops of quantisation-aware training."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from xrt.formats.onnx.export import direct, weights
from xrt.formats.onnx.export.mending import Draft, Mending
from xrt.formats.onnx.export.splice import Site, substitute, trace
from xrt.workers.stepping import Step

_OPS = ("FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")


@dataclasses.dataclass(frozen=True)
class _Grid:
    first: int
    last: int
    scale: Any
    zero: Any


def _grid(site: Site, low: Any, high: Any) -> _Grid:
    """TensorFlow moves the range until zero is on a level."""
    first, last = int(site.attr("narrow_range")), 2 ** site.attr("num_bits") - 1
    scale = (np.float32(high) - np.float32(low)) / np.float32(last - first)
    with np.errstate(all="ignore"):
        return _Grid(first, last, scale, np.clip(np.floor(first - np.float32(low) / scale + 0.5), first, last))


def _read(levels: Any, grid: _Grid) -> Any:
    operands = [levels, tf.constant(grid.scale), tf.constant(np.uint8(grid.zero))]
    axis = {"axis": levels.shape.rank - 1} if np.ndim(grid.scale) else {}
    return direct.onnx_node("DequantizeLinear", operands, [tf.TensorSpec(levels.shape)], **axis)[0]


def _activation(x: Any, grid: _Grid) -> Any:
    if (grid.first, grid.last) != (0, 255):
        x = tf.clip_by_value(x, *(np.float32((end - grid.zero) * grid.scale) for end in (grid.first, grid.last)))
    operands = [x, tf.constant(grid.scale), tf.constant(np.uint8(grid.zero))]
    return _read(direct.onnx_node("QuantizeLinear", operands, [tf.TensorSpec(x.shape, tf.uint8)])[0], grid)


def _weight(site: Site, operands: list[Any], grid: _Grid) -> Any:
    """TensorFlow rounds it itself, so that ties fall as in the source."""
    attrs = {key: site.attr(key) for key in ("min", "max", "num_bits", "narrow_range") if key in site.step.attrs}
    rounded = getattr(tf.raw_ops, site.step.op)(**dict(zip(("inputs", "min", "max"), operands)), **attrs).numpy()
    levels = np.rint(rounded / grid.scale + grid.zero).astype(np.uint8)
    return lambda: _read(tf.constant(levels), grid)


def _found(draft: Draft) -> list[tuple[list[Step], Step]]:
    return [(steps, step) for steps, step in draft.find(*_OPS) if Site(draft, step).attr("num_bits") <= 8]


def _rewrite(draft: Draft) -> bool:
    found, parts = _found(draft), {}
    values = weights.values_of(draft.frozen, [name for _, step in found for name in step.inputs]) if found else {}
    for _, step in found:
        site, (x, *ends) = Site(draft, step), [values.get(name) for name in step.inputs]
        if any(end is None for end in ends):
            continue
        grid = _grid(site, *(ends or (site.attr("min"), site.attr("max"))))
        if x is not None and np.all(grid.scale > 0):
            parts[id(step)] = trace(draft, step, _weight(site, [x, *ends], grid), [], step.outputs)
        elif not np.ndim(grid.scale) and grid.scale > 0:
            parts[id(step)] = trace(
                draft, step, lambda x, grid=grid: _activation(x, grid), step.inputs[:1], step.outputs
            )
    substitute([steps for steps, _ in found], parts)
    return bool(parts)


MENDING = Mending(
    "fake-quant",
    "tf2onnx folds a fake-quantised weight into floats, which onnxruntime then quantises again on another grid, and "
    "takes only the full range of 8 bits. Weights stay integers behind a DequantizeLinear, on TensorFlow's own grid.",
    before=_rewrite,
    since=13,
)
