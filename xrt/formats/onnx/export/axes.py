"""Name each free axis once, across inputs and outputs, so that a runtime knows which sizes are the same."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection

import numpy as np
import onnx
from onnx import helper, numpy_helper

from xrt.core.errors import Stopped
from xrt.core.tensors import STRING, numpy_dtype
from xrt.formats.onnx.export.mending import Converted
from xrt.sources.tensorflow.frozen import Frozen, tensors_read
from xrt.sources.tensorflow.steps import TfSteps
from xrt.workers.stepping import Step, StepOptions, needed_steps

Axis = tuple[str, int]
# The usual size of a batch and of another axis, and a second. None broadcasts, and the usual strides divide the latter.
_SIZES = {True: (2, 3), False: (32, 64)}
# Constants up to this size may be shapes. Up to this many axes of a group are each tried alone too.
_SMALL, _MOST_TRIED = 64, 8


def _refusing(frozen: Frozen, changed: Collection[Axis]) -> Step | None:
    """The step that refuses zeros with these axes at their second size."""
    feeds = {state.input: state.initial for state in frozen.states}
    for port in frozen.inputs:
        shape = [size or _SIZES[i == 0][(port.name, i) in changed] for i, size in enumerate(port.shape or ())]
        feeds[port.name] = np.full(shape, b"" if port.dtype == STRING else 0, numpy_dtype(port.dtype))
    stepper, done = TfSteps(frozen, StepOptions()), set()
    stepper.watcher = lambda step, *_: done.add(step.name)
    try:
        stepper.run(feeds, frozen.ends)
    except (Stopped, *stepper.refusals):
        return next(
            (step for step in needed_steps(frozen.steps, feeds, frozen.ends) if step.name not in done), frozen.steps[-1]
        )
    return None


def _group(frozen: Frozen, axis: Axis, others: list[Axis]) -> list[Axis]:
    """The axes that must change with this one: those of the inputs that meet where the source refuses."""
    group = [axis]
    while step := _refusing(frozen, group):
        read = set(tensors_read([*needed_steps(frozen.steps, (), step.inputs), step]))
        if not (met := [other for other in others if other[0] in read and other not in group]):
            return [axis]
        group += met
    return [each for each in group if each == axis or len(group) > _MOST_TRIED or _refusing(frozen, [each])]


def _alike(first: Axis, rest: list[Axis]) -> list[Axis]:
    alike = [other for other in rest if other[0] != first[0] and (other[1] == 0) == (first[1] == 0)]
    # Two axes of one input may both be free, as an image's are.
    return [other for other in alike if other[1] == first[1] or (other[0], first[1]) not in alike]


def _groups(frozen: Frozen) -> list[list[Axis]]:
    free = [(port.name, i) for port in frozen.inputs for i, size in enumerate(port.shape or ()) if size is None]
    groups, unknown = [], len({name for name, _ in free}) < 2 or _refusing(frozen, ())
    while free:
        first, *rest = free
        alike = _alike(first, rest)
        groups.append(_group(frozen, first, alike) if alike and not unknown else [first])
        free = [axis for axis in rest if axis not in groups[-1]]
    return groups


def _names(frozen: Frozen) -> dict[Axis, str]:
    ranks, names = {port.name: len(port.shape or ()) for port in frozen.inputs}, dict[Axis, str]()
    for group in _groups(frozen):
        port, axis = group[0]
        usual = {(4, 1): "height", (4, 2): "width"}.get((ranks[port], axis), "time" if axis else "batch")
        word = re.sub(r"\W+", "_", port.removesuffix(":0"), flags=re.A).strip("_0123456789")
        options = itertools.chain([usual, f"{word}_{usual}"], (f"{usual}_{number}" for number in itertools.count(2)))
        names |= dict.fromkeys(group, next(name for name in options if name not in names.values() and name[0] != "_"))
    return names


def name_axes(converted: Converted, frozen: Frozen) -> None:
    """An output's axis takes a name only where ONNX's own inference shows it to be that axis."""
    graph, names = converted.model.graph, _names(frozen)
    for value in graph.input:
        for index, dim in enumerate(value.type.tensor_type.shape.dim):
            if (value.name, index) in names and not dim.dim_value:
                dim.dim_param = names[value.name, index]
    light = onnx.ModelProto()
    light.CopyFrom(converted.model)
    del light.graph.value_info[:]
    for name, array in converted.constants.items():
        if array.size <= _SMALL:
            light.graph.initializer.append(numpy_helper.from_array(array, name))
        else:
            light.graph.input.append(
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            )
    for value in light.graph.output:
        value.type.tensor_type.ClearField("shape")
    for value, inferred in zip(graph.output, onnx.shape_inference.infer_shapes(light, data_prop=True).graph.output):
        for dim, found in zip(value.type.tensor_type.shape.dim, inferred.type.tensor_type.shape.dim):
            if found.dim_param in names.values() and not dim.dim_value:
                dim.dim_param = found.dim_param
