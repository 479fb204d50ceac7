"""Check many models. One that cannot be checked does not stop the rest."""

from __future__ import annotations

import dataclasses
import os
import traceback
from collections.abc import Sequence
from pathlib import Path

from xrt.errors import UsageError
from xrt.forms import model_name
from xrt.launch import Workers
from xrt.options import Options, StrPath
from xrt.pipeline import Progress, check_model, default_folder
from xrt.records import ExitCode, ModelSummary, Report, Verdict


def unique_names(models: Sequence[StrPath]) -> list[str]:
    names: list[str] = []
    for model in models:
        name = base = model_name(model)
        while name in names:
            name = f"{base}-{sum(other.startswith(base) for other in names) + 1}"
        names.append(name)
    return names


def _unchecked(model: StrPath, name: str, code: ExitCode, message: str) -> Report:
    summary = ModelSummary(name=name, path=os.fspath(model), verdict=None, exit_code=code, headline=message)
    return Report(verdict=Verdict.INCONCLUSIVE, models=(summary,), unchecked=(f"{name}: {message}",))


def _renamed(report: Report, name: str) -> Report:
    return report.model_copy(
        update={
            "findings": tuple(finding.model_copy(update={"model": name}) for finding in report.findings),
            "runs": tuple(run.model_copy(update={"model": name}) for run in report.runs),
            "models": tuple(model.model_copy(update={"name": name}) for model in report.models),
        }
    )


def merge(reports: Sequence[Report]) -> Report:
    verdicts = {report.verdict for report in reports}
    return Report(
        verdict=next(v for v in (Verdict.FAIL, Verdict.INCONCLUSIVE, Verdict.PASS) if v in verdicts),
        mendings=tuple(dict.fromkeys(name for report in reports for name in report.mendings)),
        findings=tuple(finding for report in reports for finding in report.findings),
        runs=tuple(run for report in reports for run in report.runs),
        unchecked=tuple(dict.fromkeys(text for report in reports for text in report.unchecked)),
        models=tuple(model for report in reports for model in report.models),
        environment=next((r.environment for r in reports if r.environment.xrt), reports[0].environment),
    )


def check_many(models: Sequence[StrPath], options: Options, workers: Workers, progress: Progress) -> Report:
    reports = []
    for model, name in zip(models, unique_names(models)):
        own = dataclasses.replace(options, out=Path(options.out) / name if options.out else default_folder(name))
        try:
            report = check_model(model, own, workers, lambda step, name=name: progress(f"{name}: {step}"))  # type: ignore[misc]
        except UsageError as error:
            report = _unchecked(model, name, ExitCode.USAGE, str(error))
        except Exception:  # xrt's bug, which is reported with its traceback once the other models are done
            report = _unchecked(model, name, ExitCode.BUG, f"xrt has a bug:\n{traceback.format_exc()}")
        reports.append(_renamed(report, name))
    return merge(reports)
