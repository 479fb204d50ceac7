"""One guard for a whole command, so that no model's check harms what another reads."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

from xrt.commands.session import system_errors
from xrt.core.errors import UsageError
from xrt.core.report import Report, Verdict
from xrt.project import files
from xrt.project.config import Config
from xrt.project.jobs import Job
from xrt.sources import forms, reads
from xrt.storage import folder, manifest
from xrt.storage.guard import Guard


def guarded(jobs: Sequence[Job], config: Config) -> tuple[Guard, list[Job]]:
    """The jobs come back knowing which files in their run folders the command reads."""
    read = [file for job in jobs for file in files.of_check(job.model, job.options)]
    guard = Guard([*read, *filter(None, [config.file])])
    for job in jobs:
        if job.deliver_to:
            guard.check_delivery(job.deliver_to, job.folder)
    return guard, [dataclasses.replace(job, also_read=guard.read_in(job.folder)) for job in jobs]


def written_by(job: Job) -> list[Path]:
    copies = {}
    with contextlib.suppress(UsageError):  # its own check will say so
        copies = files.copies(forms.identify(job.model, trust=True), job.options)
    return [*folder.reserved(job.folder, copies), *filter(None, [job.deliver_to])]


def deliver(guard: Guard, jobs: Sequence[Job], report: Report) -> Iterator[str]:
    """Refresh the configured ONNX file of each export that passed, and say what was done."""
    for job, model in zip(jobs, report.models):
        if job.deliver_to and model.verdict is Verdict.PASS:
            with system_errors():
                kept = guard.deliver(job.folder, reads.external_data(job.folder / manifest.EXPORT), job.deliver_to)
            yield f"{job.deliver_to} is now this export."
            yield from (f"The file that was there is kept as {file}." for file in kept)
        elif job.deliver_to and job.deliver_to.exists():
            yield f"{job.deliver_to} is left as it was."
