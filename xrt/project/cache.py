"""Keep finished run folders by the content of everything that went into them."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from xrt.core.environment import has_nvidia_gpu
from xrt.core.options import Options
from xrt.core.report import Kind, Report, Status
from xrt.core.targets import Roster
from xrt.project import files
from xrt.sources import reads
from xrt.sources.forms import Form
from xrt.storage import shelf
from xrt.storage.digests import digest
from xrt.storage.folder import relocated


def key(form: Form, options: Options, run: bool, surroundings: str) -> str | None:
    """None when the result also depends on what cannot be hashed: code, unknown files or another environment."""
    in_memory = any(isinstance(argument, Mapping) for argument in options.inputs)
    # An added runtime's code may be edited in place, with no new version.
    targets = Roster.of(options.on, form.kind == "onnx").targets
    added = any(not target.runtime.adapter.startswith("xrt.") for target in targets)
    # A range gains releases, and a timing is of now.
    passing = options.cost or options.versions_from or any(t.versions and not t.is_one_release for t in targets)
    if any((options.no_cache, options.trust, options.python, in_memory, added, passing)) or reads.reads_more(form):
        return None
    try:
        # The paths count, because the report and its messages name them.
        contents = [(str(file), digest(file)) for file in (*reads.files_of(form), *files.of_options(options))]
    except OSError:  # whoever opens it will say so
        return None
    facts = [run, contents, dataclasses.asdict(options) | {"out": None}, surroundings]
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
    if (report := shelf.take(name, staging)) is None:
        return None
    model = report.models[0].but(folder=str(destination), cached=True, target_seconds={})
    return relocated(report, Path(report.models[0].folder or ""), destination).but(models=[model])


def store(name: str, staging: Path, report: Report) -> None:
    if is_repeatable(report):
        shelf.put(name, staging, report)
