"""Check one model, from its path to its run folder."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from xrt.core.errors import UsageError
from xrt.core.options import Options, StrPath
from xrt.core.report import Report
from xrt.core.targets import Roster
from xrt.judge import accept
from xrt.project import cache
from xrt.readers.files import input_paths
from xrt.sources import forms
from xrt.sources.forms import Form
from xrt.storage.folder import RunFolder
from xrt.workers.launch import Workers

Progress = Callable[[str], None]


def default_folder(name: str) -> Path:
    return Path("exports") / name


@contextlib.contextmanager
def system_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        which = f" ({error.filename})" if error.filename else ""
        raise UsageError(
            f"A file could not be written{which}: {error.strerror or error}.",
            "Free some space, or choose other folders with --out and TMPDIR. The previous run is untouched.",
        ) from error


def check_model(
    model: StrPath, options: Options, workers: Workers, progress: Progress = lambda _: None, run: bool = True
) -> Report:
    """Export, validate and, unless `run` is false, run, judge and diagnose. Raises `UsageError` for misuse."""
    form = forms.identify(model, options.trust)
    roster = Roster.of(options.on, source_is_onnx=form.kind == "onnx")
    given = _given_files(form, options, run)
    out = Path(options.out) if options.out else default_folder(form.name)
    with system_errors(), RunFolder(out, keep=given) as folder:
        key = cache.key(form, options, run)
        report = cache.fetch(key, folder.staging, out) if key else None
        if report is None:
            report = accept.apply(_run_stages(form, options, roster, workers, folder, progress, run), options, run)
            workers.move_logs(folder.staging / "logs")
            if key and key == cache.key(form, options, run):  # a file may have changed while it was being checked
                cache.store(key, folder.staging, report)
        (folder.staging / "report.json").write_text(report.to_json(), encoding="utf-8")
        folder.commit()
    return report


def _run_stages(
    form: Form, options: Options, roster: Roster, workers: Workers, folder: RunFolder, progress: Progress, run: bool
) -> Report:
    if form.kind != "onnx":  # TensorFlow takes seconds to import, so it starts before xrt's own heavy imports
        workers.tensorflow(options.interpreter).start()
    from xrt.commands.check import Stages

    scratch = Path(tempfile.mkdtemp(prefix="check-", dir=workers.folder))
    try:
        return Stages(form, options, roster, workers, scratch, folder, progress).report(run)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _given_files(form: Form, options: Options, run: bool) -> list[Path]:
    """The user's files, each checked before anything slow starts."""
    files = [form.path, *input_paths(options.inputs)]
    if options.onnx:
        forms.require_file(Path(options.onnx), "--onnx")
        files.append(Path(options.onnx))
    if options.interpreter and not (os.path.isfile(options.interpreter) and os.access(options.interpreter, os.X_OK)):
        raise UsageError(f"--python {options.python} is no program.", "Give the interpreter, such as .venv/bin/python.")
    if form.kind == "onnx" and not run:
        raise UsageError(f"{form.path} is ONNX already.", "Use `xrt check` to validate and run it.")
    if form.kind == "onnx" and options.stock:
        raise UsageError(f"--stock asks for an export, and {form.path} is ONNX already.", "Drop --stock.")
    return files
