"""Check models on a Dask cluster whose workers see the same files."""

from __future__ import annotations

import contextlib
import logging
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent import futures
from typing import Any

from xrt.commands.session import Progress
from xrt.core.environment import VERSION
from xrt.core.errors import UsageError
from xrt.core.report import ExitCode, Report
from xrt.project.delegate import Delegate
from xrt.project.jobs import Job

_POLL_SECONDS = 1.0
_CONNECT_SECONDS = 10.0


def _check(job: Job, folder: str, env: Mapping[str, str], version: str) -> Report:
    """The task. It runs on a worker."""
    from distributed import get_worker

    worker = get_worker()
    if version != VERSION:
        return job.unchecked(ExitCode.USAGE, f"The worker {worker.address} has xrt {VERSION}. Install {version} there.")
    if not os.path.isdir(folder):
        message = f"The worker {worker.address} cannot see {folder}. Run xrt from a folder that the cluster shares."
        return job.unchecked(ExitCode.USAGE, message)
    key = worker.get_current_task()

    def cancelled() -> bool:  # Dask cannot stop a running task, so the task has to look
        return getattr(worker.state.tasks.get(key), "state", "cancelled") == "cancelled"

    with Delegate(folder, env) as delegate:
        return delegate.check(job, lambda _: None, cancelled)


@contextlib.contextmanager
def _connect(address: str, timeout: float) -> Iterator[Any]:
    try:
        from distributed import Client
    except ImportError as error:
        raise UsageError("--scheduler needs Dask.", "Install xrt's `dask` extra, or use --jobs.") from error
    levels = {log: log.level for log in map(logging.getLogger, ("distributed", "distributed.client"))}
    for log in levels:
        log.setLevel(logging.CRITICAL)  # a lost scheduler is a line in the report, not a screen of tracebacks
    try:
        try:
            client = Client(address, timeout=min(timeout, _CONNECT_SECONDS), set_as_default=False)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            hint = "Give the address that `dask scheduler` prints, such as tcp://127.0.0.1:8786."
            raise UsageError(f"--scheduler {address} cannot be reached: {str(error).rstrip('.')}.", hint) from error
        with client:
            yield client
    finally:
        for log, level in levels.items():
            log.setLevel(level)


def _has_workers(client: Any) -> bool:
    try:
        return client.status == "running" and bool(client.nthreads())
    except (OSError, futures.CancelledError):
        return False


def _result(job: Job, future: futures.Future[Report]) -> Report:
    if not future.done() or future.cancelled():
        return job.unchecked(ExitCode.INCONCLUSIVE, "the cluster had no worker for it, or went away. Run it again.")
    if error := future.exception():  # such as a model that has taken several workers down with it
        return job.unchecked(ExitCode.INCONCLUSIVE, f"the cluster lost its check: {type(error).__name__}: {error}")
    return future.result()


def check_all(jobs: Sequence[Job], address: str, progress: Progress) -> list[Report]:
    """Dask runs a lost worker's checks again on another. With no worker at all, xrt waits for --timeout."""
    patience = max(job.options.timeout for job in jobs)
    env = {name: value for name, value in os.environ.items() if name == "XRT_CACHE_DIR"}
    with _connect(address, patience) as client:
        executor: futures.Executor = client.get_executor(pure=False)
        submitted = [executor.submit(_check, job, os.getcwd(), env, VERSION) for job in jobs]
        staffed = time.monotonic()
        while (waiting := futures.wait(submitted, _POLL_SECONDS).not_done) and client.status != "closed":
            if _has_workers(client):
                staffed = time.monotonic()
                progress(f"{len(jobs) - len(waiting)} of {len(jobs)} models checked")
            elif time.monotonic() - staffed > patience:
                break
            else:
                progress(f"waiting for a worker to join {address}")
        return [_result(job, future) for job, future in zip(jobs, submitted)]
