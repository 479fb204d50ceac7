"""Read JSON and JSON Lines: arrays, objects of arrays, records, and the requests of model servers."""

import base64
import dataclasses
import functools
import itertools
import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from xrt.core.cases import Port
from xrt.core.errors import UsageError
from xrt.core.tensors import STRING, as_strings
from xrt.core.wording import listed
from xrt.readers import columns, numerals
from xrt.readers.tables import BLOCK_CELLS
from xrt.readers.text import read_text
from xrt.readers.wanted import UNNAMED, Wanted

Record = dict[str, Any]
_INPUT_WRAPPERS = ("instances", "inputs", "data", "records", "rows")
_OUTPUT_WRAPPERS = ("predictions", "outputs")
_SLIPS = (
    (r"//|/\*|#", "a comment"),
    (r"'", "single quotation marks"),
    (r"[\u201c\u201d\u2018\u2019]", "curly quotation marks"),
    (r",?\s*[\]}]", "a comma before a closing bracket, or a missing value"),
    (r"True|False|None|nan|inf", "Python's spelling of a value"),
    (r"\xa0", "a no-break space"),
    (r"$", "no end: the file is cut short"),
)
_SPACE = re.compile(r"[\s\x1e]*")


def _parse(path: Path, notes: list[str]) -> list[Any]:
    """Every document in the file: one for JSON, one a line for JSON Lines."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            keys = [key for key, _ in pairs]
            raise UsageError(f"{path} has the key {max(found, key=keys.count)} twice.", "Remove or rename one.")
        return found

    text, documents = read_text(path, notes), []
    decoder, position = json.JSONDecoder(object_pairs_hook=unique), 0
    try:
        while (position := _SPACE.match(text, position).end()) < len(text):  # type: ignore[union-attr]
            document, position = decoder.raw_decode(text, position)
            documents.append(document)
    except json.JSONDecodeError as error:
        rest = text[error.pos : error.pos + 80].strip(" \n\t")
        cause = next((f"it has {slip}" for pattern, slip in _SLIPS if re.match(pattern, rest)), error.msg.lower())
        raise UsageError(
            f"{path} is not valid JSON at line {error.lineno}, column {error.colno}: {cause}.",
            "Mend it there, or write it with json.dump.",
        ) from error
    except (RecursionError, ValueError) as error:
        raise UsageError(f"{path} is nested too deeply, or has an endless number.", "Check the file.") from error
    return documents


def _is_blob(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"b64"}


def _is_records(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(v, dict) and not _is_blob(v) for v in value)


def _cell(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _flattened(value: Any, port: Port, origin: str) -> tuple[list[Any], tuple[int, ...]]:
    shape: tuple[int, ...] = ()
    items = [value]
    while any(isinstance(item, list) for item in items):
        sizes = [len(item) if isinstance(item, list) else None for item in items]
        if (odd := next((i for i, size in enumerate(sizes) if size != sizes[0]), None)) is not None:
            place = _place(origin, port, shape, odd)
            raise UsageError(f"{place} differs in length from the first.", "Pad the rows, or give each a file.")
        if len(shape) == 32:
            raise UsageError(f"{origin} is nested too deeply for {port}.", "Check the file.")
        shape, items = (*shape, len(items[0])), list(itertools.chain.from_iterable(items))
    return items, shape


def _place(origin: str, port: Port, shape: tuple[int, ...], index: int) -> str:
    return f"{origin}: {port.name}" + "".join(f"[{i}]" for i in np.unravel_index(index, shape))


def to_array(value: Any, port: Port, origin: str) -> Any:
    """Nested lists as an array, with the place of whatever does not belong in it."""
    if isinstance(value, np.ndarray):
        return value
    if isinstance(value, dict) and value and all(map(str.isdigit, value)):  # a pandas column
        value = [value[key] for key in sorted(value, key=int)]
    items, shape = _flattened(value, port, origin)
    place, types = functools.partial(_place, origin, port, shape), set(map(type, items))
    if port.dtype != STRING:
        if types <= {float}:
            return np.array(items).reshape(shape)
        cells = list(map(_cell, items))
        mark = "." if float in types and "," not in "".join(cells) else None
        return numerals.parse(cells, port.dtype, mark, place).reshape(shape)
    for index, item in enumerate(items):
        try:
            items[index] = base64.b64decode(item["b64"], validate=True) if _is_blob(item) else item.encode()
        except (ValueError, TypeError, AttributeError):
            message = f"{place(index)} holds {_cell(item)[:40]}, which is no text."
            raise UsageError(message, 'Put it in quotation marks, or give bytes as {"b64": "..."}.') from None
    return as_strings(items).reshape(shape)


def _tensor(entry: dict[str, Any], origin: str) -> Any:
    """The Open Inference Protocol gives a shape and flat data."""
    try:
        return np.array(entry["data"], object).reshape(entry["shape"]).tolist()
    except (ValueError, TypeError) as error:
        raise UsageError(f"{origin}: the data of {entry['name']} does not fill its shape.", "Check both.") from error


def _keyed(records: list[Record], origin: str, wanted: Wanted) -> tuple[list[Record], list[str]]:
    """The records under the ports' own keys, and all those keys."""
    keyed = [{(wanted.find(key) or [key])[0]: value for key, value in record.items()} for record in records]
    names = list(dict.fromkeys(itertools.chain.from_iterable(keyed)))
    for number, (record, original) in enumerate(zip(keyed, records), 1):
        if len(record) < len(original):
            raise UsageError(f"{origin}, record {number}, names one input twice.", "Remove or rename one.")
        if lacking := [name for name in names if name not in record and columns.claim(name, wanted)]:
            raise UsageError(f"{origin}, record {number}, has no {listed(lacking)}.", "Give each the same keys.")
    return keyed, names


