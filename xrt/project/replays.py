"""Replay many run folders. One that cannot be replayed does not stop the rest."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xrt.commands.replay.run import model_name, replay_folder, replay_run
from xrt.commands.session import Progress
from xrt.core.errors import UsageError
from xrt.core.options import Options
from xrt.core.report import Report
from xrt.project.batch import merge, unique_names
from xrt.project.jobs import Job
from xrt.sources.reads import external_data
from xrt.storage.folder import copies_of, reserved
from xrt.storage.guard import Guard
from xrt.storage.manifest import EXPORT
from xrt.workers.launch import Workers


@dataclass(frozen=True)
class Replay:
    run: Path
    name: str
    out: Path


def plan(folders: Sequence[Path], options: Mapping[str, Any]) -> list[Replay]:
    folders, out = list({folder.resolve(): folder for folder in folders}.values()), options.get("out")
    if len(folders) == 1:
        return [Replay(folders[0], model_name(folders[0]), replay_folder(folders[0], out))]
    if options.get("onnx"):
        raise UsageError(f"--onnx names one file, and there are {len(folders)} run folders.", "Replay one at a time.")
    names, taken, planned = unique_names(map(model_name, folders)), Guard(folders), []
    for run, name in zip(folders, names):
        own = Path(out, name) if out else replay_folder(run, None).with_name(f"{name}-replay")
        if other := taken.reading(own):
            raise UsageError(f"The replay of {run} would be written into {other}.", "Choose another folder with --out.")
        planned.append(Replay(run, name, own))
    return planned


def guarded(planned: Sequence[Replay], onnx: str | None) -> tuple[Guard, list[Path]]:
    """What the replays read, and where they may write."""
    read, written = [], []
    for each in planned:
        checked = Path(onnx or each.run / EXPORT)
        copies = copies_of(checked, external_data(checked))
        read += [*reserved(each.run), *copies.values()]
        written += reserved(each.out, copies)
    return Guard(read), written


def run(planned: Sequence[Replay], options: Mapping[str, Any], workers: Workers, progress: Progress) -> Report:
    def one(each: Replay, job: Job) -> Report:
        return job.named(replay_run(each.run, workers, progress, **{**options, "out": each.out}))

    jobs = [Job(each.run, each.name, Options()) for each in planned]
    if len(jobs) == 1:
        return one(planned[0], jobs[0])
    return merge([job.survive(functools.partial(one, each, job)) for each, job in zip(planned, jobs)])
