"""The Python entry points."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

from xrt.core import acceptance
from xrt.core.errors import UsageError
from xrt.core.keywords import CheckOptions, ExportOptions
from xrt.core.options import Options, StrPath
from xrt.core.report import ExitCode, Report
from xrt.project import batch, guarding, selection
from xrt.project.config import Config, load
from xrt.project.pipeline import check_model
from xrt.sources import live
from xrt.sources.live import KerasModel
from xrt.workers.launch import Workers


class CheckFailed(AssertionError):
    """A check did not pass. The text is the screen that `xrt check` shows."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        from xrt.render import view

        parts = view.by_model(self.report)
        failed = [part for part in parts if part.exit_code and part.models[0].verdict] if len(parts) > 1 else []
        return "\n\n".join([view.screen(self.report), *(f"{p.models[0].name}: {view.screen(p)}" for p in failed)])


def _fields(options: Mapping[str, Any]) -> dict[str, Any]:
    for number, rule in enumerate(options.get("accepted", ()), 1):
        acceptance.validate(dict(rule), f"Accepted finding {number}")
    if (given := options.get("inputs")) is None:
        return {name: value for name, value in options.items() if name != "inputs"}
    cases = []
    for each in given if isinstance(given, list | tuple) else [given]:
        if not isinstance(each, str | os.PathLike | Mapping) and not hasattr(each, "__array__"):
            hint = "Give a path, an array, or a mapping from input names to arrays; or a list of those, one a case."
            raise UsageError(f"`inputs` holds a {type(each).__name__}.", hint)
        cases.append({"arr_0": each} if hasattr(each, "__array__") else each)
    return {**options, "inputs": cases}


def _run(model: StrPath | KerasModel, workers: Workers | None, given: Mapping[str, Any], run: bool) -> Report:
    options = Options(**_fields(given))
    with contextlib.nullcontext(workers) if workers else Workers() as pool:
        if isinstance(model, str | os.PathLike):
            return check_model(model, options, pool, run=run)
        with tempfile.TemporaryDirectory(prefix="live-", dir=pool.folder) as folder:
            for path in live.saved_forms(model, Path(folder)):
                try:
                    return check_model(path, options, pool, run=run)
                except UsageError as error:
                    # Only a complaint about the Keras file itself, such as a custom activation, earns another try.
                    if path.suffix != ".keras" or path.name not in error.message:
                        raise
    raise AssertionError("the last form is a SavedModel, which returns or raises")


def check(model: StrPath | KerasModel, *, workers: Workers | None = None, **options: Unpack[CheckOptions]) -> Report:
    """Check a model, from its path or in memory, as `xrt check --no-config` does.

    Raises `UsageError` where the command would exit 2. Pass `workers` to share processes between checks.
    """
    return _run(model, workers, options, run=True)


def export(model: StrPath | KerasModel, *, workers: Workers | None = None, **options: Unpack[ExportOptions]) -> Report:
    """Export and validate only, as `xrt export` does."""
    return _run(model, workers, options, run=False)


def check_many(
    models: Sequence[StrPath] = (),
    *,
    config: StrPath | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    **options: Unpack[CheckOptions],
) -> Report:
    """Check several models, or with none, those that the file `config` lists.

    One that cannot be checked raises nothing: its entry in `Report.models` has no verdict.
    """
    project = load(os.fspath(config)) if config else Config()
    planned = selection.plan([models] if isinstance(models, str) else models, _fields(options), project)
    _, planned = guarding.guarded(planned, project)
    return batch.check_many(planned, lambda _: None, *selection.parallelism(jobs, scheduler, project))


def assert_passes(
    model: StrPath | KerasModel | Report, *, workers: Workers | None = None, **options: Unpack[CheckOptions]
) -> Report:
    """Check a model, or take a finished report, and raise `CheckFailed` unless it is a pass. Inconclusive is none."""
    __tracebackhide__ = True  # pytest then points at the caller's line
    if isinstance(model, Report) and options:
        raise TypeError(f"a finished report takes no options, such as {next(iter(options))}")
    report = model if isinstance(model, Report) else check(model, workers=workers, **options)
    if report.exit_code != ExitCode.PASS:
        raise CheckFailed(report)
    return report
