"""A dilated convolution on an axis of any length, as in a WaveNet."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from xrt.core.tensors import Array
from xrt.formats.onnx.export.mending import Draft, Mending
from xrt.formats.onnx.export.splice import Site
from xrt.sources.tensorflow.frozen import Frozen, Port, as_function, tensors_read
from xrt.workers.stepping import needed_steps

_CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative")
# Longer than the kernels reach.
_LENGTH = 4096


def _sizes(ports: Sequence[Port], shapes: Mapping[str, Any], free: int) -> list[Any]:
    return [tf.constant([size or free for size in shapes[port.name]], port.dtype) for port in ports]


def _margins(draft: Draft, spread: Site, gather: Site, rates: Array) -> Array | None:
    """The padding that is not cropped again, if it is the same for every remainder of the length."""
    wanted, steps = [spread.step.inputs[2], gather.step.inputs[2]], draft.frozen.steps
    shapes = {step.outputs[0]: draft.spec(step.inputs[0]).shape for step in steps if step.op == "Shape"}
    part = needed_steps(steps, shapes, wanted)
    read = {*tensors_read(part), *wanted} - {*draft.frozen.constants, *(name for step in part for name in step.outputs)}
    if not read or not read <= shapes.keys() or any(shapes[name].rank is None for name in read):
        return None  # with no free size, tf2onnx finds the convolution itself
    ports = [Port.of(name, draft.spec(name)) for name in sorted(read)]
    run = as_function(Frozen(part, draft.frozen.constants, ports), wanted)
    found = np.unique([np.subtract(*run(*_sizes(ports, shapes, _LENGTH + n))) for n in range(rates.max())], axis=0)
    return found[0] if len(found) == 1 and found.min() >= 0 else None


def _is_plain(conv: Site, chain: Sequence[Site | None]) -> bool:
    reads = list(tensors_read(conv.draft.frozen.steps))
    alone = all(reads.count(site.step.outputs[0]) == 1 for site in chain if site)
    return alone and conv.attr("padding") == "VALID" and {*conv.attr("strides"), *conv.attr("dilations")} == {1}


def _mend(draft: Draft, gather: Site) -> bool:
    # A convolution over one axis is one over two, between an ExpandDims and a Squeeze.
    squeeze = gather.source(0, "Squeeze")
    conv = (squeeze or gather).source(0, *_CONVOLUTIONS)
    widen = conv and conv.source(0, "ExpandDims")
    spread = conv and (widen or conv).source(0, "SpaceToBatchND")
    if not (conv and spread) or bool(widen) != bool(squeeze) or (rates := spread.value(1)) is None:
        return False
    if (
        not _is_plain(conv, (spread, widen, conv, squeeze))
        or (margins := _margins(draft, spread, gather, rates)) is None
    ):
        return False
    rest = (1, spread.shape().rank - 1 - len(rates))
    dilations = np.pad(rates, rest, constant_values=1)
    if widen and (axis := widen.value(1)) is not None:
        dilations = np.insert(dilations, axis % (len(dilations) + 1), 1)
    conv.step.attrs["dilations"].list.i[:] = dilations.tolist()
    draft.frozen.constants[pads := f"{spread.step.name}/margins"] = np.pad(margins, (rest, (0, 0)))
    spread.step.op, spread.step.inputs[1:] = "Pad", [pads]
    del spread.step.attrs["Tblock_shape"]
    gather.step.op, gather.step.inputs[1:], gather.step.attrs = "Identity", [], {"T": gather.step.attrs["T"]}
    return True


def _rewrite(draft: Draft) -> bool:
    found = [Site(draft, step) for step in draft.frozen.steps if step.op == "BatchToSpaceND"]
    if mended := [site for site in found if _mend(draft, site)]:
        draft.forget_shapes()
    return bool(mended)


MENDING = Mending(
    "dilation",
    "TensorFlow dilates a convolution by moving steps into the batch, with pads that tract cannot work out for a free "
    "length. It is written as one Conv.",
    _rewrite,
    since=1,
)
