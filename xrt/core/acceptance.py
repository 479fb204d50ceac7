"""The shape of a rule that accepts a known finding."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypedDict

from xrt.core.errors import UsageError
from xrt.core.report import Culprit, Kind


class Acceptance(TypedDict):
    """A known finding. Every key that is given must match. Give `code`, or else `kind` and one more."""

    reason: str
    code: NotRequired[str]
    kind: NotRequired[str]
    culprit: NotRequired[str]
    targets: NotRequired[Sequence[str]]
    layer: NotRequired[str]
    node: NotRequired[str]
    op: NotRequired[str]
    message: NotRequired[str]


KEYS = tuple(Acceptance.__annotations__)


def _check_key(key: str, value: object, origin: str) -> None:
    if key not in KEYS:
        raise UsageError(f"{origin} has the unknown key {key}.", f"Choose from: {', '.join(KEYS)}.")
    texts = value if key == "targets" else [value]
    if not (isinstance(texts, list | tuple) and texts and all(isinstance(t, str) and t.strip() for t in texts)):
        wanted = 'a list, such as ["tract"]' if key == "targets" else "some text"
        raise UsageError(f"{origin} has {key} = {value!r}.", f"Give {wanted}.")


def validate(rule: Mapping[str, Any], origin: str) -> None:
    """Raises `UsageError`, whose message begins with `origin`."""
    for key, value in rule.items():
        _check_key(key, value, origin)
    if "reason" not in rule:
        raise UsageError(f"{origin} gives no reason.", 'Add reason = "...", for whoever reads the report later.')
    if "code" not in rule and ("kind" not in rule or len(rule) < 3):
        hint = f"Give the finding's code, or its kind and one of {', '.join(KEYS[3:])}."
        raise UsageError(f"{origin} would hide new faults too.", hint)
    for key, choices in (("kind", list(Kind)), ("culprit", list(Culprit))):
        if key in rule and rule[key] not in choices:
            raise UsageError(f"{origin} has the unknown {key} {rule[key]}.", f"Choose from: {', '.join(choices)}.")
