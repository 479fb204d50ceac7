"""Find the table in a CSV file: its delimiter, its header and its rows."""

from __future__ import annotations

import collections
import csv
import io
import itertools
import math
import re
from pathlib import Path
from typing import NamedTuple

from xrt.core.errors import UsageError
from xrt.core.tensors import STRING
from xrt.core.wording import counted, listed
from xrt.readers import columns, numerals
from xrt.readers.columns import Table
from xrt.readers.text import read_text
from xrt.readers.wanted import Wanted

# In order of preference: a comma or a space can also be part of a number.
_DELIMITERS = "\t;|, "
# No text has one, so splitting at it gives one column.
_NO_DELIMITER = "\0"
_SAMPLE_ROWS = 200
_LAYOUT_SPACES = re.compile(r"^ +| +$|(?<=^#) +", re.M)
_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]|#N/?[AV]|#{3,}")
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?", re.I)


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell.strip()]


def _split(text: str, delimiter: str, path: Path, limit: int | None = None) -> list[Row]:
    lines = io.StringIO(_LAYOUT_SPACES.sub("", text) if delimiter == " " else text)
    # Spaces after a delimiter are layout if every line has them, and otherwise part of the text.
    head = [line for line in text[:4000].split("\n")[:-1] if delimiter in line.strip(delimiter)]
    padded = delimiter == " " or (bool(head) and all(f"{delimiter} " in line for line in head))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=padded, strict=not padded)
    rows, line = [], 1
    try:
        for cells in itertools.islice(reader, limit):
            if any(cell.strip() for cell in cells):
                rows.append(Row(line, [cell.rstrip(" ") for cell in cells] if padded else cells))
            line = reader.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f"{path}, line {line}, has a quotation mark that is not closed, or text after one ({error}).",
            'Put the whole cell in quotation marks, and write one inside it as "".',
        ) from error
    return rows


def _names_input(row: Row, wanted: Wanted) -> int:
    """How many inputs a row names, if it is a header."""
    found = (columns.claim(cell.lstrip("# "), wanted) for cell in row.filled if not numerals.is_number(cell))
    return len({each[0] for each in found if each} & {port.name for port in wanted.inputs})


def _delimiter(text: str, path: Path, wanted: Wanted) -> str:
    """The one that finds the inputs' names, or else that gives most rows one width."""
    has_text = any(port.dtype == STRING for port in wanted.inputs)

    def merit(delimiter: str) -> tuple[int, bool, float]:
        try:
            rows = _split(text, delimiter, path, _SAMPLE_ROWS)
        except UsageError:
            return -1, False, 0
        if not rows:
            return -1, False, 0
        named = max((_names_input(row, wanted), len(row.cells)) for row in rows[:20])
        numeric = [row for row in rows if any(map(numerals.is_number, row.filled))]
        body = rows if has_text or not numeric else numeric
        width, count = collections.Counter(len(row.cells) for row in body).most_common(1)[0]
        if delimiter == _NO_DELIMITER:
            # "1,5" is one number only under a header of one cell. Without one it is two.
            single = wanted.only is not None and columns.row_width(wanted.only) == 1
            headed = single and len(numeric) == len(rows) - 1 and _is_one_word(rows[0])
            return named[0], bool(named[0]) or headed, math.inf
        if width == 1 or (named[0] and named[1] == 1):
            return 0, False, 0
        return named[0], len(numeric) * 2 >= len(rows) or bool(named[0]) or has_text, round(count / len(body), 1)

    candidates = [each for each in _DELIMITERS if each in text and not (has_text and each == " ")]
    best = max([*candidates, _NO_DELIMITER], key=merit)
    if best != _NO_DELIMITER or merit(best)[1] or not candidates or (has_text and wanted.only):
        return best
    # Nothing fits, so the likeliest one gives the most telling message.
    return max(candidates, key=lambda each: text.count(each) * (each != " "))


def _is_one_word(row: Row) -> bool:
    return not any(each in row.cells[0] for each in _DELIMITERS[:-1]) and not numerals.is_number(row.cells[0])


def _is_wordy(row: Row) -> bool:
    return not any(numerals.is_number(cell) or cell.lstrip().startswith("[") for cell in row.filled)


def _is_pandas_header(rows: list[Row]) -> bool:
    """pandas numbers unnamed columns 0, 1, 2. Such a row is data unless the others look different."""
    cells = rows[0].cells
    indexed = not cells[0] and len(rows) > 1 and bool(rows[1].cells[0])
    numbers = cells[indexed:]
    if numbers != [str(index) for index in range(len(numbers))] or len(rows) < 2:
        return False
    return indexed or all(not cell.lstrip("-").isdigit() for row in rows[1:_SAMPLE_ROWS] for cell in row.cells)


