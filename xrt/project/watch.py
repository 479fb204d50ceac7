"""Tell when the files that a command reads have changed, and have stopped changing."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from xrt.core.errors import UsageError
from xrt.project import files
from xrt.project.config import Config
from xrt.project.jobs import Job
from xrt.sources import forms
from xrt.storage.digests import files_under

POLL_SECONDS = 0.3
Stamps = dict[Path, tuple[int, ...]]


def watched(jobs: Sequence[Job]) -> list[Path]:
    """A model that is code may import its neighbours, so those count too."""
    paths = [path for job in jobs for path in (Path(job.model), *files.of_check(job.model, job.options))]
    for job in jobs:
        with contextlib.suppress(UsageError):
            form = forms.identify(job.model, trust=True)
            paths += form.path.parent.glob("*.py") if form.kind == "builder" else ()
    return paths


def stamps(paths: Iterable[Path]) -> Stamps:
    found: Stamps = {}
    for file in (file for path in paths for file in files_under(path)):
        with contextlib.suppress(OSError):  # gone, which is a change too
            status = file.stat()
            found[file] = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return found


class Watcher:
    """`plan` is asked at each look, as a pattern in the configuration can gain a match."""

    def __init__(self, plan: Callable[[], tuple[Config, list[Job]]]) -> None:
        self._plan, self._planned = plan, plan()
        self._paths: list[Path] = []
        self._last: Stamps | None = None
        self.seen = self._look()

    def _look(self) -> Stamps:
        before = self._planned
        with contextlib.suppress(UsageError):  # the configuration is half written, which its check will say
            self._planned = self._plan()
        # Finding a model's files means reading it, so that is done again only when something has changed.
        if self._planned[1] != before[1] or stamps(self._paths) != self._last:
            project, jobs = self._planned
            self._paths = [*watched(jobs), *filter(None, [project.file])]
            self._last = stamps(self._paths)
        return self._last or {}

    def is_current(self) -> bool:
        return self._look() == self.seen

    def wait(self) -> None:
        """Until the next change. A save takes a while, so one counts once two looks in a row agree."""
        last = self.seen
        while True:
            time.sleep(POLL_SECONDS)
            if (now := self._look()) == last != self.seen:
                self.seen = now
                return
            last = now
