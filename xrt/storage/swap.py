"""Exchange a run folder's files for a new run's, wholly or not at all, even if the process is killed."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path, PurePosixPath

from xrt.core import signals
from xrt.storage import manifest

PREVIOUS = ".xrt-previous"


def move(file: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    file.rename(destination)


def _prune(folder: Path, names: Iterable[str]) -> None:
    """Remove the folders that the loss of these files has left empty."""
    for parent in sorted({parent for name in names for parent in PurePosixPath(name).parents[:-1]}, reverse=True):
        with contextlib.suppress(OSError):
            (folder / parent).rmdir()


def swap(folder: Path, staging: Path, old: Collection[str], new: Mapping[str, str]) -> None:
    """`old` leave `folder`, and `new`, which are given with their digests, come from `staging`."""
    previous = folder / PREVIOUS
    with signals.held_back():
        previous.mkdir()
        try:
            # From here until it is removed, this list lets `recover` undo a swap that was cut short.
            (previous / ".incoming").write_text(json.dumps({"old": [*old], "new": new}))
            for name in old:
                move(folder / name, previous / name)
            _prune(folder, old)
            for name in new:
                move(staging / name, folder / name)
            (previous / ".incoming").unlink()
        finally:
            recover(folder)


def recover(folder: Path) -> None:
    """Undo a swap that was cut short. A file that has been put in the folder since is the user's, and stays."""
    previous = folder / PREVIOUS
    if (previous / ".incoming").exists():
        # A list that cannot be read was cut short while it was written, so nothing has moved.
        with contextlib.suppress(ValueError, KeyError, TypeError):
            lists = json.loads((previous / ".incoming").read_text())
            old, new = manifest.plain(lists["old"]), manifest.plain(lists["new"])
            # The first release listed no digests, so what it had moved in stays.
            digests = lists["new"] if isinstance(lists["new"], dict) else dict.fromkeys(new, "")
            for name in new:
                arrived = name not in old or os.path.lexists(previous / name)
                if arrived and manifest.is_intact(folder, name, digests[name]):
                    (folder / name).unlink()
            _prune(folder, new)
            for name in old:
                if os.path.lexists(previous / name) and not os.path.lexists(folder / name):
                    move(previous / name, folder / name)
    if previous.exists():
        shutil.rmtree(previous)
