"""The run folder. A run is written beside the previous one and swapped in only when it is whole.

`manifest.json` lists the entries that xrt made. Nothing else in the folder is ever moved or removed.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import tempfile
import threading
import zipfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Self

import numpy as np
from filelock import FileLock, Timeout

from xrt.core.errors import UsageError
from xrt.core.tensors import STRING, Tensors, dtype_name, is_float

FORMAT = 1
MANIFEST = "manifest.json"
ENTRIES = ("model.onnx", "report.json", "io.npz", "fresh.onnx", "repro", "logs", "record")
_LOCK, _STAGING, _PREVIOUS = ".xrt-lock", ".xrt-staging-", ".xrt-previous"
# Files in a staged run that are no part of it: its lock, and the copies that an adapter makes.
_WORKING = ".xrt"
_ELSEWHERE = "Choose another folder with --out."


def _owned(folder: Path) -> list[str]:
    try:
        manifest = json.loads((folder / MANIFEST).read_text())
        entries = [str(entry) for entry in manifest["entries"]] if "xrt_format" in manifest else None
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        entries = None
    if entries is None:
        return []
    return [*_plain_names(entries), MANIFEST]


def _plain_names(entries: Iterable[str]) -> list[str]:
    """A list read from disk may be damaged, and must not lead outside the folder."""
    return [e for e in entries if e == Path(e).name and e not in ("", "..") and e.isprintable()]


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C and SIGTERM back until the block is over."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    held: list[int] = []
    handlers = {s: signal.signal(s, lambda number, _: held.append(number)) for s in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if held:
            signal.raise_signal(held[0])


class RunFolder:
    """Write into `staging`, then `commit`. `keep` are the check's own input files, which must outlive it."""

    def __init__(self, path: Path, keep: Collection[Path] = ()) -> None:
        self.path = path
        self._keep = [file.resolve() for file in keep]
        if inside := next((file for file in self._keep if file.is_dir() and path.resolve().is_relative_to(file)), None):
            raise UsageError(f"The run folder {path} is inside {inside}, which xrt must not change.", _ELSEWHERE)
        self._made = [folder for folder in (path, *path.parents) if not folder.exists()]
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._refuse_foreign(ENTRIES)
            with self._locked():
                self._recover()
                self.staging = Path(tempfile.mkdtemp(prefix=_STAGING, dir=path)).resolve()
                # Held for as long as this run lives, so that another can tell a leftover from work in progress.
                self._alive = FileLock(self.staging / _LOCK, thread_local=False)
                self._alive.acquire()
        except OSError as error:
            raise UsageError(f"The run folder {path} cannot be written: {error.strerror}.", _ELSEWHERE) from error

    def commit(self) -> None:
        fresh = sorted(entry.name for entry in self.staging.iterdir() if not entry.name.startswith(_WORKING))
        with self._locked(), _uninterrupted():
            self._recover()
            self._refuse_foreign(fresh)
            owned = _owned(self.path)
            kept = [entry for entry in owned if entry not in fresh and self._holds_input(entry)]
            (self.staging / MANIFEST).write_text(json.dumps({"xrt_format": FORMAT, "entries": fresh + kept}, indent=2))
            try:
                self._swap([entry for entry in owned if entry not in kept], [*fresh, MANIFEST])
            finally:
                self._recover()
        self._made = []

    def _swap(self, old: list[str], new: list[str]) -> None:
        previous = self.path / _PREVIOUS
        previous.mkdir()
        # From here until it is removed, this list lets `_recover` undo a swap that was cut short.
        (previous / ".incoming").write_text(json.dumps({"old": old, "new": new}))
        for entry in old:
            if os.path.lexists(self.path / entry):
                (self.path / entry).rename(previous / entry)
        for entry in new:
            (self.staging / entry).rename(self.path / entry)
        (previous / ".incoming").unlink()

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

    def _locked(self) -> FileLock:
        return FileLock(self.path / _LOCK)

    def _holds_input(self, entry: str) -> bool:
        return any(file.is_relative_to((self.path / entry).resolve()) for file in self._keep)

    def _refuse_foreign(self, entries: Collection[str]) -> None:
        if (self.path / _PREVIOUS).exists():
            return  # a swap is under way or was cut short; `commit` looks again
        owned = _owned(self.path)
        for entry in (*entries, MANIFEST):
            if entry not in owned and os.path.lexists(self.path / entry):
                raise UsageError(f"{self.path / entry} was not made by xrt, and a run would overwrite it.", _ELSEWHERE)

    def _recover(self) -> None:
        previous = self.path / _PREVIOUS
        if (previous / ".incoming").exists():
            # A list that cannot be read was cut short while it was written, so nothing has moved.
            with contextlib.suppress(ValueError, KeyError, TypeError):
                swap = json.loads((previous / ".incoming").read_text())
                for entry in _plain_names(swap["new"]):
                    if entry not in swap["old"] or os.path.lexists(previous / entry):
                        _remove(self.path / entry)
                for entry in _plain_names(swap["old"]):
                    if os.path.lexists(previous / entry):
                        (previous / entry).rename(self.path / entry)
        _remove(previous)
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