def _rows(records: list[Record], origin: str, wanted: Wanted) -> list[Record]:
    keyed, names = _keyed(records, origin, wanted)
    ports = [port for port in wanted.inputs if port.name in names]
    if not ports or wanted.lacks(names):
        rows = [list(map(_cell, map(record.get, names))) for record in keyed]
        places = [f"record {number}" for number in range(1, len(rows) + 1)]
        return [columns.to_arrays(columns.Table(origin, names, rows, places), wanted)]
    shapes = {tuple(to_array(record[port.name], port, origin).shape for port in ports) for record in keyed}
    # A record is one row, unless it has a batch axis of its own or the rows cannot be stacked.
    if len(shapes) > 1 or all(len(shape) == len(port.shape or ()) for shape, port in zip(min(shapes), ports)):
        return keyed
    return [{name: [record.get(name) for record in keyed] for name in names}]


def _records(records: list[Record], origin: str, wanted: Wanted) -> list[Record]:
    if all(record.keys() >= {"name", "shape", "data"} for record in records):
        return [{str(record["name"]): _tensor(record, origin) for record in records}]
    if all(_wrapper(record, wanted) for record in records):
        return [case for record in records for case in _cases(record, origin, wanted)]
    return _rows(records, origin, wanted)


def _wrapper(document: Record, wanted: Wanted) -> str | None:
    """The key under which a request keeps its values. A port may itself be called `inputs`."""
    for key, value in document.items():
        nested = _is_records(value) or (isinstance(value, dict) and any(map(wanted.find, value)))
        if key.lower() in _INPUT_WRAPPERS and (nested or not any(map(Wanted(wanted.inputs).find, document))):
            return key
    return None


def _answered(cases: list[Record], request: Record, origin: str, wanted: Wanted) -> list[Record]:
    """The cases of a request, with the outputs that it stores."""
    answer = next((request[key] for key in request if key.lower() in _OUTPUT_WRAPPERS), None)
    if answer is not None and wanted.outputs and len(cases) != 1:
        wanted.notes.append(f"{origin}: its outputs were not checked, as its inputs make several cases.")
    elif answer is not None and wanted.outputs:
        for name, value in _cases(answer, origin, Wanted(wanted.outputs))[0].items():
            if name == UNNAMED and len(wanted.outputs) == 1:
                name = wanted.outputs[0].name
            found = Wanted((), wanted.outputs).find(name)
            cases[0][found[0] if found else f"outputs.{name}"] = value
    return cases


