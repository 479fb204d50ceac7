"""The shape of a rule that accepts a known finding."""

from collections.abc import Sequence
from typing import Annotated, Required, TypedDict

from pydantic import Field

from xrt.core import registry
from xrt.core.errors import UsageError
from xrt.core.report import Culprit, Kind
from xrt.core.validation import Text, validated


class Acceptance(TypedDict, total=False):
    """A known finding. Every key that is given must match. Give `code`, or else `kind` and one more."""

    reason: Required[Text]
    code: Text
    kind: Text
    culprit: Text
    targets: Annotated[Sequence[Text], Field(min_length=1)]
    layer: Text
    node: Text
    op: Text
    message: Text


def validate(given: object, origin: str) -> None:
    """Raises `UsageError`, whose message begins with `origin`."""
    keys = Acceptance.__annotations__
    rule = validated(keys, given, origin, {"reason": 'Add reason = "...", for whoever reads the report later.'})
    if "code" not in rule and ("kind" not in rule or len(rule) < 3):
        hint = f"Give the finding's code, or its kind and one of {', '.join([*keys][3:])}."
        raise UsageError(f"{origin} would hide new faults too.", hint)
    for key, choices in (("kind", list(Kind)), ("culprit", [*dict.fromkeys([*Culprit, *registry.families()])])):
        if key in rule and rule[key] not in choices:
            raise UsageError(f"{origin} has the unknown {key} {rule[key]}.", f"Choose from: {', '.join(choices)}.")
