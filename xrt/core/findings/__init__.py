"""Every finding is made here, by a function whose name is its `code` and whose arguments are its `evidence`.

Programs and accept rules match on codes, so a function's name never changes. docs/findings.md lists them.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec

from pydantic import JsonValue

from xrt.core.report import Culprit, DepthPoint, Finding, Kind, Severity, encodable

P = ParamSpec("P")


def _plain(value: object) -> JsonValue:
    if isinstance(value, Finding):
        return {"code": value.code, **value.evidence}
    if dataclasses.is_dataclass(value):
        return _plain(vars(value))
    if isinstance(value, Mapping):
        return {encodable(str(key)): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return encodable(str(value))


def coded(make: Callable[P, Finding]) -> Callable[P, Finding]:
    code, signature = make.__name__.replace("_", "-"), inspect.signature(make)

    @functools.wraps(make)
    def made(*args: P.args, **kwargs: P.kwargs) -> Finding:
        return make(*args, **kwargs).but(code=code, evidence=_plain(signature.bind(*args, **kwargs).arguments))

    return made


def error(kind: Kind, culprit: Culprit, message: str, **fields: Any) -> Finding:
    return Finding(severity=Severity.ERROR, kind=kind, culprit=culprit, message=message, **fields)


def warning(kind: Kind, culprit: Culprit, message: str, **fields: Any) -> Finding:
    return Finding(severity=Severity.WARNING, kind=kind, culprit=culprit, message=message, **fields)


def note(kind: Kind, culprit: Culprit, message: str, **fields: Any) -> Finding:
    return Finding(severity=Severity.NOTE, kind=kind, culprit=culprit, message=message, **fields)


def doubt(kind: Kind, culprit: Culprit, message: str, **fields: Any) -> Finding:
    """A warning that keeps the verdict from being a pass."""
    return warning(kind, culprit, message, inconclusive=True, **fields)


def with_evidence(finding: Finding, **more: object) -> Finding:
    return finding.but(evidence={**finding.evidence, **{key: _plain(value) for key, value in more.items()}})


@dataclass(frozen=True)
class Notes:
    """What a step has to report. Steps return these, and a command adds them up."""

    findings: Sequence[Finding] = ()
    unchecked: Sequence[str] = ()
    # Properties that the source has and every target kept.
    properties: Sequence[str] = ()
    # Default targets that cannot take this model.
    skipped: Sequence[str] = ()
    depth: Sequence[DepthPoint] = ()
    # A time limit, a kill or a crash stopped some step, so another run may say more.
    cut_short: bool = False

    def __add__(self, other: Notes) -> Notes:
        return Notes(
            (*self.findings, *other.findings),
            (*self.unchecked, *other.unchecked),
            (*self.properties, *other.properties),
            (*self.skipped, *other.skipped),
            self.depth or other.depth,
            self.cut_short or other.cut_short,
        )