def _cases(document: Any, origin: str, wanted: Wanted) -> list[Record]:
    if _is_records(document):
        return _records(document, origin, wanted)
    if not isinstance(document, dict) or _is_blob(document):
        return [{UNNAMED: document}]
    names, rows = document.get("columns"), document.get("data")
    if isinstance(names, list) and isinstance(rows, list) and rows:  # pandas, with orient="split"
        if not all(isinstance(row, list) and len(row) == len(names) for row in rows):
            raise UsageError(f"{origin} has rows that do not match its columns.", "Give each a value for every column.")
        return _records([dict(zip(map(str, names), row)) for row in rows], origin, wanted)
    if key := _wrapper(document, wanted):
        return _answered(_cases(document[key], origin, wanted), document, origin, wanted)
    if document and not {list, dict} & set(map(type, document.values())) and not any(map(wanted.find, document)):
        return _records([document], origin, wanted)
    return [document]


def read(path: Path, wanted: Wanted) -> list[dict[str, Any]]:
    """The values stay nested lists until their port is known: see `to_array`."""
    documents = _parse(path, wanted.notes)
    if not documents or documents in ([[]], [{}]):
        raise UsageError(f"{path} has no data.", "Give an array, or an object with one for each input.")
    lines = len(documents) > 1 or (path.suffix.lower() != ".json" and isinstance(documents[0], dict))
    return _cases(documents if lines else documents[0], str(path), wanted)


def read_parquet(path: Path, wanted: Wanted) -> list[dict[str, Any]]:
    """Its rows are records like JSON's. Dates and decimals become text, as they are in a CSV."""
    try:
        from pyarrow import ArrowException, parquet
    except ImportError as error:
        raise UsageError(f"{path} needs pyarrow.", "Install xrt's extra `parquet`, or save it as CSV.") from error
    try:
        with parquet.ParquetFile(path) as file:
            cells = sum(group.column(i).num_values for group in _groups(file) for i in range(group.num_columns))
            size = max(1, BLOCK_CELLS * file.metadata.num_rows // max(cells, 1))
            blocks = [
                _parquet_block(batch.to_pylist(), path, number * size, wanted)
                for number, batch in enumerate(file.iter_batches(size))
            ]
    except (ArrowException, OSError) as error:
        raise UsageError(f"{path} is no Parquet file, or is damaged.", "Save or copy it again.") from error
    if not blocks:
        raise UsageError(f"{path} has no rows.", "Save it again with some.")
    return _as_one(blocks)


def _as_one(blocks: list[list[Record]]) -> list[Record]:
    """One record, if each block is one and their rows can be stacked."""
    records = [record for block in blocks for record in block]
    shapes = {
        tuple(np.shape(value)[1:] for value in record.values() if isinstance(value, np.ndarray)) for record in records
    }
    if len(records) > len(blocks) or len(shapes) > 1:
        return records
    return [{key: columns.joined([record[key] for record in records]) for key in records[0]}]


def _groups(file: Any) -> list[Any]:
    return [file.metadata.row_group(index) for index in range(file.num_row_groups)]


def _parquet_block(rows: list[Record], path: Path, before: int, wanted: Wanted) -> list[Record]:
    """As arrays, which take a tenth of the memory of lists. What the first block notes holds for the rest."""
    origin = f"{path}, after its first {before:,} rows" if before else str(path)
    wanted = dataclasses.replace(wanted, notes=[]) if before else wanted
    text = json.dumps(rows, default=lambda v: {"b64": base64.b64encode(v).decode()} if type(v) is bytes else str(v))
    ports = {port.name: port for port in wanted.inputs}
    return [
        {key: to_array(value, ports[key], origin) if key in ports else value for key, value in record.items()}
        for record in _rows(json.loads(text), origin, wanted)
    ]
