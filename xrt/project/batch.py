"""Check many models: in turn, side by side or on a cluster. One that cannot be checked does not stop the rest."""

from __future__ import annotations

import contextlib
import itertools
import queue
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from xrt.commands.session import Progress
from xrt.core.errors import UsageError
from xrt.core.report import Report, Verdict
from xrt.project import cluster
from xrt.project.delegate import Delegate
from xrt.project.jobs import Job
from xrt.workers.launch import Workers


def unique_names(wanted: Iterable[str]) -> list[str]:
    """Names become folders, so they must differ even where a file system ignores case."""
    names = list(wanted)
    reserved, taken = {name.casefold() for name in names}, set[str]()
    for index, name in enumerate(names):
        if name.casefold() in taken:
            numbered = (f"{name}-{number}" for number in itertools.count(2))
            names[index] = next(other for other in numbered if other.casefold() not in taken | reserved)
        taken.add(names[index].casefold())
    return names


def merge(reports: Sequence[Report]) -> Report:
    if len(reports) == 1:
        return reports[0]
    verdicts = {report.verdict for report in reports}

    def joined(field: str) -> tuple[Any, ...]:
        return tuple(item for report in reports for item in getattr(report, field))

    return Report(
        verdict=next(v for v in (Verdict.FAIL, Verdict.INCONCLUSIVE, Verdict.PASS) if v in verdicts),
        mendings=tuple(dict.fromkeys(joined("mendings"))),
        findings=joined("findings"),
        runs=joined("runs"),
        unchecked=tuple(dict.fromkeys(joined("unchecked"))),
        models=joined("models"),
        environment=next((r.environment for r in reports if r.environment.xrt), reports[0].environment),
    )


def _labelled(progress: Progress, jobs: Sequence[Job], index: int) -> Progress:
    return lambda step: progress(f"{jobs[index].name} ({index + 1} of {len(jobs)}): {step}")


def _side_by_side(jobs: Sequence[Job], count: int, progress: Progress) -> list[Report]:
    idle: queue.SimpleQueue[Delegate] = queue.SimpleQueue()
    stopping = threading.Event()

    def check(index: int) -> Report:
        delegate = idle.get()
        try:
            return delegate.check(jobs[index], _labelled(progress, jobs, index), stopping.is_set)
        finally:
            idle.put(delegate)

    with contextlib.ExitStack() as stack:
        for _ in range(count):
            idle.put(stack.enter_context(Delegate()))
        executor = ThreadPoolExecutor(count)
        stack.callback(executor.shutdown, cancel_futures=True)
        stack.callback(stopping.set)
        return list(executor.map(check, range(len(jobs))))


def check_many(
    jobs: Sequence[Job],
    progress: Progress,
    at_once: int = 1,
    scheduler: str | None = None,
    workers: Workers | None = None,
) -> Report:
    """The models are reported in the order given, whichever finishes first."""
    if at_once < 1:
        raise UsageError(f"--jobs {at_once} would check nothing.", "Give a number from 1 up.")
    if workers and (scheduler or min(at_once, len(jobs)) > 1):
        workers.interrupt()  # the checks have their own
    if scheduler:
        return merge(cluster.check_all(jobs, scheduler, progress))
    if min(at_once, len(jobs)) > 1:
        return merge(_side_by_side(jobs, min(at_once, len(jobs)), progress))
    with contextlib.nullcontext(workers) if workers else Workers() as shared:
        return merge([job.run(shared, _labelled(progress, jobs, index)) for index, job in enumerate(jobs)])
