"""Turn the named arrays of one file into cases: inputs, stored outputs and batches."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from xrt.core.cases import Case, Port, shape_text
from xrt.core.errors import UsageError
from xrt.core.tensors import Array, Tensors, is_float
from xrt.core.wording import listed
from xrt.readers import batches, documents, numerals
from xrt.readers.fit import cast, fit, is_stack
from xrt.readers.wanted import Wanted, output_key


@dataclass(frozen=True)
class Bundle:
    """Values that belong together, by the names that their file gave them."""

    origin: str
    values: Mapping[str, Any]
    # The names of those that were read from text, which may have rounded them.
    written: frozenset[str] = frozenset()


def keys_of(bundle: Bundle, wanted: Wanted) -> dict[str, str]:
    """The bundle's name for each port that it has a value for, by the port's key."""
    names, keys = list(bundle.values), dict[str, str]()
    for name in names:
        if found := wanted.find(name):
            if found[0] in keys:
                message = f"{bundle.origin} has both {keys[found[0]]} and {name} for {found[1]}."
                raise UsageError(message, "Remove or rename one.")
            keys[found[0]] = name
    rest = [name for name in names if name not in keys.values()]
    missing = [port for port in wanted.required if port.name not in keys]
    if missing and len(missing) == len(wanted.required):
        if sorted(rest) == sorted(f"arr_{index}" for index in range(len(missing))):
            keys |= {port.name: f"arr_{index}" for index, port in enumerate(missing)}
            if len(missing) > 1:
                order = listed(port.name for port in missing)
                wanted.notes.append(f"{bundle.origin}: its unnamed arrays were read as {order}, in that order.")
        elif len(missing) == 1 and "input" in rest:  # the name in tract's own io.npz files
            keys[missing[0].name] = "input"
    if "output" in rest and len(wanted.outputs) == 1:
        keys.setdefault(output_key(wanted.outputs[0]), "output")
    if missing := [port for port in wanted.required if port.name not in keys]:
        raise UsageError(
            f"{bundle.origin} has no array for {listed(missing)} (it holds {listed(names, 12) or 'nothing'}).",
            "Name each array after a model input, or use --inputs NAME=PATH.",
        )
    if unused := [name for name in names if name not in keys.values()]:
        wanted.notes.append(f"{bundle.origin}: no input or output of the model takes {listed(unused, 6)}.")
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


def _parts(origin: str, feeds: Tensors, stored: Tensors, wanted: Wanted) -> Iterator[tuple[str, Tensors, Any]]:
    """The name, feeds and index into the stored outputs of each call."""
    ports = [port for port in wanted.inputs if port.name in feeds]
    stacked = [port.name for port in ports if is_stack(port, feeds[port.name])]
    split = stacked or [port.name for port in ports if batches.is_batched(port, feeds[port.name])]
    counts = {name: len(feeds[name]) for name in split}
    indices: list[Any] | None = list(range(counts[stacked[0]])) if stacked else batches.spans(feeds, stored, ports)
    if indices is None and not batches.fixed_size(feeds, ports):
        yield origin, feeds, ...
        return
    if len(stacked) == 1 or len(set(counts.values())) == 1:
        if indices == [0]:
            yield origin, {name: a[0, ...] if name in split else a for name, a in feeds.items()}, ...
            return
        counts |= {f"the output {name}": len(array) if array.ndim else 1 for name, array in stored.items()}
    if indices is None or len(set(counts.values())) > 1:
        rows = listed(f"{count} of {name}" for name, count in counts.items())
        raise UsageError(f"{origin} cannot be split into batches: its rows are {rows}.", "Give each the same number.")
    wanted.notes.append(f"{origin}: its {counts[split[0]]:,} rows were run in {len(indices):,} batches.")
    for index in indices:
        span = index if isinstance(index, slice) else slice(index, index + 1)
        rows = f"row {span.stop}" if span.stop - span.start == 1 else f"rows {span.start + 1}-{span.stop}"
        part = {name: array[index, ...] if name in split else array for name, array in feeds.items()}
        if odd := next((port for port in ports if not port.accepts(part[port.name].shape)), None):
            shape = shape_text(feeds[odd.name].shape)
            raise UsageError(f"{origin} gives shape {shape} for {odd}.", "Reshape it to the input's shape.")
        yield f"{origin} {rows}", part, (index, ...)


def _filled(feeds: Tensors, fixed: Tensors, wanted: Wanted) -> Tensors:
    """Every input in the model's order. A --value of one row serves each row of the batch."""
    rows = {len(feeds[p.name]) for p in wanted.inputs if p.name in feeds and (p.shape or ())[:1] == (None,)}
    whole = {}
    for port in wanted.inputs:
        array = feeds[port.name] if port.name in feeds else fixed[port.name]
        if port.name not in feeds and len(rows) == 1 and array.ndim > 1 and (port.shape or ())[:1] == (None,):
            array = np.repeat(array, min(rows), axis=0) if len(array) == 1 else array
        whole[port.name] = array
    return whole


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
            stored={key: array[index] for key, array in stored.items()},
            stored_slack={key: array[index] for key, array in slack.items()},
        )
        for name, part, index in _parts(origin, feeds, stored, wanted)
    ]
