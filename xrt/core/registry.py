"""The runtimes and formats that installed packages declare as entry points. xrt's own come the same way."""

from __future__ import annotations

import functools
import re
import tomllib
from dataclasses import dataclass
from importlib.metadata import EntryPoint, distributions, entry_points
from pathlib import Path
from typing import TypeVar

from xrt.core.extension import SOURCE, Format, Runtime

T = TypeVar("T", Runtime, Format)
NAME = r"[a-z][a-z0-9_-]*"
_RESERVED = ("all", "export", "plugin", "model", "unknown")
_CHECKOUT = Path(__file__).parents[2] / "pyproject.toml"


@dataclass(frozen=True)
class Registry:
    runtimes: dict[str, Runtime]
    formats: dict[str, Format]
    # Entry points that cannot be used, and why. They cost only the checks that ask for them.
    broken: dict[str, str]


def _declared(group: str) -> list[EntryPoint]:
    """xrt's own come first. A checkout's installed metadata may be older than its code, so its own list counts."""
    project = tomllib.loads(_CHECKOUT.read_text("utf-8")).get("project", {}) if _CHECKOUT.is_file() else {}
    own = project.get("entry-points", {}).get(group, {}) if project.get("name") == "xrt" else {}
    points = [*(EntryPoint(name, value, group) for name, value in own.items()), *entry_points(group=group)]
    return sorted({point.value: point for point in points}.values(), key=lambda p: not p.value.startswith("xrt."))


def _load(group: str, kind: type[T], broken: dict[str, str]) -> dict[str, T]:
    found: dict[str, T] = {}
    for point in _declared(group):
        try:
            value = point.load()
        except Exception as error:  # another package's import can raise anything
            broken[point.name] = f"{point.value} cannot be imported ({type(error).__name__}: {error})"
            continue
        if not isinstance(value, kind):
            broken[point.name] = f"{point.value} is no xrt.extend.{kind.__name__}"
        elif value.name in (*found, *_RESERVED) or not re.fullmatch(NAME, value.name):
            broken[point.name] = f"the name {value.name!r} of {point.value} is taken, or is not a lower-case word"
        else:
            found[value.name] = value
    return found


@functools.cache
def installed() -> Registry:
    broken: dict[str, str] = {}
    formats, runtimes = _load("xrt.formats", Format, broken), _load("xrt.runtimes", Runtime, broken)
    for runtime in [each for each in runtimes.values() if each.format not in formats]:
        broken[runtime.name] = f"it reads the format {runtime.format!r}, which no package declares"
        del runtimes[runtime.name]
    ordered = sorted(runtimes.values(), key=lambda each: (not each.default, each.format != SOURCE, each.name))
    return Registry({runtime.name: runtime for runtime in ordered}, formats, broken)


def runtimes() -> list[Runtime]:
    return list(installed().runtimes.values())


def is_present(runtime: Runtime) -> bool:
    return any(next(iter(distributions(name=name)), None) for name in runtime.packages)


def families() -> dict[str, str]:
    """Each family, with its name as a sentence has it."""
    return {runtime.family: runtime.title for runtime in reversed(runtimes())}


def packages() -> list[str]:
    return [name for runtime in runtimes() for name in runtime.packages]


def flags() -> dict[str, str]:
    return {name: effect for runtime in runtimes() for name, effect in runtime.flags.items()}


def variables() -> dict[str, str]:
    """What xrt's own runtimes need set. Any worker of xrt's may import them."""
    return {
        name: value
        for runtime in runtimes()
        if runtime.default or runtime.witness
        for name, value in runtime.variables.items()
    }
