"""Find the table in a CSV file: its delimiter, its header and its rows."""

import contextlib
import csv
import itertools
import math
import re
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from xrt.core.errors import UsageError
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
BLOCK_CELLS = 2**20
_LAYOUT_SPACES = re.compile(r"^ +| +$|(?<=^#) +", re.M)
_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]|#N/?[AV]|#{3,}")
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?", re.I)


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell.strip()]


def _split(text: str, delimiter: str, path: Path, limit: int | None = None) -> Iterator[Row]:
    lines: Iterable[str] = (line[0] for line in re.finditer(r"[^\n]*\n|[^\n]+", text))
    lines = (_LAYOUT_SPACES.sub("", line) for line in lines) if delimiter == " " else lines
    # Spaces after a delimiter are layout if every line has them, and otherwise part of the text.
    head = [line for line in text[:4000].split("\n")[:-1] if delimiter in line.strip(delimiter)]
    padded = delimiter == " " or (bool(head) and all(f"{delimiter} " in line for line in head))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=padded, strict=not padded)
    line = 1
    try:
        for cells in itertools.islice(reader, limit):
            if any(cell.strip() for cell in cells):
                yield Row(line, [cell.rstrip(" ") for cell in cells] if padded else cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f"{path}, line {line}, has a quotation mark that is not closed, or text after one ({error}).",
            'Put the whole cell in quotation marks, and write one inside it as "".',
        ) from error


def _blocks(rows: Iterator[Row]) -> Iterator[tuple[list[Row], bool]]:
    """Each with whether it is the last. A cell takes some 60 bytes as text, so a long table is never held whole."""
    block, cells = list[Row](), 0
    for row in rows:
        block.append(row)
        cells += len(row.cells)
        # Rows are held back for the last block, so that a footer is never split from the data above it.
        if cells > BLOCK_CELLS and len(block) > 2 * _SAMPLE_ROWS:
            yield block[:-_SAMPLE_ROWS], False
            block, cells = block[-_SAMPLE_ROWS:], 0
    yield block, True


def _names_input(row: Row, wanted: Wanted) -> int:
    """How many inputs a row names, if it is a header."""
    found = (columns.claim(cell.lstrip("# "), wanted) for cell in row.filled if not numerals.is_number(cell))
    return len({each[0] for each in found if each} & {port.name for port in wanted.inputs})


def _merit(rows: list[Row], delimiter: str, wanted: Wanted) -> tuple[int, bool, float]:
    """How many inputs the split names, whether it looks like a table, and the share of its rows that have one width."""
    named, named_width = max((_names_input(row, wanted), len(row.cells)) for row in rows[:20])
    numeric = [row for row in rows if any(map(numerals.is_number, row.filled))]
    if delimiter == _NO_DELIMITER:
        # "1,5" is one number only under a header of one cell. Without one it is two.
        single = wanted.only is not None and columns.row_width(wanted.only) == 1
        return named, bool(named) or (single and len(numeric) == len(rows) - 1 and _is_one_word(rows[0])), math.inf
    widths = [len(row.cells) for row in (rows if wanted.takes_text else numeric or rows)]
    if (width := statistics.mode(widths)) == 1 or (named and named_width == 1):
        return 0, False, 0
    tabular = any((len(numeric) * 2 >= len(rows), named, wanted.takes_text))
    return named, tabular, round(widths.count(width) / len(widths), 1)


def _delimiter(text: str, path: Path, wanted: Wanted) -> str:
    """The one that finds the inputs' names, or else that gives most rows one width."""
    candidates = [each for each in _DELIMITERS if each in text and not (wanted.takes_text and each == " ")]
    merits = dict.fromkeys([*candidates, _NO_DELIMITER], (-1, False, 0.0))
    for each in merits:
        with contextlib.suppress(UsageError):
            if rows := list(_split(text, each, path, _SAMPLE_ROWS)):
                merits[each] = _merit(rows, each, wanted)
    best = max(merits, key=merits.__getitem__)
    if best != _NO_DELIMITER or merits[best][1] or not candidates or (wanted.takes_text and wanted.only):
        return best
    # Nothing fits, so the likeliest one gives the most telling message.
    return max(candidates, key=lambda each: text.count(each) * (each != " "))


def _is_one_word(row: Row) -> bool:
    return not any(each in row.cells[0] for each in _DELIMITERS[:-1]) and not numerals.is_number(row.cells[0])


def _is_wordy(row: Row) -> bool:
    return not any(numerals.is_number(cell) or cell.lstrip().startswith("[") for cell in row.filled)


def _counts_columns(cells: list[str]) -> bool:
    return cells == [str(index) for index in range(len(cells))]


def _is_pandas_header(rows: list[Row]) -> bool:
    """pandas numbers unnamed columns 0, 1, 2. Such a row is data, unless an index or a `2.0` below shows otherwise."""
    cells, below = rows[0].cells, [cell for row in rows[1:_SAMPLE_ROWS] for cell in row.cells]
    if below and below[0] and not cells[0]:
        return _counts_columns(cells[1:])
    pointed = any(cell.endswith(".0") for cell in below) and not any(cell.lstrip("-").isdigit() for cell in below)
    return pointed and _counts_columns(cells)


def _note_numbered(first: Row, is_header: bool, path: Path, wanted: Wanted) -> None:
    if _counts_columns(first.cells):
        taken, other = ("a header", "data, put a header above it") if is_header else ("data", "a header, remove it")
        cells = ",".join(first.cells[:3])
        wanted.notes.append(f"{path}: its first row, which starts {cells}, was read as {taken}. If it is {other}.")


