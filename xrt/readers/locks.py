"""Read the versions that a Cargo.lock, a Python lock file or a requirements file asks for."""

from __future__ import annotations

import json
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from xrt.core import registry
from xrt.core.errors import UsageError
from xrt.core.wording import listed
from xrt.readers.text import read_text

_KINDS = "Give a Cargo.lock, requirements.txt, uv.lock, poetry.lock, pdm.lock, pylock.toml or Pipfile.lock."
Pin = tuple[str, str]


def _requirements(path: Path, text: str, seen: set[Path]) -> Iterator[Pin]:
    for line in re.sub(r"\\\r?\n", " ", text).splitlines():
        line = re.sub(r"(^|\s)#.*", "", line).strip()
        if included := re.fullmatch(r"(?:-[rc]\s*|--(?:requirement|constraint)[ =]\s*)(.+)", line):
            yield from _pins(path.parent / included[1].strip("\"'"), seen)
        elif line and not line.startswith("-"):
            try:
                wanted = Requirement(re.split(r"\s--", line)[0])
            except InvalidRequirement:
                # A path or an address names no version, but a slip in a runtime's own line must not pass unseen.
                yield re.split(r"[^\w.-]", line)[0], line
                continue
            if wanted.specifier and not (wanted.marker and not wanted.marker.evaluate({"extra": ""})):
                yield wanted.name, str(wanted.specifier)


def _pins(path: Path, seen: set[Path]) -> Iterator[Pin]:
    if path.resolve() in seen:
        return
    seen.add(path.resolve())
    try:
        text = read_text(path, [])
        if text.lstrip().startswith("{"):
            yield from (
                (name, each["version"]) for name, each in json.loads(text)["default"].items() if "version" in each
            )
        elif re.search(r"^\[\[packages?\]\]", text, re.M):
            tables = tomllib.loads(text)
            packages = tables.get("package") or tables["packages"]
            yield from ((each["name"], f"=={each['version']}") for each in packages if "version" in each)
        else:
            yield from _requirements(path, text, seen)
    except OSError as error:
        raise UsageError(f"--versions-from: {path} cannot be read: {error.strerror}.", "Check the path.") from error
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UsageError(f"--versions-from: {path} is damaged, or no lock file.", _KINDS) from error


def versions_in(path: Path) -> dict[str, list[str]]:
    """The specifiers that the file gives each runtime. A lock file may hold several releases of one."""
    names = {
        canonicalize_name(name): runtime.name
        for runtime in registry.runtimes()
        for name in ((*runtime.packages, *runtime.releases.crates) if runtime.releases else ())
    }
    found: dict[str, list[SpecifierSet]] = {}
    for name, text in _pins(path, set()):
        if runtime := names.get(canonicalize_name(name)):
            try:
                found.setdefault(runtime, []).append(SpecifierSet(text))
            except InvalidSpecifier:
                hint = f"Write it as {name}==1.2.3, or name the release with --on."
                raise UsageError(f"--versions-from: {path} gives {name} no released version: {text}.", hint) from None
    if not found:
        wheels = listed(runtime.releases.wheel for runtime in registry.runtimes() if runtime.releases)
        raise UsageError(f"--versions-from: {path} gives the version of none of {wheels}.", _KINDS)
    return {runtime: _joined(specifiers) for runtime, specifiers in found.items()}


def _joined(specifiers: list[SpecifierSet]) -> list[str]:
    """Exact releases each stand alone. Without any, the ranges of several lines all hold at once."""
    exact = [str(one) for each in specifiers for one in each if one.operator == "==" and "*" not in one.version]
    return list(dict.fromkeys(exact)) or [",".join(map(str, specifiers))]
