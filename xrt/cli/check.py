"""`xrt check` and `xrt export`."""

from __future__ import annotations

import dataclasses
from typing import Annotated, Any

import typer

from xrt.batch import check_many
from xrt.cli import flags, output
from xrt.inputs.files import split_argument
from xrt.launch import Workers
from xrt.options import Options, parse_pairs
from xrt.pipeline import check_model

_MODEL_HELP = "A SavedModel folder, a .keras, .h5, frozen .pb or .onnx file, or file.py:function."
_PAIRED = ("shape", "range", "value", "expect", "map", "state")


def given_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """The `Options` fields that were set on the command line."""
    fields = {field.name for field in dataclasses.fields(Options)}
    given = {
        name: value for name, value in arguments.items() if name in fields and value is not None and value is not False
    }
    return {name: parse_pairs(name, value) if name in _PAIRED else value for name, value in given.items()}


def _run(models: list[str], arguments: dict[str, Any], run: bool) -> None:
    options = Options(**given_options(arguments))
    files = {name: arguments[name] for name in ("json", "junit", "html", "markdown")}
    protected = [
        *models,
        *([str(options.onnx)] if options.onnx else []),
        *(str(split_argument(i)[1]) for i in options.inputs),
    ]
    output.check_destinations(files, protected)
    with Workers() as workers, output.progress() as progress:
        if len(models) == 1:
            report = check_model(models[0], options, workers, progress, run)
        else:
            report = check_many(models, options, workers, progress)
    output.deliver(report, files)
    raise typer.Exit(report.exit_code)


def check(
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help=_MODEL_HELP, show_default=False)],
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
    thorough: flags.Thorough = False,
    seed: flags.Seed = None,
    on: flags.On = None,
    expect: flags.Expect = None,
    strict: flags.Strict = False,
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
) -> None:
    """Export, validate, run, compare and diagnose."""
    _run(models, dict(locals()), run=True)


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
    strict: flags.Strict = False,
    timeout: flags.Timeout = None,
    out: flags.Out = None,
    json: flags.Json = None,
    junit: flags.Junit = None,
    html: flags.Html = None,
    markdown: flags.Markdown = None,
    no_cache: flags.NoCache = False,
) -> None:
    """Export and validate only."""
    _run([model], dict(locals()), run=False)
