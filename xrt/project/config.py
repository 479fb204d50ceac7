"""Read `[tool.xrt]` from pyproject.toml: settings for the project, and its models with their own."""

from __future__ import annotations

import functools
import glob
import os
import re
import sys
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Required

from pydantic import AfterValidator, BeforeValidator, PlainValidator, ValidationInfo

from xrt.core import acceptance
from xrt.core.errors import UsageError
from xrt.core.options import COMMAND_FLAGS, FLAGS, parse_pairs, spelling
from xrt.core.validation import Text, validated
from xrt.readers.text import read_text

VERSION = 1
_HEADING = re.compile(rb"^[^\w#]*tool\W+xrt(?![\w-])", re.M | re.I)
_TOML_HINT = "Write true or false in lower case, paths with /, a decimal point, and plain spaces and quotation marks."


@dataclass(frozen=True)
class Entry:
    """One configured model. `options` are fields of `Options`."""

    path: str
    name: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Config:
    """Every path is relative to the working folder, or absolute. `command` holds reports, jobs and scheduler."""

    file: Path | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    command: Mapping[str, Any] = field(default_factory=dict)
    models: tuple[Entry, ...] = ()


def _located(path: str, root: Any) -> str:
    if sys.getfilesystemencoding() == "ascii":  # a bare container's locale, whose files still have UTF-8 names
        path = os.fsdecode(path.encode(errors="surrogateescape"))
    return path if path == "-" else str(root / os.path.expanduser(path))


def _unescaped(text: str) -> str:
    if re.search(r"[\x00-\x1f]", text):
        raise ValueError("A backslash began an escape there. Write paths with /.")
    return text


def _input(text: str, info: ValidationInfo[Path]) -> str:
    root, (name, equals, rest) = info.context, text.partition("=")
    return f"{name}={_located(rest, root)}" if equals and not (root / text).exists() else _located(text, root)


def _interpreter(text: str, info: ValidationInfo[Path]) -> str:
    return os.path.abspath(_located(text, info.context)) if os.path.dirname(text) else text  # a bare name is on PATH


def _folder_name(text: str) -> str:
    if re.search(r"^\.|[/\\\x00-\x1f]", text):
        raise ValueError("That cannot name its run folder. Use a plain word.")
    return text


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _pairs(option: str, value: Any) -> dict[str, Any]:
    """`shape = { x = [1, 4] }`, or the command line's own spelling: `shape = ["x=1,4"]`."""
    if isinstance(value, dict):
        if any(isinstance(item, dict) for item in value.values()):
            raise ValueError("Put a name that has dots in quotation marks.")
        lists = {name: _listed(item) for name, item in value.items()}
        if option == "value" and all(lists.values()):
            return lists
        joiner = ":" if ":" in FLAGS[option].metavar else ","
        value = [f"{name}={joiner.join(map(str, items))}" for name, items in lists.items()]
    try:
        return parse_pairs(option, map(str, _listed(value)))
    except UsageError as error:
        raise ValueError(str(error)) from None


_Plain = Annotated[Text, AfterValidator(_unescaped)]
_Path = Annotated[_Plain, AfterValidator(lambda text, info: _located(text, info.context))]
_BY_KIND: dict[type, Any] = {str: Text, os.PathLike: _Path, Sequence: Annotated[list[_Plain], BeforeValidator(_listed)]}
_TYPES = {spelling(name): _BY_KIND.get(flag.kind, flag.kind) for name, flag in (FLAGS | COMMAND_FLAGS).items()} | {
    **{name: Annotated[Any, PlainValidator(functools.partial(_pairs, name))] for name in FLAGS if FLAGS[name].parse},
    "inputs": Annotated[list[Annotated[_Plain, AfterValidator(_input)]], BeforeValidator(_listed)],
    "python": Annotated[Text, AfterValidator(_interpreter)],
}
_PROJECT = {key: hint for key, hint in _TYPES.items() if key != "onnx"} | {"version": int, "models": Any}
_MODEL = {key: hint for key, hint in _TYPES.items() if key not in COMMAND_FLAGS}
_MODEL |= {"path": Required[_Plain], "name": Annotated[Text, AfterValidator(_folder_name)], "accept": Any}
_HINTS = {
    **dict.fromkeys(_MODEL.keys() - _PROJECT, "It belongs to one model: put it under [[tool.xrt.models]]."),
    **dict.fromkeys(_PROJECT.keys() - _MODEL, "It is for the whole project: move it to [tool.xrt], above the models."),
    "path": 'Give each model its path = "model.keras" under [[tool.xrt.models]].',
}


