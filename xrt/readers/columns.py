"""Match a table's columns to the model's inputs and outputs."""

import itertools
import json
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from xrt.core.cases import Port
from xrt.core.errors import UsageError
from xrt.core.tensors import STRING, Array, as_strings, is_float
from xrt.core.wording import counted, listed
from xrt.readers import numerals
from xrt.readers.wanted import Wanted

_NUMBERED = re.compile(r"(.+?)[\s_.:-]*\[?(\d{1,9})\]?")
_BESIDE_FEATURES = re.compile(r"|unnamed: \d+|#|id|index|row|name|label|target|class|y", re.I)


@dataclass(frozen=True)
class Table:
    """`names` is None if there is no header. `places` say where each row is in the file."""

    origin: str
    names: Sequence[str] | None
    rows: Sequence[Sequence[str]]
    places: Sequence[str]

    def column(self, index: int) -> list[str]:
        return [row[index] for row in self.rows]

    def label(self, index: int) -> str:
        return (self.names[index] if self.names else "") or str(index + 1)


def claim(name: str, wanted: Wanted) -> tuple[str, Port, int | None] | None:
    """The key and port that a column is for, and its number if it is one of several: x_0, x_1."""
    if found := wanted.find(name):
        return *found, None
    if (match := _NUMBERED.fullmatch(name.strip())) and (found := wanted.find(match[1])):
        return *found, int(match[2])
    return None


def row_shape(port: Port) -> tuple[int | None, ...] | None:
    """The shape of one row of a table: all of the port's, unless it starts with a batch axis."""
    if not port.shape:
        return port.shape
    return port.shape[1:] if port.shape[0] in (None, 1) or len(port.shape) > 1 else port.shape


def row_width(port: Port) -> int | None:
    shape = row_shape(port)
    return None if shape is None or None in shape else math.prod(size for size in shape if size is not None)


def _named(table: Table, wanted: Wanted) -> dict[str, tuple[Port, list[int]]]:
    claims: dict[str, tuple[Port, dict[int | None, int]]] = {}
    for index, name in enumerate(table.names or ()):
        if found := claim(name, wanted):
            key, port, number = found
            numbers = claims.setdefault(key, (port, {}))[1]
            if number in numbers:
                raise UsageError(f"{table.origin} has two columns for {name}.", "Remove or rename one.")
            numbers[number] = index
    chosen = {}
    for key, (port, numbers) in claims.items():
        order = sorted(number for number in numbers if number is not None)
        if None in numbers and (not order or row_width(port) == 1):
            chosen[key] = port, [numbers[None]]
        elif None in numbers or order != list(range(order[0], order[0] + len(order))):
            raise UsageError(
                f"{table.origin} has the columns {listed(map(table.label, numbers.values()), 6)} for {port}.",
                f"Number them with no gap, as {port.name}_0, {port.name}_1 and so on.",
            )
        else:
            chosen[key] = port, [numbers[number] for number in order]
    return chosen


def _features(table: Table, port: Port, free: list[int]) -> list[int]:
    """The columns of a model's only input, when none is named after it."""
    width, names = row_width(port), table.names
    if names is None:
        return free
    # Only a row index is dropped when the count is right already, or when it is not known.
    kept = [index for index in free if index or not re.fullmatch(r"|unnamed: 0", names[0], re.I)]
    if width is None or len(kept) == width:
        return kept
    kept = [index for index in kept if not _BESIDE_FEATURES.fullmatch(names[index])]
    if len(kept) != width and port.dtype != STRING:
        kept = [index for index in kept if any(map(numerals.is_number, table.column(index)))]
    return kept if len(kept) == width else free


def _lists(table: Table, index: int) -> list[object]:
    values = []
    for cell, place in zip(table.column(index), table.places):
        try:
            values.append(json.loads(cell))
        except (ValueError, RecursionError):
            message = f"{table.origin}, {place}, holds {cell[:40]!r}, which is no list of numbers."
            raise UsageError(message, "Write it as [1.5, 2.5].") from None
    return values


def _numbers(table: Table, port: Port, indices: list[int], mark: str | None) -> Array:
    def column(index: int) -> Array:
        place = f"column {table.label(index)},"
        return numerals.parse(
            table.column(index), port.dtype, mark, lambda row: f"{table.origin}, {table.places[row]}, {place}"
        )

    columns = [column(index) for index in indices]
    array = np.stack(columns, axis=1)
    if array.dtype.kind == "f" and any(column.dtype.kind in "iu" for column in columns):
        # Stacking has rounded the large identifiers.
        digits = [str(value) for column in columns for value in column.tolist()]
        return numerals.parse(digits, port.dtype, ".", lambda _: table.origin).reshape(len(columns), -1).T
    return array


