"""`xrt check` and `xrt export`."""

from __future__ import annotations

import dataclasses
import re
from typing import Annotated, Any

import typer

from xrt.cli import flags, output
from xrt.core.errors import UsageError
from xrt.core.options import Options, parse_pairs
from xrt.project import batch, config
from xrt.project import selection as planning
from xrt.project.jobs import Job
from xrt.project.pipeline import check_model
from xrt.readers.files import split_argument
from xrt.workers.launch import Workers

_MODEL_HELP = "A SavedModel folder, a .keras, .h5, frozen .pb or .onnx file, or file.py:function."
_MODELS_HELP = f"{_MODEL_HELP} With none, the models in pyproject.toml."
# These have a --no- form, so that a flag can turn off what the configuration turns on.
_NEGATABLE = ("strict", "thorough")


def given_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """The `Options` fields that were set on the command line."""
    fields = {field.name for field in dataclasses.fields(Options)}
    given = {
        name: value for name, value in arguments.items() if name in fields and value is not None and value is not False
    }
    return {name: parse_pairs(name, value) if name in config.PAIRED else value for name, value in given.items()}


def _sources(job: Job) -> list[str]:
    model = re.sub(r"(?<=\.py):\w+$", "", str(job.model))
    files = [model, job.options.onnx, *(split_argument(each)[1] for each in job.options.inputs)]
    return [str(file) for file in files if file]


def _run(models: list[str], arguments: dict[str, Any], run: bool) -> None:
    if arguments["no_config"] and arguments["config_file"]:
        raise UsageError("--config names a configuration, and --no-config asks for none.", "Drop one of them.")
    project = config.Config() if arguments["no_config"] else config.load(arguments["config_file"])
    given = given_options(arguments) | {name: False for name in _NEGATABLE if arguments.get(name) is False}
    jobs = planning.plan(models, given, project, run)
    files = {name: arguments[name] for name in config.REPORTS}
    for name in config.REPORTS if run else ():
        # A flag that takes standard output takes it from the configuration too.
        if not files[name] and not (project.command.get(name) == output.STANDARD_OUTPUT in files.values()):
            files[name] = project.command.get(name)
    protected = [file for job in jobs for file in _sources(job)] + ([str(project.file)] if project.file else [])
    output.check_destinations(files, protected)
    at_once, scheduler = planning.parallelism(arguments["jobs"], arguments["scheduler"], project) if run else (1, None)
    with output.progress() as progress:
        if len(jobs) == 1 and at_once >= 1 and not scheduler:
            with Workers() as workers:
                report = jobs[0].named(check_model(jobs[0].model, jobs[0].options, workers, progress, run))
        else:
            report = batch.check_many(jobs, progress, at_once, scheduler)
    output.deliver(report, files)
    raise typer.Exit(report.exit_code)


def check(
    models: Annotated[
        list[str] | None, typer.Argument(metavar="[MODEL]...", help=_MODELS_HELP, show_default=False)
    ] = None,
    onnx: flags.Onnx = None,
    signature: flags.Signature = None,
    from_: flags.From = None,
    to: flags.To = None,
    map: flags.Map = None,
    state: flags.State = None,
    stock: flags.Stock = False,
    opset: flags.Opset = None,
    python: flags.Python = None,
    trust: flags.Trust = False,
    inputs: flags.Inputs = None,
    only_inputs: flags.OnlyInputs = False,
    shape: flags.Shape = None,
    range: flags.Range = None,
    value: flags.Value = None,
    thorough: flags.Thorough = None,
    seed: flags.Seed = None,
    on: flags.On = None,
    expect: flags.Expect = None,
    strict: flags.Strict = None,
    atol: flags.Atol = None,
    rtol: flags.Rtol = None,
    timeout: flags.Timeout = None,
    diagnosis_time: flags.DiagnosisTime = None,
    out: flags.Out = None,
    json: flags.Json = None,
    junit: flags.Junit = None,
    html: flags.Html = None,
    markdown: flags.Markdown = None,
    no_cache: flags.NoCache = False,
    config_file: flags.ConfigFile = None,
    no_config: flags.NoConfig = False,
    jobs: flags.Jobs = None,
    scheduler: flags.Scheduler = None,
) -> None:
    """Export, validate, run, compare and diagnose."""
    _run(models or [], dict(locals()), run=True)


def export(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL_HELP, show_default=False)],
    signature: flags.Signature = None,
    from_: flags.From = None,
    to: flags.To = None,
    stock: flags.Stock = False,
    opset: flags.Opset = None,
    python: flags.Python = None,
    trust: flags.Trust = False,
    shape: flags.Shape = None,
    strict: flags.Strict = None,
    timeout: flags.Timeout = None,
    out: flags.Out = None,
    json: flags.Json = None,
    junit: flags.Junit = None,
    html: flags.Html = None,
    markdown: flags.Markdown = None,
    no_cache: flags.NoCache = False,
    config_file: flags.ConfigFile = None,
    no_config: flags.NoConfig = False,
) -> None:
    """Export and validate only."""
    _run([model], dict(locals()), run=False)