def _settings(table: Any, keys: Mapping[str, Any], where: str, root: Path) -> dict[str, Any]:
    """The table's checked values, by the names that `Options` has for them."""
    dashed = {key.replace("_", "-"): value for key, value in table.items()} if isinstance(table, dict) else table
    if isinstance(table, dict) and (twice := [key for key in table if "_" in key and key.replace("_", "-") in table]):
        raise UsageError(f"{where} has {spelling(twice[0])} twice.", "Remove one.")
    names = {spelling(name): name for name in FLAGS}
    return {names.get(key, key): value for key, value in validated(keys, dashed, where, _HINTS, root).items()}


def _entries(model: Any, where: str, root: Path) -> list[Entry]:
    options = _settings({"path": model} if isinstance(model, str) else model, _MODEL, where, root)
    pattern, name, rules = options.pop("path"), options.pop("name", None), _listed(options.pop("accept", []))
    for number, rule in enumerate(rules, 1):
        acceptance.validate(rule, f"{where}, accepted finding {number},")
    options |= {"accepted": rules} if rules else {}
    literal = os.path.exists(_located(pattern, root))
    found = [] if literal else sorted(glob.glob(os.path.expanduser(pattern), root_dir=root, recursive=True))
    # A pattern that matches nothing stays, so that it is reported as missing and not passed over.
    return [Entry(_located(match, root), name, options) for match in found or [pattern]]


def _section(file: Path, named: bool) -> Any:
    """The file's [tool.xrt], or None. A broken file with none is another tool's business, unless `named`."""
    try:
        tools = tomllib.loads(text := read_text(file, [])).get("tool")
    except OSError as error:
        if not named:
            return None
        raise UsageError(f"{file} cannot be read: {error.strerror}.", "Check the path.") from error
    except (UsageError, tomllib.TOMLDecodeError, RecursionError) as error:
        if not named and not _HEADING.search(file.read_bytes().replace(b"\0", b"")):  # UTF-16 pads with zeros
            return None
        raise UsageError(f"{file} is not valid TOML: {str(error).rstrip('.')}.", _TOML_HINT) from error
    if isinstance(tools, dict) and "xrt" in tools:
        return tools["xrt"]
    if slip := re.search(r"^\s*\[+\s*(tools?\.xrt|xrt)(?![\w-])", text, re.M | re.I):
        raise UsageError(f"{file} has the section [{slip[1]}].", "Spell it [tool.xrt].")
    if named:
        raise UsageError(f"{file} has no [tool.xrt] section.", "Add one, or drop --config.")
    return None


def _read(file: Path, table: Any) -> Config:
    where, root = f"{file}: [tool.xrt]", file.parent
    # A newer format may have keys that this one lacks, and its version is the better message.
    if isinstance(table, dict) and type(version := table.get("version")) is int and version != VERSION:
        raise UsageError(f"{where} is version {version}, and this xrt reads {VERSION}.", "Upgrade xrt, or correct it.")
    settings = _settings(table, _PROJECT, where, root)
    settings.pop("version", None)
    models = settings.pop("models", [])
    if isinstance(models, dict) and models and all(isinstance(model, dict) for model in models.values()):
        models = [{"name": name, **model} for name, model in models.items()]  # [tool.xrt.models.NAME]
    entries = [e for n, model in enumerate(_listed(models), 1) for e in _entries(model, f"{where} model {n}", root)]
    command = {key: settings.pop(key) for key in COMMAND_FLAGS if key in settings}
    return Config(file, settings, command, tuple(entries))


def load(file: str | None = None) -> Config:
    """`file`, or else the nearest pyproject.toml with [tool.xrt], looking no higher than the repository's root."""
    if file is not None:
        return _read(Path(file), _section(Path(file), named=True))
    for folder in (Path.cwd(), *Path.cwd().parents):
        candidate = Path(os.path.relpath(folder / "pyproject.toml"))
        if (table := _section(candidate, named=False)) is not None:
            return _read(candidate, table)
        if os.path.exists(folder / ".git"):
            break
    return Config()
