"""Decide which models to check, and how. Flags win over a model's settings, and those over the project's."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from xrt.commands.session import default_folder
from xrt.core.errors import UsageError
from xrt.core.options import FLAGS, Options, StrPath
from xrt.core.targets import Roster
from xrt.project.batch import unique_names
from xrt.project.config import Config, Entry
from xrt.project.jobs import Job
from xrt.sources.forms import model_name

_EXPORTS = {name for name, flag in FLAGS.items() if flag.is_for("export")}


def _overlaid(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    tables = [name for name, flag in FLAGS.items() if flag.kind is Mapping and name in below and name in above]
    merged = {**below, **above, **{name: {**below[name], **above[name]} for name in tables}}
    for wins, loses in (("onnx", "stock"), ("stock", "onnx")):
        if above.get(wins) and loses not in above:
            merged.pop(loses, None)
    return merged


def _configured(model: str, config: Config) -> list[Entry]:
    """The entries for a model that is given by its path, or by its name in the configuration."""
    listed = [entry for entry in config.models if os.path.realpath(entry.path) == os.path.realpath(model)]
    if listed or os.path.exists(model):
        return listed
    return [entry for entry in config.models if model == (entry.name or model_name(entry.path))]


def _chosen(models: Sequence[StrPath], config: Config) -> Sequence[Entry]:
    if not models and not config.models:
        raise UsageError(
            f"{config.file} lists no models." if config.file else "There is no model to check.",
            "Give one, as in `xrt check model.keras`, or list `models` under [tool.xrt] in pyproject.toml.",
        )
    paths = [os.fspath(model) for model in models]
    given = [entry for path in paths for entry in _configured(path, config) or [Entry(path)]]
    return given or config.models


def _folder(entry: Entry, name: str, config: Config) -> Path:
    if "out" in entry.options:
        return Path(entry.options["out"])
    if "out" in config.options:
        return Path(config.options["out"]) / name
    return (config.file.parent if config.file and entry in config.models else Path()) / default_folder(name)


def _options(settings: Mapping[str, Any], flags: Mapping[str, Any], origin: str | None) -> Options:
    try:
        options = Options(**_overlaid(settings, flags))
        Roster.of(options.on, source_is_onnx=False)  # a misspelt target is one message, not one for each model
    except UsageError as error:
        if origin is None:
            raise
        raise UsageError(error.message, f"{error.hint} {origin}") from None
    return options


def _delivery(settings: Mapping[str, Any], flags: Mapping[str, Any]) -> Path | None:
    """The configured ONNX file, unless a flag asks for an export that is not the one it stands for."""
    another = any(flags.get(name) for name in ("from_", "to", "signature", "stock"))
    return Path(settings["onnx"]) if settings.get("onnx") and not another else None


def plan(models: Sequence[StrPath], flags: Mapping[str, Any], config: Config, run: bool = True) -> list[Job]:
    """`flags` are the fields of `Options` that the caller set. With no `models`, the configured ones are checked."""
    chosen = _chosen(models, config)
    if flags.get("onnx") and len(chosen) > 1:
        raise UsageError(
            f"--onnx names one file, and there are {len(chosen)} models.",
            "Check one at a time, or give each its own `onnx` under [[tool.xrt.models]].",
        )
    # Named over the whole project, so that a model keeps its run folder when it is checked alone.
    everyone = [*config.models, *(entry for entry in chosen if entry not in config.models)]
    names = dict(zip(map(id, everyone), unique_names(entry.name or model_name(entry.path) for entry in everyone)))
    jobs: dict[str, Job] = {}
    for entry in chosen:
        name = names[id(entry)]
        out = Path(flags["out"], name if len(chosen) > 1 else "") if flags.get("out") else _folder(entry, name, config)
        settings = _overlaid(config.options, entry.options)
        deliver_to = None if run else _delivery(settings, flags)
        settings = settings if run else {key: settings[key] for key in _EXPORTS & settings.keys()}
        origin = f"The settings for {name} are in {config.file}." if settings else None
        job = Job(entry.path, name, _options(settings, {**flags, "out": out}, origin), not run, deliver_to)
        if (other := jobs.setdefault(os.path.realpath(out), job)).name != name:
            raise UsageError(f"{other.name} and {name} would share the run folder {out}.", "Give each its own `out`.")
    return list(jobs.values())


def parallelism(jobs: int | None, scheduler: str | None, config: Config) -> tuple[int, str | None]:
    """How many models to check at once, and on which cluster. Either flag replaces both settings."""
    if jobs is None and scheduler is None:
        return config.command.get("jobs", 1), config.command.get("scheduler")
    if jobs is not None and scheduler is not None:
        raise UsageError("--jobs is for this machine, and --scheduler for a cluster.", "Drop one of them.")
    return 1 if jobs is None else jobs, scheduler
