"""A run folder's `manifest.json`: each file that xrt wrote there, with its digest. Every other file is the user's."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath

from xrt.core.report import Culprit
from xrt.storage import archive
from xrt.storage.digests import digest, files_under

FORMAT = 1
NAME, EXPORT, REPORT = "manifest.json", "model.onnx", "report.json"
ENTRIES = (EXPORT, REPORT, "io.npz", "fresh.onnx", "repro", "logs", "record")
# What the first release, whose manifest has no digests, wrote inside its folders.
_RELEASED = re.compile(
    r"repro/(\d+/)?(repro\.py|bug-report\.md|graph\.pb|(io|whole)\.npz|model\.onnx(\.data)?)"
    r"|record/(index\.json|run\.json|tensors\.bin)"
    rf"|logs/({'|'.join(Culprit)}|onnx|probe|diagnosis)(-devices?|-plugin)?\.log"
)
# Its manifest was written last, so a newer file was edited. A copy of the folder may have taken this long.
_COPY_SECONDS = 60


def plain(names: Iterable[object]) -> list[str]:
    """A list read from disk may be damaged, and must not lead outside the folder."""
    texts = [name for name in names if isinstance(name, str) and "\0" not in name]
    return [t for t in texts if (parts := Path(t).parts) and "/".join(parts) == t and ".." not in parts]


def is_intact(folder: Path, name: str, expected: str) -> bool:
    """Whether the file is as xrt wrote it. xrt makes no links, so one on the way to it is the user's."""
    steps = [PurePosixPath(name), *PurePosixPath(name).parents[:-1]]
    if any(os.path.islink(folder / step) for step in steps) or not os.path.isfile(folder / name):
        return False
    return os.access(folder / name, os.R_OK) and digest(folder / name) == expected


def read(folder: Path) -> dict[str, str] | None:
    """Each listed file's digest when it was written, by relative path. None if xrt wrote no manifest here."""
    try:
        found = json.loads((folder / NAME).read_bytes())
        if "xrt_format" not in found or (folder / NAME).is_symlink():
            return None
        files = found["files"] if "files" in found else _released(folder, plain(found["entries"]))
        return {name: str(files[name]) for name in plain(files) if name != NAME}
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None


def text(files: Mapping[str, str]) -> str:
    entries = sorted({name.partition("/")[0] for name in files})
    return json.dumps({"xrt_format": FORMAT, "entries": entries, "files": dict(sorted(files.items()))}, indent=2)


def _released(folder: Path, entries: Iterable[str]) -> dict[str, str]:
    """A file that shows signs of an edit gets a digest that nothing has."""
    checksums, latest = _recorded_checksums(folder), (folder / NAME).stat().st_mtime + _COPY_SECONDS
    files = {}
    for file in (file for entry in entries for file in files_under(folder / entry) if file.is_file()):
        name = file.relative_to(folder).as_posix()
        if name in checksums:
            files[name] = digest(file) if archive.checksum(file) == checksums[name] else ""
        elif "/" not in name or _RELEASED.fullmatch(name):
            files[name] = digest(file) if file.stat().st_mtime <= latest else ""
    return files


def _recorded_checksums(folder: Path) -> dict[str, str]:
    try:
        index, run = (json.loads((folder / archive.FOLDER / name).read_bytes()) for name in ("index.json", "run.json"))
        return {**index["checksums"], **(run["file"] or {}).get("checksums", {})}
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return {}
