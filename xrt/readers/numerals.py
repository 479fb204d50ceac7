"""Read numbers as people and spreadsheets write them. One that could mean two things is never guessed."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal

import numpy as np

from xrt.core.errors import UsageError
from xrt.core.tensors import Array, is_inexact

_EXPONENT = r"(?:e[+-]?\d{1,4})?"
_PLAIN = re.compile(rf"[+-]?(?:(?:\d+\.?\d*|\.\d+){_EXPONENT}|nan|inf|infinity)", re.I | re.A)
# By decimal mark. Digits may be grouped by the other mark, a space or an apostrophe, in threes or as in India.
_WRITTEN = {
    mark: re.compile(
        rf"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:(?:[{other} ']\d{{3}})+|(?:,\d\d)+,\d{{3}}(?!\d){indian}))"
        rf"(?:[{mark}]\d*)?|[{mark}]\d+){_EXPONENT}",
        re.I | re.A,
    )
    for mark, other, indian in ((".", ",", ""), (",", ".", "(?!)"))
}
_SIGNS = str.maketrans({"\u2212": "-", "\u2013": "-", "\u2019": "'", "\u200b": "", "\ufeff": ""})
_WORDS = {"true": "1", "false": "0", "yes": "1", "no": "0", "\u221e": "inf", "-\u221e": "-inf"}
_MISSING = ("", "na", "n/a", "#n/a", "null", "none", "-", "?")


def _tidy(cell: str) -> str:
    text = unicodedata.normalize("NFKC", cell).translate(_SIGNS).strip()
    # A spreadsheet's ways of keeping a number as text, and of showing a negative one.
    text = re.sub(r"""^="(.*)"$|^'(.*?)'?$""", lambda match: match[1] or match[2] or "", text)
    text = re.sub(r"^\(([\d.,' ]+)\)$|^([\d.,' ]+)-$", lambda match: f"-{match[1] or match[2]}", text)
    return _WORDS.get(text.lower(), text)


def _marks(text: str) -> list[str]:
    """The decimal marks under which the text is a number."""
    return [mark for mark, pattern in _WRITTEN.items() if pattern.fullmatch(text)]


def is_number(cell: str) -> bool:
    return bool(_PLAIN.fullmatch(cell) or _PLAIN.fullmatch(text := _tidy(cell)) or _marks(text))


def is_missing(cell: str) -> bool:
    return _tidy(cell).lower() in _MISSING


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark of the first cell that can be read only one way."""
    for cell in cells:
        if ("," in cell or "." in cell) and len(marks := _marks(_tidy(cell))) == 1:
            return marks[0]
    return None


def _plain(cell: str, mark: str | None, place: str) -> str:
    text = _tidy(cell)
    marks = _marks(text)
    if not marks and _PLAIN.fullmatch(text):
        return text
    if is_missing(cell):
        shown = f" ({cell.strip()})" if cell.strip() else ""
        raise UsageError(f"{place} has no value{shown}.", "Fill it in, remove the row, or write nan if you mean NaN.")
    if not marks:
        raise UsageError(f"{place} holds {cell[:40]!r}, which is no number.", "Write plain numbers, with no units.")
    if mark and mark not in marks:
        raise UsageError(f"{place} holds {cell!r}, in a column whose decimal mark is {mark!r}.", "Use one mark.")
    if mark is None and len(marks) > 1 and "," in text:
        raise UsageError(
            f"{place} holds {cell!r}, which could be {text.replace(',', '.')} or {text.replace(',', '')}.",
            "Save the file with decimal points and no thousands separators.",
        )
    mark = mark or marks[0]
    return re.sub(rf"(?![{mark}])[,. ']", "", text).replace(",", ".")


def parse(cells: Sequence[str], dtype: str, mark: str | None, place: Callable[[int], str]) -> Array:
    """One column as float64, or as integers if it is whole and `dtype` is. `mark` is the rest of the file's."""
    texts = list(cells)
    if mark == "," or not all(map(_PLAIN.fullmatch, cells)):
        mark = decimal_mark(cells) or mark
        texts = [_plain(cell, mark, place(index)) for index, cell in enumerate(cells)]
    floats = np.array(texts, np.float64)
    for index in np.flatnonzero(np.isinf(floats)).tolist():
        if "inf" not in texts[index].lower():
            raise UsageError(f"{place(index)} holds {cells[index][:40]}, which is too large.", "Check the value.")
    if is_inexact(dtype) or not 2.0**53 <= np.abs(floats).max(initial=0) < 2.0**64:
        return floats
    exact = [Decimal(text) for text in texts]  # float64 would change an identifier above 2**53
    if any(number != int(number) for number in exact):
        return floats
    kind = np.uint64 if min(exact) >= 0 else np.int64
    if not np.iinfo(kind).min <= min(exact) <= max(exact) <= np.iinfo(kind).max:
        raise UsageError(f"{place(int(np.abs(floats).argmax()))} does not fit a 64-bit integer.", "Check the value.")
    return np.array([int(number) for number in exact], kind)


def rounding(array: Array) -> Array:
    """How far writing each value as text may have moved it, judged by the digits that the whole array shows."""
    values = np.where(np.isfinite(array), np.abs(array), 0).astype(np.float64)
    size = 10.0 ** np.floor(np.log10(np.where(values > 0, values, 1)))

    def step(unit: Array | float) -> Array | float:
        # Short values such as 0.5 are more likely exact than rounded, so at least three decimals are assumed.
        for decimals in range(3, 10):
            if np.allclose(np.round(values / unit, decimals), values / unit, rtol=1e-13, atol=0):
                return unit * 10.0**-decimals
        return 0.0

    return np.maximum(step(1.0), step(size) * (values > 0)) / 2
