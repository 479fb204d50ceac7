"""Give a command its run folder, working files and workers, and swap the finished run in."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from xrt.core.errors import UsageError
from xrt.core.options import Options
from xrt.core.report import Report
from xrt.storage.folder import RunFolder
from xrt.workers.launch import Workers
from xrt.workers.runner import Clock
from xrt.workers.session import Session, Status

Progress = Callable[[str], None]


def default_folder(name: str) -> Path:
    return Path("exports") / name


@contextlib.contextmanager
def system_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        which = f" ({error.filename})" if error.filename else ""
        raise UsageError(
            f"A file could not be written{which}: {error.strerror or error}.",
            "Free some space, or choose other folders with --out and TMPDIR. The previous run is untouched.",
        ) from error


def run_in(
    folder: RunFolder,
    options: Options,
    workers: Workers,
    progress: Progress,
    work: Callable[[Session], Report],
) -> Report:
    """`folder` is closed afterwards."""
    began = time.monotonic()
    with system_errors(), folder:
        scratch = Path(tempfile.mkdtemp(prefix="run-", dir=workers.folder))
        session = Session(
            options, workers, scratch, folder.staging, folder.path, Status(progress), Clock(options.timeout)
        )
        try:
            report = work(session)
        finally:
            session.runners.close()
            shutil.rmtree(scratch, ignore_errors=True)
        workers.move_logs(folder.staging / "logs")
        return folder.finish(report.but(models=[report.models[0].but(seconds=round(time.monotonic() - began, 3))]))
