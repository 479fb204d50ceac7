"""The guard: what a command reads, and the writes outside a run folder, which must change none of it.

Outside its scratch folders xrt writes three things: a run folder (`folder.py`), the reports that were asked for,
and a configured ONNX file. Each asks the guard first.
"""

from __future__ import annotations

import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from xrt.core.errors import UsageError
from xrt.storage import manifest
from xrt.storage.digests import digest

# How each report of xrt's begins, in every release. A file that begins otherwise is someone else's.
_REPORT = re.compile(rb'\s*({\s*"schema":|## xrt: |<\?xml.*<testsuites name="xrt"|<!DOCTYPE html>.*<title>xrt: )', re.S)
_HEAD_BYTES = 1024
_ANOTHER = "Choose another path."
# In a run folder: the digests of the configured files that xrt wrote, and the files that were there before.
_DELIVERED, _REPLACED = ".xrt-delivered", "replaced"


def _identity(path: Path) -> object:
    """Equal for every name of one file: through links of both kinds, and where a file system ignores case."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return os.path.realpath(path)
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(path)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `resolve` raises on a loop of links


class Guard:
    """`reads` are the files and folders that a command reads."""

    def __init__(self, reads: Iterable[Path] = ()) -> None:
        self._reads: dict[object, Path] = {}
        pending = [(path, path) for path in reads]
        while pending:  # a link inside a folder that is read may lead anywhere
            path, given = pending.pop()
            if (identity := _identity(path)) not in self._reads:
                self._reads[identity] = given
                if os.path.isdir(path) and os.access(path, os.R_OK):
                    pending += [(entry, given) for entry in path.iterdir()]

    def reading(self, path: Path) -> Path | None:
        """Which of the reads would change if `path` were written or deleted."""
        real = _real(path)
        identities = map(_identity, (real, *real.parents))
        return next((self._reads[identity] for identity in identities if identity in self._reads), None)

    def read_in(self, folder: Path) -> tuple[Path, ...]:
        """The reads that a run in `folder` could touch."""
        places = [folder, *(folder / name for name in [*manifest.ENTRIES, *(manifest.read(folder) or ())])]
        return tuple(dict.fromkeys(filter(None, map(self.reading, places))))

    def check_reports(self, files: Mapping[str, Path], reserved: Collection[Path] = ()) -> None:
        """Refuse before the work a report that could not be written, or would replace what is no report.

        `files` are by option. `reserved` are the files and folders that the command's runs will write.
        """
        taken: dict[object, str] = {}
        for option, path in files.items():
            real = _real(path)
            if _is_stream(path):
                continue
            if (other := taken.setdefault(_identity(path), option)) != option:
                raise UsageError(f"--{other} and --{option} both name {path}.", "Give each its own file.")
            if self.reading(path):
                raise UsageError(f"--{option} {path} would change one of the files being checked.", _ANOTHER)
            if any(real.is_relative_to(_real(entry)) or _real(entry).is_relative_to(real) for entry in reserved):
                raise UsageError(f"--{option} {path} is a name that the run folder needs for itself.", _ANOTHER)
            _require_report(option, path)

    def write_report(self, option: str, path: Path, text: str) -> None:
        self.check_reports({option: path})  # again, as the work may have taken hours
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
        except OSError as error:
            raise UsageError(f"--{option} {path} cannot be written: {error.strerror}.", "Choose another.") from error

    def check_delivery(self, destination: Path, folder: Path) -> None:
        """Refuse before the export a configured ONNX file that could not take it."""
        hint = "Give the model's `onnx` key another path."
        if read := self.reading(destination):
            raise UsageError(f"The export would be written to {destination}, which would change {read}.", hint)
        if not _writable(destination):
            raise UsageError(f"The export cannot be written to {destination}.", hint)
        entries = [_real(folder / entry) for entry in (*manifest.ENTRIES, manifest.NAME) if entry != manifest.EXPORT]
        if any(map(_real(destination).is_relative_to, entries)):
            raise UsageError(f"{destination} is a name that the run folder needs for itself.", hint)

    def deliver(self, folder: Path, data: Collection[str], destination: Path) -> list[Path]:
        """Copy a run's export, and its external `data`, to the configured file.

        What stood there is xrt's to replace only if xrt put it there. Returns where any other file is now kept.
        """
        for path in (destination, *(destination.parent / name for name in data)):
            self.check_delivery(path, folder)
        record = folder / _DELIVERED
        ours = set(record.read_text().split()) if record.is_file() else set()
        copies = {**{name: destination.parent / name for name in data}, manifest.EXPORT: destination}
        due = {folder / name: _real(to) for name, to in copies.items() if not same_content(folder / name, to)}
        foreign = [to for to in due.values() if os.path.lexists(to) and digest(to) not in ours]
        # Data of that name may belong to another model in the same folder.
        if other := next((to for to in foreign if to != _real(destination)), None):
            hint = f"Move it away. The new export is {folder / manifest.EXPORT}."
            raise UsageError(f"{destination} was not refreshed, as its weights would overwrite {other}.", hint)
        kept = [_keep(file, folder / _REPLACED) for file in foreign]
        for file, to in due.items():
            _copy_whole(file, to)
        record.write_text("\n".join(sorted(ours.union(map(digest, due)))))
        return kept


def same_content(one: Path, other: Path) -> bool:
    if not (os.path.isfile(one) and os.path.isfile(other)) or one.stat().st_size != other.stat().st_size:
        return False
    return one.samefile(other) or digest(one) == digest(other)


def _is_stream(path: Path) -> bool:
    """A device or a pipe, or a descriptor that the shell has opened, which may be a file's."""
    special = os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)
    return special or path.as_posix().startswith(("/dev/stdout", "/dev/stderr", "/dev/fd/"))


def _writable(path: Path) -> bool:
    real = _real(path)
    parent = next((folder for folder in real.parents if os.path.exists(folder)), real)
    nearest = real if os.path.exists(real) else parent
    return not os.path.isdir(real) and parent.is_dir() and os.access(nearest, os.W_OK)


def _require_report(option: str, path: Path) -> None:
    if not _writable(path):
        raise UsageError(f"--{option} {path} cannot be written.", "Give the path of a file in a folder of yours.")
    if os.path.isfile(path) and os.access(path, os.R_OK):
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        if head and not _REPORT.match(head):
            hint = "Choose another path, or delete that file."
            raise UsageError(f"--{option} {path} would overwrite a file that is no report of xrt's.", hint)


def _keep(file: Path, folder: Path) -> Path:
    names = (folder / f"{number}-{file.name}" for number in itertools.count(1))
    copy = next(name for name in names if not os.path.lexists(name))
    _copy_whole(file, copy)
    return copy


def _copy_whole(file: Path, destination: Path) -> None:
    """A full disk or a kill leaves the file that was there."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".xrt-", dir=destination.parent) as temporary:
        copy = shutil.copyfile(file, Path(temporary) / destination.name)
        if destination.exists():
            shutil.copymode(destination, copy)
        copy.replace(destination)
