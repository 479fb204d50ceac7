"""Turn the named arrays of one file into cases: inputs, stored outputs and batches."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from xrt.core.cases import Case, Port, shape_text
from xrt.core.errors import UsageError
from xrt.core.tensors import Array, Tensors, is_float
from xrt.core.wording import listed
from xrt.readers import batches, documents, numerals
from xrt.readers.fit import cast, fit
from xrt.readers.wanted import Wanted, output_key


@dataclass(frozen=True)
class Bundle:
    """Values that belong together, by the names that their file gave them."""

    origin: str
    values: Mapping[str, Any]
    # The names of those that were read from text, which may have rounded them.
    written: frozenset[str] = frozenset()


def _by_position(origin: str, names: list[str], ports: list[Port], notes: list[str]) -> dict[str, str]:
    if sorted(names) != sorted(f"arr_{index}" for index in range(len(ports))):
        return {ports[0].name: "input"} if len(ports) == 1 and "input" in names else {}  # as in tract's io.npz
    if len(ports) > 1:
        notes.append(f"{origin}: its unnamed arrays were read as {listed(p.name for p in ports)}, in that order.")
    return {port.name: f"arr_{index}" for index, port in enumerate(ports)}


def keys_of(bundle: Bundle, wanted: Wanted) -> dict[str, str]:
    """The bundle's name for each port that it has a value for, by the port's key."""
    origin, names, keys = bundle.origin, list(bundle.values), dict[str, str]()
    for name in names:
        if (found := wanted.find(name)) and (other := keys.setdefault(found[0], name)) != name:
            raise UsageError(f"{origin} has both {other} and {name} for {found[1]}.", "Remove or rename one.")
    rest = [name for name in names if name not in keys.values()]
    if wanted.lacks(keys) == wanted.required:
        keys |= _by_position(origin, rest, wanted.required, wanted.notes)
    if "output" in rest and len(wanted.outputs) == 1:
        keys.setdefault(output_key(wanted.outputs[0]), "output")
    if missing := wanted.lacks(keys):
        raise UsageError(
            f"{origin} has no array for {listed(missing)} (it holds {listed(names, 12) or 'nothing'}).",
            "Name each array after a model input, or use --inputs NAME=PATH.",
        )
    wanted.note_unused(origin, [name for name in rest if name not in keys.values()])
    return keys


def _expected(values: Any, port: Port, origin: str) -> Array:
    array = cast(values, port, origin)
    ours = [size for size in port.shape or () if size != 1]
    theirs = [size for size in array.shape if size != 1]
    # Axes of size 1 may be left out, and the first may count the rows of several batches.
    if port.shape is not None and None not in ours[1:] and ours[1:] and theirs[-len(ours[1:]) :] != ours[1:]:
        raise UsageError(
            f"{origin} stores shape {shape_text(array.shape)} for the output {port}.",
            "Store the model's own output under that name. If these are labels, rename them.",
        )
    return array


def _filled(feeds: Tensors, fixed: Tensors, wanted: Wanted) -> Tensors:
    """Every input in the model's order. A --value of one row serves each row of the batch."""
    free = {port.name for port in wanted.inputs if (port.shape or ())[:1] == (None,)}
    rows, given = {len(feeds[name]) for name in free & feeds.keys()}, {**fixed, **feeds}
    for name in free - feeds.keys():
        if len(rows) == 1 and fixed[name].ndim > 1 and len(fixed[name]) == 1:
            given[name] = np.repeat(fixed[name], min(rows), axis=0)
    return {port.name: given[port.name] for port in wanted.inputs}


def cases(bundle: Bundle, wanted: Wanted, fixed: Tensors) -> list[Case]:
    origin, keys = bundle.origin, keys_of(bundle, wanted)

    def value(key: str, port: Port) -> Any:
        raw = bundle.values[keys[key]]
        return documents.to_array(raw, port, origin) if keys[key] in bundle.written else raw

    feeds = {p.name: fit(value(p.name, p), p, origin, wanted.notes) for p in wanted.inputs if p.name in keys}
    stored, slack = {}, {}
    for port in wanted.outputs:
        if (key := output_key(port)) in keys:
            stored[port.name] = _expected(raw := value(key, port), port, origin)
            if keys[key] in bundle.written and is_float(port.dtype):
                slack[port.name] = np.asarray(numerals.rounding(raw))
    return [
        Case(
            name,
            (_filled(part, fixed, wanted),),
            given=True,
            origin=origin,
            stored={key: array[index] for key, array in stored.items()},
            stored_slack={key: array[index] for key, array in slack.items()},
        )
        for name, part, index in batches.calls(origin, feeds, stored, wanted)
    ]
