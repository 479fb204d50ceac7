"""Tell when the files that a command reads have changed, and have stopped changing."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from xrt.core.errors import UsageError
from xrt.project import files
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


def next_change(seen: Stamps, look: Callable[[], Stamps]) -> Stamps:
    """A save takes a while, so a change counts once two looks in a row agree."""
    last = seen
    while True:
        time.sleep(POLL_SECONDS)
        if (now := look()) == last != seen:
            return now
        last = now
