"""Decode a text file as editors and spreadsheets save it."""

from __future__ import annotations

import codecs
import re
from pathlib import Path

from xrt.core.errors import UsageError

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def _encoding(data: bytes) -> str:
    if marked := next((name for mark, name in _MARKS if data.startswith(mark)), None):
        return marked
    even, odd = data[0:400:2], data[1:400:2]
    if odd and odd.count(0) > len(odd) / 2 > even.count(0):
        return "utf-16-le"
    return "utf-16-be" if even and even.count(0) > len(even) / 2 > odd.count(0) else "utf-8"


def read_text(path: Path, notes: list[str]) -> str:
    """The file's text, with plain line ends."""
    data = path.read_bytes()
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        wrong = UsageError(f"{path} is not {encoding.upper()} text at line {line}.", "Save it as UTF-8.")
        # Valid UTF-8 beyond ASCII, beside the invalid byte, means a mixture or damage and no older encoding.
        if encoding != "utf-8" or not data.decode(errors="ignore").isascii():
            raise wrong from error
        try:
            text = data.decode("cp1252")
        except UnicodeDecodeError:
            raise wrong from error
        notes.append(f"{path} is not UTF-8 (line {line}), so it was read as Windows-1252.")
    text = text.lstrip("\ufeff").rstrip("\x1a")
    if "\0" in text:
        raise UsageError(f"{path} holds zero bytes, so it is damaged or no text file.", "Save it again as UTF-8.")
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    # Pasted from a chat or a README. The fence's line stays, so that line numbers hold.
    fenced = re.fullmatch(r"```\w*(\n.*\n)```\s*", text, re.S)
    return fenced[1] if fenced else text
