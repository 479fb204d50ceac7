"""Read `[tool.xrt]` from pyproject.toml: settings for the project, and its models with their own."""

from __future__ import annotations

import difflib
import glob
import os
import re
import sys
import tomllib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from xrt.core import acceptance
from xrt.core.errors import UsageError
from xrt.core.options import parse_pairs
from xrt.readers.text import read_text

VERSION = 1
REPORTS = ("json", "junit", "html", "markdown")
PAIRED = ("shape", "range", "value", "expect", "map", "state")

_SWITCH, _WHOLE, _NUMBER = "true or false", "a whole number", "a number"
_TEXT, _PATH, _TEXTS, _PAIRS = "text in quotation marks", "a path in quotation marks", "a list of texts", "a table"
_TYPES: dict[str, tuple[type, ...]] = {
    _SWITCH: (bool,),
    _WHOLE: (int,),
    _NUMBER: (int, float),
    _TEXT: (str,),
    _PATH: (str,),
    _TEXTS: (list, str),
    _PAIRS: (dict, list, str),
}
OPTION_KEYS = {
    **dict.fromkeys(("only-inputs", "stock", "thorough", "strict", "no-cache", "trust"), _SWITCH),
    **dict.fromkeys(("opset", "seed"), _WHOLE),
    **dict.fromkeys(("atol", "rtol", "timeout", "diagnosis-time"), _NUMBER),
    **dict.fromkeys(("signature", "python"), _TEXT),
    **dict.fromkeys(("inputs", "on", "from", "to"), _TEXTS),
    **dict.fromkeys(PAIRED, _PAIRS),
    "out": _PATH,
}
_COMMAND_KEYS = {"jobs": _WHOLE, "scheduler": _TEXT, **dict.fromkeys(REPORTS, _PATH)}
_PROJECT_KEYS = {**OPTION_KEYS, **_COMMAND_KEYS, "version": _WHOLE, "models": None}
_MODEL_KEYS = {**OPTION_KEYS, "path": _PATH, "name": _TEXT, "onnx": _PATH, "accept": None}
_SECTION = re.compile(r"""^\s*\[*\s*["']?tool["']?\s*\.\s*["']?xrt(?![\w-])""", re.M | re.I)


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


def _located(path: str, root: Path) -> str:
    if sys.getfilesystemencoding() == "ascii":  # a bare container's locale, whose files still have UTF-8 names
        path = os.fsdecode(path.encode(errors="surrogateescape"))
    return path if path == "-" else str(root / os.path.expanduser(path))


def _input(text: str, root: Path) -> str:
    name, equals, rest = text.partition("=")
    return f"{name}={_located(rest, root)}" if equals and not (root / text).exists() else _located(text, root)


def _pairs(key: str, value: Any, where: str) -> dict[str, Any]:
    """`shape = { x = [1, 4] }`, or the command line's own spelling: `shape = ["x=1,4"]`."""
    if isinstance(value, dict):
        if nested := next((name for name, item in value.items() if isinstance(item, dict)), None):
            raise UsageError(f"{where} has a table for {nested}.", "Put a name that has dots in quotation marks.")
        lists = {name: item if isinstance(item, list) else [item] for name, item in value.items()}
        if key == "value" and all(lists.values()):
            return lists
        joiner = ":" if key in ("range", "expect") else ","
        value = [f"{name}={joiner.join(map(str, items))}" for name, items in lists.items()]
    try:
        return parse_pairs(key, [value] if isinstance(value, str) else map(str, value))
    except UsageError as error:
        raise UsageError(f"{where}: {error.message}", error.hint) from None


def _value(key: str, kind: str, value: Any, where: str, root: Path) -> Any:
    items = [value] if isinstance(value, str) else value
    if type(value) not in _TYPES[kind] or value == "" or (kind == _TEXTS and any(type(i) is not str for i in items)):
        shown = str(value).lower() if isinstance(value, bool) else repr(value)
        raise UsageError(f"{where} is {shown}.", f"Give {kind}.")
    if kind in (_PATH, _TEXTS) and any(re.search(r"[\x00-\x1f]", item) for item in items):
        raise UsageError(f"{where} is {value!r}, where a backslash began an escape.", "Write paths with /.")
    if kind == _PAIRS:
        return _pairs(key, value, where)
    if kind == _TEXTS:
        return [_input(item, root) for item in items] if key == "inputs" else items
    if key == "python" and os.path.dirname(value):  # a bare name is looked up on PATH
        return os.path.abspath(_located(value, root))
    return _located(value, root) if kind == _PATH else value


def _unknown(key: str, known: Collection[str], where: str) -> UsageError:
    if key in _MODEL_KEYS:
        hint = "It belongs to one model: move it under [[tool.xrt.models]]."
    elif key in _PROJECT_KEYS:
        hint = "It is for the whole project: move it to [tool.xrt], above the first model."
    elif near := difflib.get_close_matches(key.lower().strip("- "), known, 1):
        hint = f"Did you mean {near[0]}?"
    else:
        hint = f"Choose from: {', '.join(sorted(known))}."
    return UsageError(f"{where} has the unknown key {key}.", hint)


