"""Check one model, from its path to its run folder."""

from __future__ import annotations

import os
from collections.abc import Collection
from pathlib import Path

from xrt.commands.session import Progress, default_folder, run_in
from xrt.core.errors import UsageError
from xrt.core.options import Options, StrPath
from xrt.core.report import Report
from xrt.core.targets import Roster
from xrt.judge import accept
from xrt.project import cache, files, surroundings
from xrt.readers.files import input_paths
from xrt.readers.locks import versions_in
from xrt.sources import forms
from xrt.sources.forms import Form
from xrt.sources.workers import tensorflow_worker
from xrt.workers.launch import Workers
from xrt.workers.session import Session


def check_model(
    model: StrPath,
    options: Options,
    workers: Workers,
    progress: Progress = lambda _: None,
    run: bool = True,
    also_read: Collection[Path] = (),
) -> Report:
    """Export, validate and, unless `run` is false, run, judge and diagnose. Raises `UsageError` for misuse."""
    form = forms.identify(model, options.trust)
    roster = Roster.of(options.on, source_is_onnx=form.kind == "onnx")
    _require_given(form, options, run)
    out = Path(options.out) if options.out else default_folder(form.name)

    def cached(session: Session) -> Report:
        workers.renew(around := surroundings.fingerprint())
        key = cache.key(form, options, run, around)
        if key and (report := cache.fetch(key, session.staging, out)):
            return report
        report = accept.apply(_afresh(session, form, roster, run), options, run)
        workers.move_logs(session.staging / "logs")
        # A file may have changed while it was being checked.
        if key and key == cache.key(form, options, run, surroundings.fingerprint()):
            cache.store(key, session.staging, report)
        return report

    return run_in(files.run_folder(out, form, options, also_read, run), options, workers, progress, cached)


def _afresh(session: Session, form: Form, roster: Roster, run: bool) -> Report:
    if form.kind != "onnx":  # TensorFlow takes seconds to import, so it starts before xrt's own heavy imports
        tensorflow_worker(session.workers, session.options.interpreter).start()
    from xrt.commands import check, summary

    steps = check.check(session, form, roster) if run else check.export(session, form)
    return summary.report_of(session, form.name, str(form.path) + (f":{form.function}" if form.function else ""), steps)


def _require_given(form: Form, options: Options, run: bool) -> None:
    """Check the user's files before anything slow starts."""
    input_paths(options.inputs)
    if options.onnx:
        forms.require_file(Path(options.onnx), "--onnx")
    if options.labels:
        forms.require_file(Path(options.labels), "--labels")
    if options.versions_from:
        versions_in(Path(options.versions_from))
    if options.interpreter and not (os.path.isfile(options.interpreter) and os.access(options.interpreter, os.X_OK)):
        raise UsageError(f"--python {options.python} is no program.", "Give the interpreter, such as .venv/bin/python.")
    if form.kind == "onnx" and not run:
        raise UsageError(f"{form.path} is ONNX already.", "Use `xrt check` to validate and run it.")
    if form.kind == "onnx" and options.float32:
        raise UsageError(f"--float32 is for a Keras model, and {form.path} is ONNX.", "Drop --float32.")
    if form.kind == "onnx" and options.stock:
        raise UsageError(f"--stock asks for an export, and {form.path} is ONNX already.", "Drop --stock.")
