"""Decide which models to check, and how. Flags win over a model's settings, and those over the project's."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from xrt.core.errors import UsageError
from xrt.core.options import Options, StrPath
from xrt.core.targets import Roster
from xrt.project.batch import unique_names
from xrt.project.config import PAIRED, Config, Entry
from xrt.project.jobs import Job
from xrt.project.pipeline import default_folder
from xrt.sources.forms import model_name

# What `xrt export` takes from the configuration. The rest is about running.
_EXPORT_KEYS = {
    "signature",
    "from_",
    "to",
    "stock",
    "opset",
    "python",
    "trust",
    "shape",
    "strict",
    "timeout",
    "no_cache",
}


def _overlaid(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    merged = {**below, **above, **{k: {**below[k], **above[k]} for k in PAIRED if k in below and k in above}}
    for wins, loses in (("onnx", "stock"), ("stock", "onnx")):
        if above.get(wins) and loses not in above:
            merged.pop(loses, None)
    return merged


def _chosen(models: Sequence[StrPath], config: Config) -> list[tuple[Entry, bool]]:
    """Each model, and whether the configuration lists it. One that it does can be given by its name."""
    if not models and not config.models:
        raise UsageError(
            f"{config.file} lists no models." if config.file else "There is no model to check.",
            "Give one, as in `xrt check model.keras`, or list `models` under [tool.xrt] in pyproject.toml.",
        )
    chosen = [] if models else [(entry, True) for entry in config.models]
    for model in (os.fspath(each) for each in models):
        listed = [entry for entry in config.models if os.path.realpath(entry.path) == os.path.realpath(model)]
        if not listed and not os.path.exists(model):
            listed = [entry for entry in config.models if model == (entry.name or model_name(entry.path))]
        chosen += [(entry, True) for entry in listed] or [(Entry(model), False)]
    return chosen


def _options(settings: Mapping[str, Any], flags: Mapping[str, Any], origin: str | None) -> Options:
    try:
        options = Options(**_overlaid(settings, flags))
        Roster.of(options.on, source_is_onnx=False)  # a misspelt target is one message, not one for each model
    except UsageError as error:
        if origin is None:
            raise
        raise UsageError(error.message, f"{error.hint} {origin}") from None
    return options


def plan(models: Sequence[StrPath], flags: Mapping[str, Any], config: Config, run: bool = True) -> list[Job]:
    """`flags` are the fields of `Options` that the caller set. With no `models`, the configured ones are checked."""
    chosen = _chosen(models, config)
    if flags.get("onnx") and len(chosen) > 1:
        raise UsageError(
            f"--onnx names one file, and there are {len(chosen)} models.",
            "Check one at a time, or give each its own `onnx` under [[tool.xrt.models]].",
        )
    # Named over the whole project, so that a model keeps its run folder when it is checked alone.
    everyone = [*config.models, *(entry for entry, listed in chosen if not listed)]
    names = dict(zip(map(id, everyone), unique_names(entry.name or model_name(entry.path) for entry in everyone)))
    jobs: dict[str, Job] = {}
    for entry, listed in chosen:
        name = names[id(entry)]
        settings = _overlaid(config.options, entry.options)
        if flags.get("out"):
            out = Path(flags["out"]) / (name if len(chosen) > 1 else "")
        elif "out" in settings:
            out = Path(settings["out"]) / ("" if "out" in entry.options else name)
        else:
            out = (config.file.parent if config.file and listed else Path()) / default_folder(name)
        if not run:
            settings = {key: value for key, value in settings.items() if key in _EXPORT_KEYS}
        origin = f"The settings for {name} are in {config.file}." if settings else None
        job = Job(entry.path, name, _options(settings, {**flags, "out": out}, origin))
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
