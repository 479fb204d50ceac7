"""The commands. What only one of them needs is imported when it runs, so that `--help` is quick."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from xrt.cli import flags, output
from xrt.core.errors import UsageError
from xrt.core.options import Options
from xrt.core.report import ExitCode
from xrt.project import batch, config, selection
from xrt.project.jobs import Job
from xrt.project.pipeline import check_model
from xrt.readers.files import input_paths, split_argument
from xrt.storage.folder import ENTRIES, MANIFEST
from xrt.workers.launch import Workers

_FORMS = "A SavedModel folder, a .keras, .h5, frozen .pb or .onnx file, or file.py:function."
_MODEL = typer.Argument(metavar="MODEL", help=_FORMS, show_default=False)
_MODELS = typer.Argument(metavar="[MODEL]...", help=f"{_FORMS} With none, those in pyproject.toml.", show_default=False)
RunDir = Annotated[Path, typer.Argument(metavar="RUN_DIR", help="A finished check's run folder.", show_default=False)]
OpName = Annotated[str, typer.Argument(metavar="NAME", help="An op of tf.raw_ops, such as Exp.", show_default=False)]
Attrs = Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="An attribute of the op. Repeatable.")]
Gradient = Annotated[bool, typer.Option("--gradient", metavar=" ", help="Compare its registered gradient instead.")]


def _sources(job: Job) -> list[str]:
    model = re.sub(r"(?<=\.py):\w+$", "", str(job.model))
    files = [model, job.options.onnx, *(split_argument(each)[1] for each in job.options.inputs)]
    return [str(file) for file in files if file]


def _run(models: list[str], given: dict[str, Any], run: bool) -> None:
    if given["no_config"] and given["config"]:
        raise UsageError("--config names a configuration, and --no-config asks for none.", "Drop one of them.")
    project = config.Config() if given["no_config"] else config.load(given["config"])
    jobs = selection.plan(models, flags.options(given), project, run)
    files = flags.reports(given)
    for name, path in flags.reports(project.command if run else {}).items():
        if not path == output.STANDARD_OUTPUT in files.values():  # a flag that takes it takes it from these too
            files.setdefault(name, path)
    protected = [file for job in jobs for file in _sources(job)] + ([str(project.file)] if project.file else [])
    output.check_destinations(files, protected)
    at_once, scheduler = selection.parallelism(given["jobs"], given["scheduler"], project) if run else (1, None)
    with output.progress() as progress:
        if len(jobs) == 1 and at_once >= 1 and not scheduler:
            with Workers() as workers:
                report = jobs[0].named(check_model(jobs[0].model, jobs[0].options, workers, progress, run))
        else:
            report = batch.check_many(jobs, progress, at_once, scheduler)
    output.deliver(report, files)


@flags.declared()
def check(models: Annotated[list[str] | None, _MODELS] = None, **given: Any) -> None:
    """Export, validate, run, compare and diagnose."""
    _run(models or [], given, run=True)


@flags.declared()
def export(model: Annotated[str, _MODEL], **given: Any) -> None:
    """Export and validate only."""
    _run([model], given, run=False)


@flags.declared(
    onnx="Run this file in place of the recorded one.",
    on="Replaces the recorded targets.",
    out="Where the replay's own results go; default exports/<model name>-replay/.",
)
def replay(folder: RunDir, **given: Any) -> None:
    """Run a finished check's cases again, with no TensorFlow."""
    from xrt.commands.replay.run import replay_run

    options, files = flags.options(given), flags.reports(given)
    recorded = [str(folder / entry) for entry in (*ENTRIES, MANIFEST)]
    output.check_destinations(files, recorded + ([given["onnx"]] if given["onnx"] else []))
    with Workers() as workers, output.progress() as progress:
        report = replay_run(folder, workers, progress, **options)
    output.deliver(report, files)


@flags.declared(on="Replaces the default targets: tf:eager, tf:graph or tf:xla, with a device as in tf:eager@GPU:0.")
def op(name: OpName, attr: Attrs = None, gradient: Gradient = False, **given: Any) -> None:
    """Compare one tf.raw_ops op, or its gradient, across TensorFlow's modes and devices."""
    from xrt.commands.op.run import compare_op

    options, files = Options(**flags.options(given)), flags.reports(given)
    if unpaired := [text for text in attr or () if "=" not in text]:
        raise UsageError(f"--attr {unpaired[0]} cannot be read.", "Write it as --attr depth_radius=2.")
    output.check_destinations(files, [str(path) for path in input_paths(options.inputs)])
    with Workers() as workers, output.progress() as progress:
        report = compare_op(name, options, workers, dict(text.split("=", 1) for text in attr or ()), gradient, progress)
    output.deliver(report, files)


@flags.declared(python="Examine this interpreter's TensorFlow.", strict="Exit 1 if there is a problem.")
def doctor(**given: Any) -> None:
    """Show versions, devices, providers, plugins and known conflicts."""
    from xrt.commands.doctor.examine import examine
    from xrt.render.doctor import render

    options, files = Options(**flags.options(given)), flags.reports(given)
    output.check_destinations(files, [])
    with Workers() as workers, output.progress() as progress:
        checkup = examine(workers, options.interpreter, progress)
    output.show(lambda width: render(checkup, width), files)
    output.write(files, lambda _: checkup.model_dump_json(indent=2, by_alias=True) + "\n")
    raise typer.Exit(ExitCode.FAIL if options.strict and checkup.faults else ExitCode.PASS)
