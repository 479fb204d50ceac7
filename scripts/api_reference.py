"""The Python API, from its signatures and docstrings. `python -m scripts.api_reference` writes docs/api.md."""

import enum
import inspect
import re
from pathlib import Path
from typing import Any

import pydantic

import xrt
from xrt.core.options import FLAGS, spelling

HEAD = """\
# Python API

Made from the code. [CI](ci.md#python) has examples, [finding codes](findings.md) lists the findings, and
[report.schema.json](report.schema.json) has the records inside a report.
"""


def _cell(text: object) -> str:
    return " ".join(str(text).split()).replace("|", "\\|")


def _type(hint: Any) -> str:
    text = hint.__name__ if type(hint) in (type, enum.EnumType) or hasattr(hint, "model_fields") else str(hint)
    if "ndarray" in text:  # NumPy's own spelling fills a screen
        return "a path, an array or a mapping of arrays; or a list of those"
    return _cell(re.sub(r"\b(?:[a-z_]+\.)+|ForwardRef\('|', module='[\w.]+'\)", "", text))


def _table(head: str, rows: list[tuple[str, ...]]) -> str:
    return "\n".join([f"| {head} |", "|---" * len(rows[0]) + "|", *(f"| {' | '.join(row)} |" for row in rows)])


def _entry(name: str, thing: Any) -> list[str]:
    said = inspect.cleandoc(vars(thing).get("__doc__") or thing.__doc__ or "") if name != "Options" else ""
    if inspect.isfunction(thing):
        return [f"```python\n{name}{str(inspect.signature(thing)).replace(chr(39), '')}\n```", said]
    if issubclass(thing, enum.Enum):
        return [", ".join(f"`{each.name}` = `{each.value!r}`" for each in thing)]
    if issubclass(thing, pydantic.BaseModel):
        fields = thing.model_fields.items()
        rows = [(f"`{key}`", f"`{_type(each.annotation)}`", _cell(each.description or "")) for key, each in fields]
        return [inspect.cleandoc(vars(thing).get("__doc__") or ""), _table("Field | Type | Meaning", rows)]
    if name == "CheckOptions":
        rows = [
            (f"`{key}`", f"`{_type(hint)}`", f"`--{spelling(key)}`" if key in FLAGS else "")
            for key, hint in thing.__annotations__.items()
        ]
        return [
            "The keywords of `check`. Each means what [its flag](commands.md#options) does.",
            _table("Keyword | Type | Flag", rows),
        ]
    return [said or "`CheckOptions` as a frozen dataclass, with the defaults filled in."]


def render() -> str:
    names = sorted(set(xrt.__all__) - {"__version__"}, key=lambda name: (name[0].isupper(), name))
    parts = [text for name in names for text in (f"## `xrt.{name}`", *_entry(name, getattr(xrt, name))) if text]
    return "\n".join([HEAD, "\n\n".join(parts), ""])


if __name__ == "__main__":
    (Path(__file__).resolve().parent.parent / "docs" / "api.md").write_text(render())