def _find_header(rows: list[Row], wanted: Wanted) -> tuple[Row | None, int]:
    """The header, if there is one, and the index of the first row of data."""
    sample = rows[:_SAMPLE_ROWS]
    width = statistics.mode(len(row.filled) for row in reversed(sample))
    scores = [(_names_input(row, wanted), len(row.filled) >= width) for row in sample[:20]]
    if max(scores)[0]:
        index = scores.index(max(scores))
        return rows[index], index + 1
    if wanted.takes_text:
        return (rows[0], 1) if width > 1 else (None, 0)
    # A title is narrower than the table, or has no number. A full row with a slip in it is data, and is reported.
    for index, row in enumerate(sample):
        if not _is_wordy(row) and (len(row.filled) >= width or all(map(numerals.is_number, row.filled))):
            return _header_near(rows, index, width)
    return rows[0], 1


def _header_near(rows: list[Row], start: int, width: int) -> tuple[Row | None, int]:
    """As `_find_header`, given the first row that has numbers."""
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
    """Whether a row has words, and no number, above several columns of numbers. A dash stands for no unit."""
    above = [cell for cell, under in zip(row.cells, below.cells) if numerals.is_number(under)]
    words = [cell for cell in above if not numerals.is_missing(cell) and not _SPREADSHEET_ERROR.fullmatch(cell)]
    dashes = len(row.cells) > 1 and {cell.strip() for cell in row.filled} <= {"-", "\u2013", "\u2014"}
    return (bool(above) and dashes) or (len(above) > 1 and bool(words) and _is_wordy(row))


def _is_footer(row: Row, first: Row, wanted: Wanted) -> bool:
    total = not wanted.takes_text and _TOTAL.fullmatch(row.filled[0].strip())
    return bool(total) or (len(row.filled) == 1 < len(first.filled) and _is_wordy(row) and " " in row.filled[0])


def _body(rows: list[Row], header: Row | None, width: int, wanted: Wanted, first: bool, last: bool) -> list[Row]:
    """The rows of data, among those of a block that are below the header."""
    repeated = header.cells if header and width > 1 and _is_wordy(header) else None
    remark_width = width if wanted.takes_text else math.inf
    body = [row for row in rows if row.cells != repeated and not (_is_remark(row) and len(row.cells) < remark_width)]
    if all((first, header, len(body) > 1)) and _is_units(body[0], body[1]):
        del body[0]
    while last and len(body) > 1 and _is_footer(body[-1], body[0], wanted):
        del body[-1]
    return body


@dataclass(frozen=True)
class _Layout:
    """What the first block shows. `kept` leaves out the empty columns that spreadsheets pad with on either side."""

    path: Path
    wanted: Wanted
    header: Row | None
    # The header, or else the first row of data.
    top: Row
    width: int
    kept: list[int]

    def cells(self, row: Row) -> list[str]:
        if len(row.cells) == len(self.kept) == self.width:
            return row.cells
        outside = any(cell.strip() for index, cell in enumerate(row.cells) if index not in self.kept)
        if row is not self.header and (outside or (not self.header and len(row.cells) <= self.kept[-1])):
            raise UsageError(
                f"{self.path}, line {row.line}, has {counted(len(row.cells), 'cell')}, and line {self.top.line} has "
                f"{self.width if len(row.cells) != self.width else len(self.kept)}.",
                "Give every row the same columns. With decimal commas, separate the columns with semicolons.",
            )
        if row is not self.header and len(row.cells) <= self.kept[-1] and self.wanted.takes_text:
            raise UsageError(f"{self.path}, line {row.line}, has too few cells.", "Give every row the same columns.")
        return [row.cells[index] if index < len(row.cells) else "" for index in self.kept]

    def table(self, rows: list[Row], body: list[Row]) -> Table:
        skipped = {row.line for row in rows if row is not self.header} - {row.line for row in body}
        note = f"{self.path}: a title, remark, total or row of units was skipped at line {listed(sorted(skipped), 4)}."
        self.wanted.notes.extend([note] * (bool(skipped) and note not in self.wanted.notes))
        names = [name.strip().lstrip("#").strip() for name in self.cells(self.header)] if self.header else None
        return Table(str(self.path), names, list(map(self.cells, body)), [f"line {row.line}" for row in body])


def _first_table(rows: list[Row], last: bool, path: Path, wanted: Wanted) -> tuple[_Layout, Table]:
    header, start = _find_header(rows, wanted)
    width = len((header or rows[start]).cells)
    body = _body(rows[start:], header, width, wanted, True, last)
    used = [header, *body] if header else body
    kept = [index for index in range(width) if any("".join(row.cells[index : index + 1]).strip() for row in used)]
    layout = _Layout(path, wanted, header, used[0], width, kept)
    table = layout.table(rows, body)
    if header or any(not cell.strip().lstrip("-").isdigit() for row in body for cell in row.cells):
        _note_numbered(used[0], bool(header), path, wanted)
    return layout, table


def read(path: Path, wanted: Wanted) -> dict[str, object]:
    text = read_text(path, wanted.notes)
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    if declared := re.match(r'"?sep=(.)"?[,;\t]*(?=\n)', text, re.I):  # Excel's own way to name it
        text = text[declared.end() :]
    delimiter = declared[1] if declared else _delimiter(text, path, wanted)
    rows, whole = next(_blocks(_split(text, delimiter, path)))
    if not rows:
        raise UsageError(f"{path} has no rows of data.", "Add a row for each example.")
    layout, table = _first_table(rows, whole, path, wanted)

    def later() -> Iterator[Table]:
        for rows, last in () if whole else itertools.islice(_blocks(_split(text, delimiter, path)), 1, None):
            if body := _body(rows, layout.header, layout.width, wanted, False, last):
                yield layout.table(rows, body)

    return columns.to_arrays(table, wanted, later)
