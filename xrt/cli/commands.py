"""The commands. What only one of them needs is imported when it runs, so that `--help` is quick."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from xrt.cli import flags, output
from xrt.cli.output import Outlet
from xrt.core.errors import UsageError
from xrt.core.options import Options
from xrt.core.report import ExitCode
from xrt.project import batch, config, guarding, selection
from xrt.readers.files import input_paths
from xrt.sources.reads import external_data
from xrt.storage.folder import copies_of, reserved
from xrt.storage.guard import Guard
from xrt.storage.manifest import EXPORT
from xrt.workers.launch import Workers

_FORMS = "A SavedModel folder, a .keras, .h5, frozen .pb or .onnx file, or file.py:function."
_MODEL = typer.Argument(metavar="MODEL", help=_FORMS, show_default=False)
_MODELS = typer.Argument(metavar="[MODEL]...", help=f"{_FORMS} With none, those in pyproject.toml.", show_default=False)
RunDir = Annotated[Path, typer.Argument(metavar="RUN_DIR", help="A finished check's run folder.", show_default=False)]
OpName = Annotated[str, typer.Argument(metavar="NAME", help="An op of tf.raw_ops, such as Exp.", show_default=False)]
Attrs = Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="An attribute of the op. Repeatable.")]
Gradient = Annotated[bool, typer.Option("--gradient", metavar=" ", help="Compare its registered gradient instead.")]


def _run(models: list[str], given: dict[str, Any], run: bool) -> None:
    if given["no_config"] and given["config"]:
        raise UsageError("--config names a configuration, and --no-config asks for none.", "Drop one of them.")
    project = config.Config() if given["no_config"] else config.load(given["config"])
    guard, jobs = guarding.guarded(selection.plan(models, flags.options(given), project, run), project)
    files = flags.reports(given)
    for name, path in flags.reports(project.command if run else {}).items():
        if not path == output.STANDARD_OUTPUT in files.values():  # a flag that takes it takes it from these too
            files.setdefault(name, path)
    written = [path for job in jobs for path in guarding.written_by(job)] if files else []
    outlet = Outlet(files, guard, written, only=jobs[0].folder if len(jobs) == 1 else None)
    at_once, scheduler = selection.parallelism(given["jobs"], given["scheduler"], project) if run else (1, None)
    with output.progress() as progress:
        if len(jobs) == 1 and at_once >= 1 and not scheduler:
            with Workers() as workers:
                report = jobs[0].attempt(workers, progress)
        else:
            report = batch.check_many(jobs, progress, at_once, scheduler)
    outlet.deliver(report, guarding.deliver(guard, jobs, report))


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
    from xrt.commands.replay.run import replay_folder, replay_run

    options = flags.options(given)
    checked = Path(given["onnx"] or folder / EXPORT)
    copies, out = copies_of(checked, external_data(checked)), replay_folder(folder, given["out"])
    outlet = Outlet(flags.reports(given), Guard([*reserved(folder), *copies.values()]), reserved(out, copies), out)
    with Workers() as workers, output.progress() as progress:
        report = replay_run(folder, workers, progress, **options)
    outlet.deliver(report)


@flags.declared(on="Replaces the default targets: tf:eager, tf:graph or tf:xla, with a device as in tf:eager@GPU:0.")
def op(name: OpName, attr: Attrs = None, gradient: Gradient = False, **given: Any) -> None:
    """Compare one tf.raw_ops op, or its gradient, across TensorFlow's modes and devices."""
    from xrt.commands.op.run import compare_op, op_folder

    options = Options(**flags.options(given))
    if unpaired := [text for text in attr or () if "=" not in text]:
        raise UsageError(f"--attr {unpaired[0]} cannot be read.", "Write it as --attr depth_radius=2.")
    out = op_folder(name, gradient, options.out)
    outlet = Outlet(flags.reports(given), Guard(input_paths(options.inputs)), reserved(out), out)
    with Workers() as workers, output.progress() as progress:
        report = compare_op(name, options, workers, dict(text.split("=", 1) for text in attr or ()), gradient, progress)
    outlet.deliver(report)


@flags.declared(python="Examine this interpreter's TensorFlow.", strict="Exit 1 if there is a problem.")
def doctor(**given: Any) -> None:
    """Show versions, devices, providers, plugins and known conflicts."""
    from xrt.commands.doctor.examine import examine
    from xrt.render.doctor import render

    options, outlet = Options(**flags.options(given)), Outlet(flags.reports(given), Guard())
    with Workers() as workers, output.progress() as progress:
        checkup = examine(workers, options.interpreter, progress)
    outlet.show(lambda width: render(checkup, width))
    outlet.write(lambda _: checkup.model_dump_json(indent=2, by_alias=True) + "\n")
    raise typer.Exit(ExitCode.FAIL if options.strict and checkup.faults else ExitCode.PASS)
