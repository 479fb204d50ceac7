"""Give an earlier conversion new weights, where nothing else has changed.

The converter never sees large weights. It does see small ones, so each that has changed must be found in the earlier
result with its values intact. One that was folded into something else means converting again.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import itertools
from collections import Counter, deque
from collections.abc import Iterator

import numpy as np

from xrt.core.errors import Stopped
from xrt.core.tensors import Array, Tensors
from xrt.formats.onnx.export.mending import Converted
from xrt.formats.onnx.export.weights import constant_steps
from xrt.sources.tensorflow.frozen import Frozen, tensors_read
from xrt.sources.tensorflow.steps import TfSteps
from xrt.workers.stepping import StepOptions

# A model's loops are converted apart from it, so one export can make several.
_KEPT = 8
_MAX_BYTES, _MAX_RANK, _SETTING = 2**26, 5, 8


@dataclasses.dataclass(frozen=True)
class Job:
    """All that a conversion depends on. `settings` are its opset and mendings."""

    frozen: Frozen
    apart: set[str]
    settings: object

    @property
    def seen(self) -> dict[str, Array]:
        return {name: value for name, value in self.frozen.constants.items() if name not in self.apart}

    @property
    def form(self) -> tuple[object, ...]:
        frozen = self.frozen
        arrays = {**frozen.constants, **{state.input: state.initial for state in frozen.states}}
        tables = {name: [(part.dtype, part.tolist()) for part in table] for name, table in frozen.tables.items()}
        types = {name: (value.dtype, value.shape) for name, value in arrays.items()}
        return self.settings, self.apart, types, frozen.inputs, frozen.outputs, frozen.ends, frozen.steps, tables


@dataclasses.dataclass(frozen=True)
class _Earlier:
    """It holds no large weight. `fed` gives the source's name for each."""

    form: tuple[object, ...]
    seen: Tensors
    result: Converted
    fed: dict[str, str]


_earlier: deque[_Earlier] = deque(maxlen=_KEPT)


def _copied(converted: Converted, constants: dict[str, Array]) -> Converted:
    return Converted(copy.deepcopy(converted.model), constants, [], set(converted.applied), converted.token)


def remember(job: Job, converted: Converted, fed: dict[str, str]) -> None:
    if not (converted.blockers or job.frozen.handles) and sum(each.nbytes for each in job.seen.values()) <= _MAX_BYTES:
        small = {name: value for name, value in converted.constants.items() if name not in fed}
        _earlier.appendleft(_Earlier(job.form, job.seen, _copied(converted, small), fed))


def recall(job: Job) -> Converted | None:
    form = job.form if _earlier else None
    for earlier in _earlier:
        if earlier.form == form and (replaced := _replacements(earlier, job)) is not None:
            large = {name: job.frozen.constants[own] for name, own in earlier.fed.items()}
            return _copied(earlier.result, {**earlier.result.constants, **replaced, **large})
    return None


def _same(one: Array, other: Array) -> bool:
    return bool(np.array_equal(one, other)) if one.dtype == object else one.tobytes() == other.tobytes()


def _is_trained(value: Array) -> bool:
    """The converter has rules for zeros, ones and halves, and makes such constants itself."""
    if value.dtype.kind != "f" or value.ndim > _MAX_RANK or not np.isfinite(value).all():
        return False
    with np.errstate(over="ignore"):
        return bool((value.size == 1 or value.min() < value.max()) and (value != value.astype(np.float16)).any())


def _replacements(earlier: _Earlier, job: Job) -> dict[str, Array] | None:
    """New values for the result's small constants, or None if the converter might now do anything else."""
    changed = {name for name, value in job.seen.items() if not _same(value, earlier.seen[name])}
    # A mending's rearranged weights are no variables, but nor are they as small as an op's settings.
    if not changed or any(job.frozen.constants[name].size <= _SETTING for name in changed - job.frozen.variables):
        return None if changed else {}
    # The converter folds constant arithmetic, such as a batch norm's, so what counts is what the other ops read.
    steps = constant_steps(job.frozen, known := set(job.seen))
    folded = set(map(id, steps))
    readers = Counter([*tensors_read([step for step in job.frozen.steps if id(step) not in folded]), *job.frozen.ends])
    names = [name for name in readers if name in known]
    old, new = (_computed(Frozen(steps, dict(seen)), names) for seen in (earlier.seen, job.seen))
    return _traced(old, new, readers, earlier.result.constants) if len(old) == len(new) == len(names) else None


def _computed(constants: Frozen, names: list[str]) -> Tensors:
    """Without any that is no tensor, or that a kernel refuses."""
    with contextlib.suppress(Stopped, *TfSteps.refusals):
        found = TfSteps(constants, StepOptions()).run({}, names)
        return {name: value for name, value in found.items() if value is not None}
    return {}


def _traced(old: Tensors, new: Tensors, readers: Counter[str], held: Tensors) -> dict[str, Array] | None:
    ours, theirs = _by_values(old), _by_values(held)
    replaced = {}
    for name in (name for name in old if not _same(old[name], new[name])):
        if old[name].shape != new[name].shape or not (_is_trained(old[name]) and _is_trained(new[name])):
            return None
        key = _values(old[name])
        if readers[name] > 1 or len(ours[key]) > 1 or len(theirs.get(key, ())) != 1:
            return None
        stored = held[theirs[key][0]]
        ways = {b.tobytes(): b for a, b in zip(_layouts(old[name]), _layouts(new[name])) if _same(a, stored)}
        if len(ways) != 1:
            return None
        replaced[theirs[key][0]] = ways.popitem()[1].reshape(stored.shape)
    return replaced


def _values(array: Array) -> bytes:
    return np.sort(array, None).tobytes()


def _by_values(arrays: Tensors) -> dict[bytes, list[str]]:
    found: dict[bytes, list[str]] = {}
    for name, array in arrays.items():
        if array.dtype.kind == "f":
            found.setdefault(_values(array), []).append(name)
    return found


def _layouts(array: Array) -> Iterator[Array]:
    return map(array.squeeze().transpose, itertools.permutations(range(array.squeeze().ndim)))
