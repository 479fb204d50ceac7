"""The files that a check reads, for the guard."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Mapping
from pathlib import Path

from xrt.core.errors import UsageError
from xrt.core.options import Options, StrPath
from xrt.readers.files import split_argument
from xrt.sources import forms, reads
from xrt.sources.forms import Form
from xrt.storage.folder import RunFolder, copies_of


def of_options(options: Options) -> list[Path]:
    files = [split_argument(each)[1] for each in options.inputs if not isinstance(each, Mapping)]
    files += [Path(path) for path in (options.versions_from, options.labels) if path]
    return files + (reads.with_data(Path(options.onnx)) if options.onnx else [])


def of_check(model: StrPath, options: Options) -> list[Path]:
    """Raises nothing: a model that cannot be read fails its own check, and must not be lost to another's."""
    files = [Path(model)] if os.path.isfile(model) else []
    with contextlib.suppress(UsageError):
        files += of_options(options)
    with contextlib.suppress(UsageError):
        files += reads.files_of(forms.identify(model, trust=True))
    return files


def copies(form: Form, options: Options) -> dict[str, Path]:
    """The user's ONNX files that the run folder will hold as they are."""
    whole = form.kind == "onnx" and not (options.from_ or options.to)
    checked = Path(options.onnx) if options.onnx else form.path if whole else None
    return copies_of(checked, reads.external_data(checked)) if checked else {}


def run_folder(out: Path, form: Form, options: Options, others: Collection[Path], run: bool) -> RunFolder:
    """`others` are what the rest of the command reads: its configuration, and other models' files."""
    read = [*reads.files_of(form), *of_options(options), *others]
    return RunFolder(out, read, copies(form, options), export_only=not run)
