"""How much memory this process and its workers may use."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from xrt.core.errors import UsageError

VARIABLE = "XRT_MEMORY_GIB"
# From these sizes of a model and of a case's inputs, runtimes take turns, and each gives its memory back.
HEAVY_FILE_BYTES, HEAVY_CASE_ELEMENTS = 2**29, 2**24
_GROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def _container_limits() -> Iterator[int]:
    """Of this process's control group and those above it, in either version."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root, name = (_GROUPS / "memory", "memory.limit_in_bytes") if controllers else (_GROUPS, "memory.max")
        for group in (Path(path.lstrip("/")), *Path(path.lstrip("/")).parents):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                yield int((root / group / name).read_text())


def give_back() -> None:
    """glibc keeps what was freed for later, which for a model that is done with is most of a worker's memory."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def limit() -> float:
    """In bytes. Not what is free now, so that the same machine always gets the same cases."""
    import psutil

    if not (text := os.environ.get(VARIABLE)):
        return min([psutil.virtual_memory().total, *_container_limits()])
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return float(text) * 2**30
    raise UsageError(f"{VARIABLE}={text} is no amount of memory.", "Give a number of GiB, such as 16, or unset it.")
