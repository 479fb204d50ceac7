"""Keep finished run folders by the content of everything that went into them.

An entry is used only if every file in it still has the hash it was stored with, so a damaged one is rebuilt.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import mmap
import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from xrt.core import registry
from xrt.core.environment import has_nvidia_gpu
from xrt.core.options import Options
from xrt.core.report import Kind, Report, Status
from xrt.core.targets import Roster
from xrt.readers.files import split_argument
from xrt.sources.forms import Form
from xrt.sources.tensorflow import plugins
from xrt.storage.digests import digest, files_under

MAX_BYTES = 4 * 2**30
_INDEX = "entry.json"
_PREFIXES = "XLA_ ONEDNN_ DNNL_ CUDA_ NVIDIA_ KERAS_ TF2ONNX_ OMP_ PYTHONPATH LD_ DYLD_"


def root() -> Path:
    if chosen := os.environ.get("XRT_CACHE_DIR"):
        return Path(chosen)
    base = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or Path.home() / ".cache"
    return Path(base) / "xrt"


def _processor() -> str:
    """Kernels are chosen by instruction set, and a cache can move between machines."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as info:
        return next((line for line in info if line.startswith(("flags", "Features"))), "")
    return platform.processor()


def _installed() -> Iterator[str]:
    """Every distribution's folder name, which holds its version, and when it was installed."""
    for entry in sys.path:
        with contextlib.suppress(OSError):
            found = [item for item in os.scandir(entry) if item.name.endswith((".dist-info", ".egg-info"))]
            yield from sorted(f"{item.name} {item.stat().st_mtime_ns}" for item in found)


def _onnx_digests(path: Path) -> list[str] | None:
    """The file and its external data. It is parsed only if the bytes of a `location` entry are in it."""
    with path.open("rb") as file:
        if path.stat().st_size:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                external = content.find(b"\x0a\x08location") >= 0
            if external:
                from xrt.formats.onnx import model as onnx_file

                try:
                    names = onnx_file.data_files(onnx_file.parse(path), path)
                except onnx_file.Unreadable:
                    return None
                return [digest(path.parent / name) for name in (path.name, *names)]
    return [digest(path)]


def _surroundings() -> dict[str, object]:
    """What may change a result beside the check's own files and options."""
    variables = (*_PREFIXES.split(), *registry.flags(), *(f"{each.name.upper()}_" for each in registry.runtimes()))
    return {
        "xrt": [digest(file) for file in files_under(Path(__file__).parents[1]) if file.suffix != ".pyc"],
        "python": [sys.executable, sys.version, *_installed()],
        "plugins": [digest(Path(plugin["path"])) for plugin in plugins.installed()],
        "machine": [platform.platform(), _processor(), os.cpu_count(), has_nvidia_gpu()],
        "variables": sorted(item for item in os.environ.items() if item[0].startswith(variables)),
    }


def key(form: Form, options: Options, run: bool) -> str | None:
    """None when the result also depends on something that cannot be hashed: code, or another environment."""
    in_memory = any(isinstance(argument, Mapping) for argument in options.inputs)
    # An added runtime's code may be edited in place, with no new version.
    added = any(not target.runtime.default for target in Roster.of(options.on, form.kind == "onnx").targets)
    if (
        added
        or options.no_cache
        or form.kind == "builder"
        or form.modules
        or options.trust
        or options.python
        or in_memory
    ):
        return None
    contents = [_onnx_digests(form.path) if form.kind == "onnx" else [digest(form.path)]]
    contents += [_onnx_digests(Path(options.onnx))] if options.onnx else []
    if None in contents:
        return None
    inputs = [digest(split_argument(argument)[1]) for argument in options.inputs]
    # The path counts, because the report and its messages name it.
    facts = [run, str(form.path), contents, inputs, dataclasses.asdict(options) | {"out": None}, _surroundings()]
    return hashlib.sha256(json.dumps(facts, default=repr).encode()).hexdigest()


def is_repeatable(report: Report) -> bool:
    """A time-out, a kill or a crash may go otherwise next time, and so may a GPU whose driver cannot be seen here."""
    steady = all(run.status in (Status.OK, Status.CANNOT_RUN) for run in report.runs)
    on_gpu = has_nvidia_gpu() and any(run.placement for run in report.runs)
    return (
        steady and not on_gpu and report.models[0].complete and all(f.kind is not Kind.CRASH for f in report.findings)
    )


def fetch(name: str, staging: Path, destination: Path) -> Report | None:
    """Copy an entry into `staging`, which will become the run folder `destination`."""
    entry = root() / name
    try:
        index = json.loads((entry / _INDEX).read_text())
        files = {file.relative_to(entry / "run").as_posix(): file for file in files_under(entry / "run")}
        if {relative: digest(file) for relative, file in files.items()} != index["files"]:
            raise ValueError("a file has changed")
        report = Report.model_validate_json(files["report.json"].read_bytes())
        shutil.copytree(entry / "run", staging, dirs_exist_ok=True)
        os.utime(entry)
    except (OSError, ValueError, KeyError, TypeError):
        shutil.rmtree(entry, ignore_errors=True)
        for leftover in staging.iterdir():
            if not leftover.name.startswith("."):
                shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
        return None
    return _moved(report, destination)


def _moved(report: Report, destination: Path) -> Report:
    before, after = (str(Path(folder) / "fresh.onnx") for folder in (report.models[0].folder or "", destination))
    findings = tuple(f.model_copy(update={"next": f.next and f.next.replace(before, after)}) for f in report.findings)
    model = report.models[0].model_copy(update={"folder": str(destination), "cached": True})
    return report.model_copy(update={"models": (model,), "findings": findings})


def store(name: str, staging: Path, report: Report) -> None:
    """Best effort: a cache that cannot be written only costs time."""
    files = [file for file in files_under(staging) if not file.name.startswith(".")]
    if not is_repeatable(report) or sum(file.stat().st_size for file in files) > MAX_BYTES // 2:
        return
    with contextlib.suppress(OSError):
        root().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".new-", dir=root()) as temporary:
            entry = Path(temporary) / "entry"
            shutil.copytree(staging, entry / "run", ignore=shutil.ignore_patterns(".*"))
            (entry / "run" / "report.json").write_text(report.to_json(), encoding="utf-8")
            hashes = {file.relative_to(entry / "run").as_posix(): digest(file) for file in files_under(entry / "run")}
            (entry / _INDEX).write_text(json.dumps({"files": hashes}))
            entry.rename(root() / name)
        _trim()


def _trim() -> None:
    """Drop the entries that were used longest ago. Only what has an index is xrt's to remove."""
    entries = sorted((index.parent for index in root().glob(f"{'?' * 64}/{_INDEX}")), key=lambda e: -e.stat().st_mtime)
    total = 0
    for entry in entries:
        total += sum(file.stat().st_size for file in files_under(entry))
        if total > MAX_BYTES:
            shutil.rmtree(entry, ignore_errors=True)
