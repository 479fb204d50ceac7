"""Small pieces of wording that findings share."""

from __future__ import annotations

import re
from collections.abc import Iterable

_NOISE = re.compile(r"\{\{function_node \S+\}\} ?|\[\[.*?\]\]+|\[Op:\S+\]|\x1b\[\d+m")
_GIST_LENGTH = 320
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Names come from the model, and must not be able to move the cursor or recolour the terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def gist(message: str) -> str:
    """A library's error as one line, without its stack and source paths. The whole of it is in the run's logs."""
    message = re.split(r"\n\s*(?:Stack backtrace|Arguments received by|Call arguments received)", message)[0]
    lines = [line.strip() for line in message.splitlines() if line.strip() and not line.lstrip().startswith("File ")]
    if any(line.startswith(("Graph execution error", "in user code")) for line in lines):
        lines = [
            line for line in lines if not line.startswith(("Graph execution", "Detected at", "<stack", "[[", "in user"))
        ]
    lines = [re.sub(r"^\d+: ", "", line) for line in lines if line != "Caused by:"]
    text = re.sub(r"\s+", " ", _NOISE.sub("", "; ".join(lines))).strip(" .;")
    if len(text) > _GIST_LENGTH:  # the cause is usually last
        text = f"{text[: _GIST_LENGTH // 2]} ... {text[-_GIST_LENGTH // 2 :]}"
    return text


def listed(items: Iterable[object], most: int | None = None) -> str:
    """`a`, `a and b`, or `a, b and 3 more`."""
    texts = list(dict.fromkeys(map(str, items)))
    if most is not None and len(texts) > most + 1:
        texts = [*texts[:most], f"{len(texts) - most} more"]
    return " and ".join(filter(None, [", ".join(texts[:-1]), *texts[-1:]]))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def number(value: float | str | None, beside: float | str | None = None) -> str:
    """`value` with as few digits as tell it from `beside`."""
    if not isinstance(value, float):
        return repr(value)
    if value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    for digits in (4, 6, 9):
        if not isinstance(beside, float) or f"{value:.{digits - 1}g}" != f"{beside:.{digits - 1}g}":
            break
    return f"{value:.{digits}g}"


def sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}."


# What coverage counts: each key of a report's `counts`, and its words on screen.
COUNTED = {
    "weighted layers": "weighted layers used",
    "channels": "ReLU channels fired",
    "threshold sides": "branches of clamps and comparisons taken",
    "table rows": "table rows read",
}
