"""The run folder. A run is written beside the previous one and swapped in only when it is whole.

A file there is replaced or deleted only if xrt wrote it, nobody has changed it, and the command does not read it.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import tempfile
import zipfile
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Self

import numpy as np
from filelock import FileLock, Timeout

from xrt.core.errors import UsageError
from xrt.core.report import Report
from xrt.core.tensors import STRING, Tensors, dtype_name, is_float
from xrt.storage import archive, manifest, swap
from xrt.storage.digests import digest, files_under
from xrt.storage.guard import Guard, same_content
from xrt.storage.manifest import ENTRIES, EXPORT, REPORT

MANIFEST = manifest.NAME
_LOCK, _STAGING = ".xrt-lock", ".xrt-staging-"
# Files in a staged run that are no part of it: its lock, and the copies that an adapter makes.
_WORKING = ".xrt"
_FRESH = "fresh.onnx"
# Only the report says where these are, so they can take another name.
_MOVABLE = ("repro", "logs", _FRESH)
# How the names begin of what only a check makes.
_OF_A_CHECK = ("io.npz", archive.FOLDER, "repro", "fresh")
_ELSEWHERE = "Choose another folder with --out."


def staged_files(staging: Path) -> list[str]:
    names = (file.relative_to(staging).as_posix() for file in files_under(staging))
    return [name for name in names if not name.startswith(_WORKING)]


def copies_of(file: Path, data: Iterable[str]) -> dict[str, Path]:
    """An ONNX file and its external data, by their names in the run folder that checks it."""
    return {EXPORT: file, **{name: file.parent / name for name in data}}


def reserved(folder: Path, copies: Iterable[str] = ()) -> list[Path]:
    """Where a run in `folder` may write."""
    names = [*ENTRIES, MANIFEST, f"{EXPORT}.data", f"{_FRESH}.data", _LOCK, *copies, *(manifest.read(folder) or ())]
    return [folder / name for name in dict.fromkeys(names)]


def relocated(report: Report, before: Path, after: Path) -> Report:
    """The report, with its advice naming the fresh export in the folder `after`."""
    old, new = str(before / _FRESH), str(after / _FRESH)
    return report.but(findings=[f.but(next=f.next and f.next.replace(old, new)) for f in report.findings])


def _renamed(report: Report, moves: Mapping[str, str], folder: Path) -> Report:
    def follow(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: follow(item) for key, item in value.items()}
        return moves.get(value, value) if isinstance(value, str) else value

    if _FRESH in moves:
        return relocated(report, folder, (folder / moves[_FRESH]).parent)
    return report.but(findings=[f.but(repro=follow(f.repro), evidence=follow(f.evidence)) for f in report.findings])


@dataclass(frozen=True)
class _Holdings:
    """`listed` are the manifest's files that still exist, with their digests. `spent` are those that may go."""

    listed: Mapping[str, str]
    spent: frozenset[str]


