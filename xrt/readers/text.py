"""Decode a text file as editors and spreadsheets save it."""

import json
import re
from pathlib import Path

from xrt.core.errors import UsageError


def read_text(path: Path, notes: list[str]) -> str:
    """The file's text, with plain line ends."""
    from bs4 import UnicodeDammit

    if not (data := path.read_bytes()):
        return ""
    # A fixed order: statistical detectors take a few rows of numbers for Chinese, or a column BMI for a bitmap.
    decoded = UnicodeDammit(data, user_encodings=[json.detect_encoding(data), "Windows-1252", "Latin-1"])
    text = re.sub(r"\r\r\n|\r\n?", "\n", (decoded.unicode_markup or "").lstrip("\ufeff").rstrip("\x1a"))
    if "\0" in text:
        raise UsageError(f"{path} holds zero bytes, so it is damaged or no text file.", "Save it again as UTF-8.")
    if not (encoding := decoded.original_encoding or "utf-8").startswith("utf"):
        line = data.decode(errors="replace").partition("\ufffd")[0].count("\n") + 1
        if not data.decode(errors="ignore").isascii():  # UTF-8 beside the invalid byte means a mixture or damage
            raise UsageError(f"{path} is not UTF-8 text at line {line}.", "Save it as UTF-8.")
        notes.append(f"{path} is not UTF-8 (line {line}), so it was read as {encoding.title()}.")
    # Pasted from a chat or a README. The fence's line stays, so that line numbers hold.
    fenced = re.fullmatch(r"```\w*(\n.*\n)```\s*", text, re.S)
    return fenced[1] if fenced else text
