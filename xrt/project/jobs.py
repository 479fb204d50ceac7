"""One model's check as a unit of work that always ends in a report."""

from __future__ import annotations

import os
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from xrt.commands.session import Progress, default_folder
from xrt.core.errors import UsageError
from xrt.core.options import Options, StrPath
from xrt.core.report import ExitCode, ModelSummary, Report, Verdict
from xrt.project.pipeline import check_model
from xrt.workers.launch import Workers


@dataclass(frozen=True)
class Job:
    model: StrPath
    name: str
    options: Options
    export_only: bool = False
    # The configured ONNX file, which an export refreshes.
    deliver_to: Path | None = None
    # What the rest of the command reads from this job's run folder.
    also_read: tuple[Path, ...] = ()

    @property
    def folder(self) -> Path:
        return Path(self.options.out or default_folder(self.name))

    def unchecked(self, code: ExitCode, message: str) -> Report:
        verdict = Verdict.INCONCLUSIVE if code is ExitCode.INCONCLUSIVE else None
        path = os.fspath(self.model)
        summary = ModelSummary(name=self.name, path=path, verdict=verdict, exit_code=code, headline=message)
        return Report(verdict=Verdict.INCONCLUSIVE, models=(summary,), unchecked=(f"{self.name}: {message}",))

    def named(self, report: Report) -> Report:
        return report.model_copy(
            update={
                "findings": tuple(finding.model_copy(update={"model": self.name}) for finding in report.findings),
                "runs": tuple(run.model_copy(update={"model": self.name}) for run in report.runs),
                "models": tuple(model.model_copy(update={"name": self.name}) for model in report.models),
            }
        )

    def attempt(self, workers: Workers, progress: Progress) -> Report:
        """Raises `UsageError` for misuse."""
        return self.named(
            check_model(self.model, self.options, workers, progress, not self.export_only, self.also_read)
        )

    def run(self, workers: Workers, progress: Progress) -> Report:
        return self.survive(lambda: self.attempt(workers, progress))

    def survive(self, work: Callable[[], Report]) -> Report:
        try:
            return work()
        except UsageError as error:
            return self.unchecked(ExitCode.USAGE, str(error))
        except Exception:  # xrt's bug, which is reported with its traceback once the other models are done
            return self.unchecked(ExitCode.BUG, f"xrt has a bug:\n{traceback.format_exc()}")
