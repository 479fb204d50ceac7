"""The commands. What only one of them needs is imported when it runs, so that `--help` is quick."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from xrt.cli import flags, output, start
from xrt.cli.output import Outlet
from xrt.commands.session import system_errors
from xrt.core.errors import UsageError
from xrt.core.options import Options
from xrt.core.report import ExitCode
from xrt.core.wording import counted
from xrt.project import batch, config, guarding, selection, watch
from xrt.project.jobs import Job
from xrt.readers.files import input_paths
from xrt.storage.folder import reserved
from xrt.storage.guard import Guard
from xrt.workers.launch import Workers

_FORMS = "A SavedModel folder, a .keras, .h5, frozen .pb or .onnx file, or file.py:function."
_MODEL = typer.Argument(metavar="MODEL", help=_FORMS, show_default=False)
_MODELS = typer.Argument(metavar="[MODEL]...", help=f"{_FORMS} With none, those in pyproject.toml.", show_default=False)
RunDir = Annotated[Path, typer.Argument(metavar="RUN_DIR", help="A finished check's run folder.", show_default=False)]
RunDirs = Annotated[list[Path], typer.Argument(metavar="RUN_DIR...", help="Finished checks' run folders.")]
OpName = Annotated[str, typer.Argument(metavar="NAME", help="An op of tf.raw_ops, such as Exp.", show_default=False)]
Attrs = Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="An attribute of the op. Repeatable.")]
HandoverDir = Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.", show_default=False)]
WithInputs = Annotated[bool, typer.Option("--with-inputs", metavar=" ", help="Include your own rows as test cases.")]
Clear = Annotated[bool, typer.Option("--clear", metavar=" ", help="Delete the runtime releases that xrt installed.")]
Gradient = Annotated[bool, typer.Option("--gradient", metavar=" ", help="Compare its registered gradient instead.")]


def _plan(models: list[str], given: dict[str, Any], run: bool) -> tuple[config.Config, list[Job]]:
    if given["no_config"] and given["config"]:
        raise UsageError("--config names a configuration, and --no-config asks for none.", "Drop one of them.")
    project = config.Config() if given["no_config"] else config.load(given["config"])
    return project, selection.plan(models, flags.options(given), project, run)


def _checked(models: list[str], given: dict[str, Any], run: bool, workers: Workers) -> Callable[[], NoReturn]:
    """Do the work, and return what tells the result."""
    project, jobs = _plan(models, given, run)
    guard, jobs = guarding.guarded(jobs, project)
    files = flags.reports(given)
    for name, path in flags.reports(project.command if run else {}).items():
        if not path == output.STANDARD_OUTPUT in files.values():  # a flag that takes it takes it from these too
            files.setdefault(name, path)
    written = [path for job in jobs for path in guarding.written_by(job)] if files else []
    outlet = Outlet(files, guard, written, only=jobs[0].folder if len(jobs) == 1 else None)
    at_once, scheduler = selection.parallelism(given["jobs"], given["scheduler"], project) if run else (1, None)
    with output.progress() as progress:
        if len(jobs) == 1 and at_once >= 1 and not scheduler:
            report = jobs[0].attempt(workers, progress)
        else:
            report = batch.check_many(jobs, progress, at_once, scheduler, workers)
    return lambda: outlet.deliver(report, guarding.deliver(guard, jobs, report))


def _run(models: list[str], given: dict[str, Any], run: bool) -> None:
    with start.workers() as workers:
        tell = _checked(models, given, run, workers)
    tell()


def _watch(models: list[str], given: dict[str, Any]) -> None:
    watcher = watch.Watcher(lambda: _plan(models, given, True))  # misuse that no save can mend ends the command
    with start.workers() as workers:
        while True:
            try:
                tell = _checked(models, given, True, workers)
                if watcher.is_current():  # or the verdict would be on files that are gone
                    tell()
            except UsageError as error:
                output.misuse(error)
            except typer.Exit:
                pass
            sys.stdout.flush()
            print(f"xrt: watching {counted(len(watcher.seen), 'file')}; Ctrl-C stops.", file=sys.stderr, flush=True)
            watcher.wait()


@flags.declared()
def check(models: Annotated[list[str] | None, _MODELS] = None, **given: Any) -> None:
    """Export, validate, run, compare and diagnose."""
    return _watch(models or [], given) if given["watch"] else _run(models or [], given, run=True)


@flags.declared()
def export(model: Annotated[str, _MODEL], **given: Any) -> None:
    """Export and validate only."""
    _run([model], given, run=False)


@flags.declared(
    onnx="Run this file in place of the recorded one.",
    on="Replaces the recorded targets.",
    out="Where the replay's own results go; default exports/<model name>-replay/.",
)
def replay(folders: RunDirs, **given: Any) -> None:
    """Run a finished check's cases again, with no TensorFlow."""
    from xrt.project import replays

    options = flags.options(given)
    planned = replays.plan(folders, options)
    guard, written = replays.guarded(planned, given["onnx"])
    outlet = Outlet(flags.reports(given), guard, written, planned[0].out if len(planned) == 1 else None)
    with Workers() as workers, output.progress() as progress:
        report = replays.run(planned, options, workers, progress)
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


def handover(folder: RunDir, out: HandoverDir, with_inputs: WithInputs = False) -> None:
    """Write what the team that serves the model needs, with tests."""
    from xrt.commands.handover.run import hand_over
    from xrt.render.handover import render

    with Workers() as workers, output.progress() as progress:
        described = hand_over(folder, out, workers, with_inputs, progress)
    Outlet({}, Guard()).show(lambda width: render(described, out, width))


@flags.declared(python="Examine this interpreter's TensorFlow.", strict="Exit 1 if there is a problem.")
def doctor(clear: Clear = False, **given: Any) -> None:
    """Show versions, devices, providers, plugins and known conflicts."""
    from xrt.commands.doctor.examine import examine
    from xrt.render.doctor import render
    from xrt.workers import environments

    options, outlet = Options(**flags.options(given)), Outlet(flags.reports(given), Guard())
    if clear:
        with system_errors():
            print(f"Deleted {counted(environments.clear(), 'environment')}.")
        return
    with Workers() as workers, output.progress() as progress:
        checkup = examine(workers, options.interpreter, progress)
    outlet.show(lambda width: render(checkup, width))
    outlet.write(lambda _: checkup.model_dump_json(indent=2, by_alias=True) + "\n")
    raise typer.Exit(ExitCode.FAIL if options.strict and checkup.faults else ExitCode.PASS)