def _settings(table: Any, known: Mapping[str, str | None], where: str, root: Path) -> dict[str, Any]:
    """The table's checked values, by the names that `Options` has for them."""
    if not isinstance(table, dict):
        raise UsageError(f"{where} is no table.", "Write [tool.xrt] for the project, [[tool.xrt.models]] for a model.")
    settings = {}
    for written, value in table.items():
        key = written.replace("_", "-")
        if key not in known:
            raise _unknown(written, known, where)
        name, kind = "from_" if key == "from" else key.replace("-", "_"), known[key]
        if name in settings:
            raise UsageError(f"{where} has {key} twice.", "Remove one.")
        settings[name] = _value(key, kind, value, f"{where} {key}", root) if kind else value
    return settings


def _entries(model: Any, where: str, root: Path) -> Iterator[Entry]:
    options = _settings({"path": model} if isinstance(model, str) else model, _MODEL_KEYS, where, root)
    if "path" not in options:
        raise UsageError(f"{where} has no path.", 'Add path = "model.keras".')
    path, name, rules = options.pop("path"), options.pop("name", None), options.pop("accept", [])
    if name and (re.search(r"[/\\\x00-\x1f]", name) or name.startswith(".")):
        raise UsageError(f"{where} has the name {name!r}, which cannot name its run folder.", "Use a plain word.")
    rules = [rules] if isinstance(rules, dict) else rules
    if not isinstance(rules, list) or not all(isinstance(rule, dict) for rule in rules):
        raise UsageError(f"{where} accept is no list of tables.", "Write each under [[tool.xrt.models.accept]].")
    for number, rule in enumerate(rules, 1):
        acceptance.validate(rule, f"{where}, accepted finding {number},")
    options |= {"accepted": rules} if rules else {}
    pattern = model if isinstance(model, str) else model["path"]
    if not re.search(r"[*?[]", pattern) or os.path.exists(path):
        yield Entry(path, name, options)
        return
    found = sorted(glob.glob(os.path.expanduser(pattern), root_dir=root, recursive=True))
    # A pattern that matches nothing stays, so that it is reported as missing and not passed over.
    yield from (Entry(_located(match, root), name, options) for match in found or [pattern])


def _section(file: Path, required: bool) -> Any:
    """The file's [tool.xrt]. A broken file that has none is some other tool's business."""
    try:
        text = read_text(file, [])
    except (OSError, UsageError) as error:
        if not required and (isinstance(error, OSError) or b"xrt" not in file.read_bytes()):
            return None
        if isinstance(error, UsageError):
            raise
        raise UsageError(f"{file} cannot be read: {error.strerror}.", "Check the path.") from error
    if not required and "xrt" not in text.lower():
        return None
    try:
        tools = tomllib.loads(text).get("tool")
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        if not required and not _SECTION.search(text):
            return None
        raise UsageError(f"{file} is not valid TOML: {error}.", _toml_hint(text, str(error))) from error
    if isinstance(tools, dict) and "xrt" in tools:
        return tools["xrt"]
    if slip := re.search(r"^\s*\[+\s*(tools?\.xrt|xrt)(?![\w-])", text, re.M | re.I):
        raise UsageError(f"{file} has the section [{slip[1]}].", "Spell it [tool.xrt].")
    if required:
        raise UsageError(f"{file} has no [tool.xrt] section.", "Add one, or drop --config.")
    return None


def _toml_hint(text: str, error: str) -> str:
    number = re.search(r"at line (\d+)", error)
    line = text.split("\n")[int(number[1]) - 1] if number else text.rstrip().rpartition("\n")[2]
    slips = {
        r"[\u201c\u201d\u2018\u2019]": "Use straight quotation marks",
        r"[\xa0\u200b\u202f]": "Replace the no-break or invisible space",
        r'"[^"]*\\': "Write paths with /",
        r"=\s*(?!true|false)(?i:true|false|yes|no|on|off)\b": "Write true or false",
        r"=\s*\d+,\d": "Use a decimal point",
    }
    advice = next((advice for slip, advice in slips.items() if re.search(slip, line)), "Mend this line")
    return f"{advice}: {line.strip()[:80]}"


def _read(file: Path, table: Any) -> Config:
    where, root = f"{file}: [tool.xrt]", file.parent
    # A newer format may have keys that this one lacks, and its version is the better message.
    if isinstance(table, dict) and type(version := table.get("version")) is int and version != VERSION:
        raise UsageError(f"{where} is version {version}, and this xrt reads {VERSION}.", "Upgrade xrt, or correct it.")
    settings = _settings(table, _PROJECT_KEYS, where, root)
    settings.pop("version", None)
    models = settings.pop("models", [])
    if isinstance(models, dict) and models and all(isinstance(model, dict) for model in models.values()):
        models = [{"name": name, **model} for name, model in models.items()]  # [tool.xrt.models.NAME]
    entries = [
        entry
        for number, model in enumerate(models if isinstance(models, list) else [models], 1)
        for entry in _entries(model, f"{where} model {number}", root)
    ]
    command = {key: settings.pop(key) for key in _COMMAND_KEYS if key in settings}
    return Config(file, settings, command, tuple(entries))


def load(file: str | None = None) -> Config:
    """`file`, or else the nearest pyproject.toml with [tool.xrt], looking no higher than the repository's root."""
    if file is not None:
        return _read(Path(file), _section(Path(file), required=True))
    for folder in (Path.cwd(), *Path.cwd().parents):
        candidate = Path(os.path.relpath(folder / "pyproject.toml"))
        if (table := _section(candidate, required=False)) is not None:
            return _read(candidate, table)
        if os.path.exists(folder / ".git"):
            break
    return Config()
