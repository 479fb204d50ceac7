"""Give a command its run folder, working files and workers, and swap the finished run in."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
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
def _system_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        which = f" ({error.filename})" if error.filename else ""
        raise UsageError(
            f"A file could not be written{which}: {error.strerror or error}.",
            "Free some space, or choose other folders with --out and TMPDIR. The previous run is untouched.",
        ) from error


def run_in(
    out: Path,
    reads: Collection[Path],
    options: Options,
    workers: Workers,
    progress: Progress,
    work: Callable[[Session], Report],
) -> Report:
    """`reads` are the user's files, which the run must not replace."""
    with _system_errors(), RunFolder(out, reads) as folder:
        scratch = Path(tempfile.mkdtemp(prefix="run-", dir=workers.folder))
        session = Session(options, workers, scratch, folder.staging, out, Status(progress), Clock(options.timeout))
        try:
            report = work(session)
        finally:
            session.runners.close()
            shutil.rmtree(scratch, ignore_errors=True)
        workers.move_logs(folder.staging / "logs")
        (folder.staging / "report.json").write_text(report.to_json(), encoding="utf-8")
        folder.commit()
    return report