def _find_header(rows: list[Row], wanted: Wanted) -> tuple[Row | None, int]:
    """The header, if there is one, and the index of the first row of data."""
    sample = rows[:_SAMPLE_ROWS]
    width = collections.Counter(len(row.filled) for row in reversed(sample)).most_common(1)[0][0]
    scores = [(_names_input(row, wanted), len(row.filled) >= width) for row in sample[:20]]
    if max(scores)[0]:
        index = scores.index(max(scores))
        return rows[index], index + 1
    if any(port.dtype == STRING for port in wanted.inputs):
        return (rows[0], 1) if width > 1 else (None, 0)
    # A title is narrower than the table, or has no number. A full row with a slip in it is data, and is reported.
    start = next(
        (
            index
            for index, row in enumerate(sample)
            if not _is_wordy(row) and (len(row.filled) >= width or all(map(numerals.is_number, row.filled)))
        ),
        None,
    )
    if start is None:
        return rows[0], 1
    if _is_pandas_header(rows[start:]):
        return rows[start], start + 1
    after = rows[start + 1 : start + 3]
    labelled = len(after) == 2 and not numerals.is_number(rows[start].filled[0]) and len(after[0].filled) >= width
    if labelled and _is_wordy(after[0]) and not any(map(numerals.is_missing, after[0].filled)):
        return after[0], start + 2  # a title such as "Year,2024" above the header
    for row in reversed(rows[:start]):
        if len(row.filled) >= width - 1 and len(row.cells) >= width and not all(map(numerals.is_missing, row.cells)):
            return row, rows.index(row) + 1
    return None, start


def _is_remark(row: Row) -> bool:
    return row.cells[0].lstrip().startswith("#") and not _SPREADSHEET_ERROR.fullmatch(row.cells[0].strip())


def _is_units(row: Row, below: Row) -> bool:
    """Whether a row has words, and no number, above several columns of numbers."""
    above = [cell for cell, under in zip(row.cells, below.cells) if numerals.is_number(under)]
    words = [cell for cell in above if not numerals.is_missing(cell) and not _SPREADSHEET_ERROR.fullmatch(cell)]
    return len(above) > 1 and bool(words) and _is_wordy(row)


def _table(rows: list[Row], path: Path, wanted: Wanted) -> Table:
    header, start = _find_header(rows, wanted)
    skipped = [row for row in rows[:start] if row is not header]
    width = len(header.cells) if header else len(rows[start].cells)
    textual = any(port.dtype == STRING for port in wanted.inputs)
    body = []
    for row in rows[start:]:
        repeated = header and width > 1 and row.cells == header.cells and _is_wordy(header)
        if repeated or (_is_remark(row) and (not textual or len(row.cells) < width)):
            skipped.append(row)
        else:
            body.append(row)
    if header and len(body) > 1 and _is_units(body[0], body[1]):
        skipped.append(body.pop(0))
    while len(body) > 1 and (
        (not textual and _TOTAL.fullmatch(body[-1].filled[0].strip()))
        or (len(body[-1].filled) == 1 < len(body[0].filled) and _is_wordy(body[-1]) and " " in body[-1].filled[0])
    ):
        skipped.append(body.pop())
    if skipped:
        lines = listed(sorted(row.line for row in skipped), 4)
        wanted.notes.append(f"{path}: a title, remark, total or row of units was skipped at line {lines}.")
    # Spreadsheets pad with empty columns on either side.
    every = [*([header] if header else []), *body]
    kept = [i for i in range(width) if any(i < len(row.cells) and row.cells[i].strip() for row in every)]
    for row in body:
        if any(cell.strip() for cell in row.cells[width:]) or (not header and len(row.cells) <= kept[-1]):
            cells = counted(len(row.cells), "cell")
            raise UsageError(
                f"{path}, line {row.line}, has {cells}, and line {every[0].line} has {width}.",
                "Give every row the same columns. With decimal commas, separate the columns with semicolons.",
            )
        if len(row.cells) <= kept[-1] and textual:
            raise UsageError(f"{path}, line {row.line}, has too few cells.", "Give every row the same columns.")
    return Table(
        str(path),
        [header.cells[i].strip().lstrip("#").strip() for i in kept] if header else None,
        [[row.cells[i] if i < len(row.cells) else "" for i in kept] for row in body],
        [f"line {row.line}" for row in body],
    )


def read(path: Path, wanted: Wanted) -> dict[str, object]:
    text = read_text(path, wanted.notes)
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    if declared := re.match(r'"?sep=(.)"?[,;\t]*(?=\n)', text, re.I):  # Excel's own way to name it
        text = text[declared.end() :]
    rows = _split(text, declared[1] if declared else _delimiter(text, path, wanted), path)
    if not rows:
        raise UsageError(f"{path} has no rows of data.", "Add a row for each example.")
    return columns.to_arrays(_table(rows, path, wanted), wanted)
