"""Hash files and folders by content."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

# A file that keeps its inode, size and both times within one process has not changed, so it is read once.
_known: dict[tuple[object, ...], str] = {}


def _file_digest(path: Path) -> str:
    status = path.stat()
    identity = (path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    if identity not in _known or status.st_size < 2**24:  # clocks are coarse, and small files are cheap
        with path.open("rb") as file:
            _known[identity] = hashlib.file_digest(file, "sha256").hexdigest()
    return _known[identity]


def files_under(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    found = [Path(root, name) for root, _, names in os.walk(path, followlinks=True) for name in names]
    return sorted(file for file in found if file.is_file())


def digest(path: Path) -> str:
    if not path.is_dir():
        return _file_digest(path)
    listing = "\n".join(f"{file.relative_to(path).as_posix()!a} {_file_digest(file)}" for file in files_under(path))
    return hashlib.sha256(listing.encode()).hexdigest()
