"""Hold a table that the user wrote to its type, and word the first slip for them."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict

from xrt.core.errors import UsageError

Text = Annotated[str, Field(pattern=r"\S")]
# What to give instead, by the first word of pydantic's name for the slip.
_WANTED = {"bool": "true or false", "int": "a whole number", "float": "a number", "string": "text in quotation marks"}


def validated(keys: Mapping[str, Any], table: object, where: str, hints: Mapping[str, str], context: Any = None) -> Any:
    """`keys` has each key's type. `hints` has the next step for a key that is missing, or belongs elsewhere."""
    shape = with_config(ConfigDict(extra="forbid"))(TypedDict("Table", keys, total=False))  # type: ignore[operator]
    try:
        return TypeAdapter(shape).validate_python(table, strict=True, context=context)
    except ValidationError as error:
        slip = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")  # a misspelt key is missing too
    if not slip["loc"]:
        raise UsageError(f"{where} is no table.", "Write its keys under one heading, or between { and }.")
    key, given = str(slip["loc"][0]), slip["input"]
    if slip["type"] == "missing":
        raise UsageError(f"{where} gives no {key}.", hints[key])
    if slip["type"] == "extra_forbidden":
        near = difflib.get_close_matches(key.lower().strip("- "), keys, 1)
        hint = f"Did you mean {near[0]}?" if near else f"Choose from: {', '.join(sorted(keys))}."
        raise UsageError(f"{where} has the unknown key {key}.", hints.get(key, hint))
    wanted = _WANTED.get(slip["type"].partition("_")[0], 'a list, such as ["a", "b"]')
    hint = str(slip.get("ctx", {}).get("error", f"Give {wanted}."))
    raise UsageError(f"{where} {key} is {str(given).lower() if isinstance(given, bool) else repr(given)}.", hint)