def _rows(array: Array, port: Port, origin: str, notes: list[str]) -> Array:
    shape = row_shape(port)
    sizes = [-1 if size is None else size for size in shape or [None]]
    if shape == ():
        return array[:, 0]
    if sizes.count(-1) > 1 or array.shape[1] % max(1, abs(math.prod(sizes))):
        return array  # `fit` says that its shape is wrong
    if sum(size != 1 for size in sizes) > 1:
        notes.append(f"{origin}: each row was reshaped to fit {port}, with the last axis varying fastest.")
    return array.reshape(len(array), *sizes)


def _array(table: Table, port: Port, indices: list[int], mark: str | None, notes: list[str]) -> Array | list[object]:
    if port.dtype != STRING and len(indices) == 1 and table.rows[0][indices[0]].lstrip().startswith("["):
        return _lists(table, indices[0])
    width = row_width(port) or len(indices)
    standing = len(indices) == 1 < width == len(table.rows)
    if width != len(indices) and not standing:
        shown = f" ({listed(map(table.label, indices), 6)})" if table.names else ""
        raise UsageError(
            f"{table.origin} has {counted(len(indices), 'column')}{shown}, and {port} takes {width} a row.",
            f"Remove the others, or name its columns {port.name}_0, {port.name}_1 and so on."
            if len(indices) > width
            else "Separate the columns with commas, semicolons or tabs, and give each value its own.",
        )
    if port.dtype == STRING:
        array = as_strings(list(map(table.column, indices))).T
        if any(cell != cell.strip(b" ") for cell in array.flat):
            notes.append(f"{table.origin}: some texts for {port.name} start or end with a space, which was kept.")
    else:
        array = _numbers(table, port, indices, mark)
    if standing:
        notes.append(f"{table.origin}: its one column was read as one row of {port.name}.")
    return _rows(array.T if standing else array, port, table.origin, notes)


def _is_one_vector(table: Table, wanted: Wanted) -> bool:
    """Whether a header such as x,y,z names the elements of the only input, and matches a port's name by chance."""
    port, names = wanted.only, table.names or ()
    if port is None or not 1 < len(names) == row_width(port) or any(cell.startswith("[") for cell in table.rows[0]):
        return False
    return sum(found is not None and found[0] == port.name for found in (claim(n, wanted) for n in names)) == 1


def _are_labels(table: Table, port: Port, indices: list[int]) -> bool:
    """Training data often has classes under the name that the model gives its scores."""
    named = len(indices) == 1 and _BESIDE_FEATURES.fullmatch(table.label(indices[0]))
    return bool(named) and is_float(port.dtype) and all(cell.strip().isalnum() for cell in table.column(indices[0]))


def _choose(table: Table, wanted: Wanted) -> dict[str, tuple[Port, list[int]]]:
    chosen = {} if _is_one_vector(table, wanted) else _named(table, wanted)
    for key, (port, indices) in list(chosen.items()):
        if key != port.name and _are_labels(table, port, indices):
            name = table.label(chosen.pop(key)[1][0])
            wanted.notes.append(
                f"{table.origin}: {name} looks like labels. If it is the model's output, name it {key}."
            )
    if (only := wanted.only) and only.name not in chosen:
        if features := _features(table, only, _free(table, chosen)):
            chosen[only.name] = only, features
            if table.names:
                order = listed(map(table.label, features), 8)
                wanted.notes.append(f"{table.origin}: {only.name} was read from {order}, in that order.")
    return chosen


def _free(table: Table, chosen: dict[str, tuple[Port, list[int]]]) -> list[int]:
    return sorted(set(range(len(table.rows[0]))).difference(*(indices for _, indices in chosen.values())))


def joined(parts: Sequence[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    return np.concatenate(parts) if all(isinstance(p, np.ndarray) for p in parts) else [row for p in parts for row in p]


def to_arrays(table: Table, wanted: Wanted, later: Callable[[], Iterable[Table]] = tuple) -> dict[str, object]:
    """`later` gives the blocks of a long table that follow its first, which alone decides what each column is."""
    if not table.rows:
        raise UsageError(f"{table.origin} has no rows of data.", "Add a row for each example.")
    chosen = _choose(table, wanted)
    if missing := wanted.lacks(chosen):
        held = f"its columns are {listed(table.names, 12)}" if table.names else "it has no header"
        raise UsageError(
            f"{table.origin} has no column for {listed(missing)} ({held}).",
            "Name the columns after the model's inputs, or use --inputs NAME=PATH.",
        )
    wanted.note_unused(table.origin, [table.names[i] for i in _free(table, chosen) if table.names and table.names[i]])
    return _converted(lambda: itertools.chain([table], later()), chosen, wanted.notes)


def _converted(
    tables: Callable[[], Iterable[Table]], chosen: dict[str, tuple[Port, list[int]]], notes: list[str]
) -> dict[str, object]:
    numeric = [index for port, indices in chosen.values() if port.dtype != STRING for index in indices]
    mark = numerals.decimal_mark(row[index] for each in tables() for row in each.rows for index in numeric)
    blocks = [
        {key: _array(each, port, indices, mark, notes) for key, (port, indices) in chosen.items()} for each in tables()
    ]
    return {key: joined([block.pop(key) for block in blocks]) for key in chosen}