class RunFolder:
    """Write into `staging`, then `finish`. Whatever is known to stand in the way is refused at once.

    `reads` are the command's own files. `copies` are those that the run will hold as they are, by their names in it.
    With `export_only`, what only a check makes is left as the last check made it.
    """

    def __init__(
        self,
        path: Path,
        reads: Collection[Path] = (),
        copies: Mapping[str, Path] | None = None,
        export_only: bool = False,
    ) -> None:
        self.path, self._guard = path, Guard(reads)
        self._spared = _OF_A_CHECK if export_only else ()
        if (inside := self._guard.reading(path)) and inside.is_dir():
            raise UsageError(f"The run folder {path} is inside {inside}, which xrt must not change.", _ELSEWHERE)
        self._lock = FileLock(path / _LOCK, thread_local=False)
        try:
            self._made = [folder for folder in (path, *path.parents) if not folder.exists()]
            path.mkdir(parents=True, exist_ok=True)
            if not any((path / name).exists() for name in (_LOCK, swap.PREVIOUS)):
                self._refuse_early(copies or {})  # before it is locked, which would leave a file in a stranger's folder
            with self._lock:
                self._recover()
                self._refuse_early(copies or {})
                self.staging = Path(tempfile.mkdtemp(prefix=_STAGING, dir=path)).resolve()
                # Held for as long as this run lives, so that another can tell a leftover from work in progress.
                self._alive = FileLock(self.staging / _LOCK, thread_local=False)
                self._alive.acquire()
        except OSError as error:
            raise UsageError(f"The run folder {path} cannot be written: {error.strerror}.", _ELSEWHERE) from error

    def finish(self, report: Report) -> Report:
        """Swap the run in. The report that is written, and returned, says where its files really are."""
        with self._lock:
            self._recover()
            holdings = self._holdings()
            for entry in _MOVABLE:
                report = _renamed(report, self._step_aside(entry, holdings), self.path)
            (self.staging / REPORT).write_text(report.to_json(), encoding="utf-8")
            self.commit()
        return report

    def commit(self) -> None:
        with self._lock:
            self._recover()
            holdings = self._holdings()
            staged = staged_files(self.staging)
            for name in staged:
                self._refuse(name, holdings, self.staging / name)
            # What is in the way is by now known to be the same as the new file, and stays whose it was.
            new = {name: digest(self.staging / name) for name in staged if not self._obstacle(name, holdings)}
            staying = {name: value for name, value in holdings.listed.items() if name not in holdings.spent}
            self._refuse(MANIFEST, holdings)
            (self.staging / MANIFEST).write_text(manifest.text(staying | new))
            swap.swap(
                self.path, self.staging, sorted(holdings.spent), new | {MANIFEST: digest(self.staging / MANIFEST)}
            )
        self._made = []

    def close(self) -> None:
        self._alive.release()
        shutil.rmtree(self.staging, ignore_errors=True)
        # A check that never finished leaves no empty folder behind.
        with contextlib.suppress(OSError):
            if self._made and {entry.name for entry in self.path.iterdir()} <= {_LOCK}:
                (self.path / _LOCK).unlink(missing_ok=True)
                for folder in self._made:
                    folder.rmdir()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _holdings(self) -> _Holdings:
        if (files := manifest.read(self.path)) is None:
            return _Holdings({}, frozenset())
        listed = {name: value for name, value in files.items() if os.path.lexists(self.path / name)}
        # A repro that was edited, or is being read, needs the files beside it.
        held = {
            name.partition("/")[0]
            for name, value in listed.items()
            if self._guard.reading(self.path / name) or not manifest.is_intact(self.path, name, value)
        }
        spent = {name for name in listed if name.partition("/")[0] not in held and not name.startswith(self._spared)}
        return _Holdings(listed, frozenset(spent if self._guard.reading(self.path / MANIFEST) else {*spent, MANIFEST}))

    def _obstacle(self, name: str, holdings: _Holdings, content: Path | None = None) -> str | None:
        """Why a file of this name cannot be written. One that is there with the same `content` need not be."""
        path = self.path / name
        if content and same_content(content, path):
            return None
        if self._guard.reading(path):
            return f"{path} is one of the files being read"
        for parent in map(str, PurePosixPath(name).parents[:-1]):
            if parent not in holdings.spent and (os.path.islink(at := self.path / parent) or os.path.isfile(at)):
                return f"{at} was not made by xrt"
        if name in holdings.spent or not os.path.lexists(path):
            return None
        if name not in holdings.listed:
            return f"{path} was not made by xrt"
        return f"{self.path / name.partition('/')[0]} has been changed since xrt wrote it"

    def _refuse(self, name: str, holdings: _Holdings, content: Path | None = None) -> None:
        if reason := self._obstacle(name, holdings, content):
            hint = "Move it elsewhere, or choose another folder with --out."
            raise UsageError(f"{reason}, and a run would overwrite it.", hint)

    def _refuse_early(self, copies: Mapping[str, Path]) -> None:
        holdings = self._holdings()
        names = [*(copies or [EXPORT, f"{EXPORT}.data"]), REPORT, "io.npz", *archive.FILES, MANIFEST]
        if not holdings.spent:  # no run folder yet, so xrt does not mix its files with another program's
            names += ENTRIES
        for name in names:
            if not name.startswith(self._spared):
                self._refuse(name, holdings, copies.get(name))

    def _step_aside(self, entry: str, holdings: _Holdings) -> dict[str, str]:
        """Give a staged entry another name if the user has a file where one of its own would go. Returns the moves."""
        names = [name for name in staged_files(self.staging) if name.partition("/")[0] in (entry, f"{entry}.data")]
        if not any(self._obstacle(name, holdings, self.staging / name) for name in names):
            return {}
        # The fresh export moves into a folder, so that its external data keeps the name that it knows it by.
        inner = {name: name.removeprefix(f"{entry}/") for name in names}
        others = (f"{Path(entry).stem}-{number}" for number in itertools.count(2))
        other = next(o for o in others if not any(self._obstacle(f"{o}/{rest}", holdings) for rest in inner.values()))
        for name, rest in inner.items():
            swap.move(self.staging / name, self.staging / other / rest)
        return {name: f"{other}/{rest}" for name, rest in inner.items()}

    def _recover(self) -> None:
        swap.recover(self.path)
        for leftover in self.path.glob(_STAGING + "*"):
            if leftover.resolve() == getattr(self, "staging", None):
                continue
            with contextlib.suppress(Timeout, OSError):
                with FileLock(leftover / _LOCK, timeout=0):
                    pass
                shutil.rmtree(leftover)


def write_npz(path: Path, arrays: Tensors) -> None:
    """An `.npz` that plain NumPy reads without pickle. `numpy.savez` cannot take every name as a keyword."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            if dtype_name(array) == STRING:
                array = array.astype(bytes)
            elif is_float(dtype_name(array)) and not dtype_name(array).startswith(("float16", "float32", "float64")):
                array = array.astype(np.float32)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)
