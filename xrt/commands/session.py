"""The run folder, working files and workers of a command that is not a whole check."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from xrt.core.options import Options
from xrt.core.report import Report
from xrt.project.pipeline import Progress, system_errors
from xrt.sources.subject import Bench
from xrt.storage.folder import RunFolder
from xrt.workers.launch import Workers
from xrt.workers.runner import Clock


@dataclass
class Session:
    bench: Bench
    folder: RunFolder

    @property
    def staging(self) -> Path:
        return self.folder.staging

    def finish(self, report: Report) -> Report:
        """Write the report and the logs, and swap the run in."""
        (self.staging / "report.json").write_text(report.to_json(), encoding="utf-8")
        self.bench.workers.move_logs(self.staging / "logs")
        self.folder.commit()
        return report


@contextlib.contextmanager
def session(
    options: Options, workers: Workers, out: Path, keep: Collection[Path], progress: Progress
) -> Iterator[Session]:
    """`keep` are the user's files, which the run must not replace."""
    with system_errors(), RunFolder(out, keep) as folder:
        scratch = Path(tempfile.mkdtemp(prefix="run-", dir=workers.folder))
        bench = Bench(options, workers, scratch, progress, Clock(options.timeout))
        try:
            yield Session(bench, folder)
        finally:
            bench.release()
            shutil.rmtree(scratch, ignore_errors=True)
