"""The cache's files: finished run folders, each under a key.

An entry is used only if every file in it still has the hash it was stored with, so a damaged one is rebuilt.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import tempfile
from pathlib import Path

from xrt.core.report import Report
from xrt.storage.digests import digest, files_under
from xrt.storage.folder import staged_files
from xrt.storage.manifest import REPORT

MAX_BYTES = 4 * 2**30
_INDEX = "entry.json"


def root() -> Path:
    if chosen := os.environ.get("XRT_CACHE_DIR"):
        return Path(chosen)
    base = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or Path.home() / ".cache"
    return Path(base) / "xrt"


def _digests(run: Path) -> dict[str, str]:
    return {name: digest(run / name) for name in staged_files(run)}


def take(key: str, staging: Path) -> Report | None:
    """Copy an entry into `staging`."""
    entry = root() / key
    try:
        if _digests(entry / "run") != json.loads((entry / _INDEX).read_text())["files"]:
            raise ValueError("a file has changed")
        report = Report.model_validate_json((entry / "run" / REPORT).read_bytes())
        shutil.copytree(entry / "run", staging, dirs_exist_ok=True)
        os.utime(entry)
    except (OSError, ValueError, KeyError, TypeError):
        shutil.rmtree(entry, ignore_errors=True)
        for leftover in staging.iterdir():
            if not leftover.name.startswith(".xrt"):
                shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
        return None
    return report


def put(key: str, staging: Path, report: Report) -> None:
    """Best effort: a cache that cannot be written only costs time."""
    names = staged_files(staging)
    if sum((staging / name).stat().st_size for name in names) > MAX_BYTES // 2:
        return
    with contextlib.suppress(OSError):
        root().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".new-", dir=root()) as temporary:
            run = Path(temporary) / "entry" / "run"
            for name in [*names, REPORT]:
                (run / name).parent.mkdir(parents=True, exist_ok=True)
            for name in names:
                shutil.copyfile(staging / name, run / name)
            (run / REPORT).write_text(report.to_json(), encoding="utf-8")
            (run.parent / _INDEX).write_text(json.dumps({"files": _digests(run)}))
            run.parent.rename(root() / key)
        _trim()


def _trim() -> None:
    """Drop the entries that were used longest ago. Only what has an index is xrt's to remove."""
    entries = sorted((index.parent for index in root().glob(f"{'?' * 64}/{_INDEX}")), key=lambda e: -e.stat().st_mtime)
    total = 0
    for entry in entries:
        total += sum(file.stat().st_size for file in files_under(entry))
        if total > MAX_BYTES:
            shutil.rmtree(entry, ignore_errors=True)
