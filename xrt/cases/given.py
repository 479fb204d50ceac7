"""The user's own cases: raw rows for a model that was cut, and long recordings for one with a state."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from xrt.core.cases import Case, Port
from xrt.core.errors import Stopped, UsageError
from xrt.core.tensors import Array, Tensors, numpy_dtype
from xrt.core.wording import counted, gist, listed
from xrt.readers.files import Given
from xrt.sources.subject import Subject

# Reads the user's files for these inputs, with these values for any that they leave out.
Reader = Callable[[Sequence[Port], Tensors], Given]


def _through_the_front(source: Subject, front: Subject, read: Reader) -> Given:
    made = {port.name for port in front.outputs}
    raw = {port.name: port for port in (*front.inputs, *source.inputs) if port.name not in made}
    given = read(list(raw.values()), {})
    with front.reference() as runner:
        for index, case in enumerate(given.cases):
            try:
                found = {
                    **case.feeds,
                    **runner.once({port.name: case.feeds[port.name] for port in front.inputs}, [*made]),
                }
            except Stopped as stop:
                if stop.blameless:
                    raise
                raise UsageError(
                    f"The model itself rejects {case.name}: {gist(stop.message)}.", "Check its values."
                ) from stop
            given.cases[index] = dataclasses.replace(case, calls=({p.name: found[p.name] for p in source.inputs},))
    given.notes.append(
        f"Your rows are for {listed(p.name for p in front.inputs)}, so the part before the cut ran on them."
    )
    return given


def _first_state(source: Subject) -> dict[str, Array]:
    """One row of zeros, and none along an axis that grows."""
    ports = [port for port in source.inputs if port.name in source.carry.values() and port.shape is not None]
    return {
        p.name: np.zeros([size or int(i == 0) for i, size in enumerate(p.shape or ())], numpy_dtype(p.dtype))
        for p in ports
    }


def _time_axis(port: Port) -> int | None:
    return None if not port.shape else min(1, len(port.shape) - 1)


def _freed(port: Port, axis: int) -> Port:
    return dataclasses.replace(port, shape=tuple(None if i == axis else n for i, n in enumerate(port.shape or ())))


def _chunked(case: Case, sizes: Mapping[str, int], axes: Mapping[str, int]) -> tuple[Case, str]:
    lengths = {name: divmod(case.feeds[name].shape[axes[name]], size) for name, size in sizes.items()}
    counts, left = {count for count, _ in lengths.values()}, max(left for _, left in lengths.values())
    if len(counts) > 1 or 0 in counts:
        hint = "Give each input a length of the same number of chunks."
        raise UsageError(f"{case.name} cannot be cut into chunks of {listed(sizes.values())}.", hint)
    calls = tuple(
        {
            **case.feeds,
            **{n: np.take(case.feeds[n], range(at * size, (at + 1) * size), axes[n]) for n, size in sizes.items()},
        }
        for at in range(max(counts))
    )
    rest = f"; its last {counted(left, 'frame')} fill no chunk, and were left out" * bool(left)
    note = f"{case.name} was fed through the state in {counted(len(calls), 'call')}{rest}."
    return Case(case.name, calls, given=True), note


def _in_chunks(source: Subject, read: Reader, chunk: int | None) -> Given:
    """Each recording becomes consecutive calls, of the model's own length or of `chunk` frames."""
    axes = {
        p.name: axis
        for p in source.inputs
        if p.name not in source.carry.values() and (axis := _time_axis(p)) is not None
    }
    ports = [_freed(port, axes[port.name]) if port.name in axes else port for port in source.inputs]
    sizes = {p.name: size for p in source.inputs if p.name in axes and (size := (p.shape or ())[axes[p.name]] or chunk)}
    given = read(ports, _first_state(source))
    for index, case in enumerate(given.cases):
        long = {name: size for name, size in sizes.items() if case.feeds[name].shape[axes[name]] != size}
        if long:
            given.cases[index], note = _chunked(case, long, axes)
            given.notes.append(note)
    return given


def _as_one_stream(given: Given) -> Given:
    """The batches of one file are consecutive calls too, beside being cases of their own."""
    by_file: dict[str, list[Case]] = {}
    for case in given.cases:
        by_file.setdefault(case.origin, []).append(case)
    for origin, cases in by_file.items():
        if origin and len(cases) > 1 and len({tuple(a.shape for a in c.feeds.values()) for c in cases}) == 1:
            given.cases.append(Case(f"{origin}, row after row", tuple(case.feeds for case in cases), given=True))
    return given


def read_given(source: Subject, read: Reader) -> Given:
    """Data that does not fit the model as it is may fit it in one of those two ways."""
    chunk, stateful = source.session.options.chunk, bool(source.states or source.carry)
    if chunk and not stateful:
        raise UsageError("--chunk feeds a state, and this model has none.", "Name it with --state OUTPUT=INPUT.")
    if chunk:
        return _in_chunks(source, read, chunk)
    try:
        given = read(source.inputs, _first_state(source))
    except UsageError as error:
        if source.front:
            return _through_the_front(source, source.front, read)
        try:
            if stateful:
                return _in_chunks(source, read, None)
        except UsageError:
            pass
        raise error
    return _as_one_stream(given) if stateful else given
