"""`xrt op`."""

from __future__ import annotations

from typing import Annotated

import typer

from xrt.cli import flags, output
from xrt.cli.check import given_options
from xrt.core.errors import UsageError
from xrt.core.options import Options
from xrt.workers.launch import Workers

_NAME = typer.Argument(metavar="NAME", help="An op of tf.raw_ops, such as Exp or LRNGrad.", show_default=False)
_ATTR = typer.Option("--attr", metavar="NAME=VALUE", help="An attribute of the op; repeatable.", show_default=False)
_GRADIENT = typer.Option("--gradient", help="Compare the op's whole registered gradient instead.")
_ON = typer.Option(
    "--on",
    metavar="TARGET",
    help="Replaces the default targets; repeatable. tf:eager, tf:graph or tf:xla, with a device as in tf:eager@GPU:0.",
    rich_help_panel="Verdict",
    show_default=False,
)


def op(
    name: Annotated[str, _NAME],
    attr: Annotated[list[str] | None, _ATTR] = None,
    gradient: Annotated[bool, _GRADIENT] = False,
    python: flags.Python = None,
    inputs: flags.Inputs = None,
    shape: flags.Shape = None,
    range: flags.Range = None,
    value: flags.Value = None,
    seed: flags.Seed = None,
    on: Annotated[list[str] | None, _ON] = None,
    strict: flags.Strict = None,
    atol: flags.Atol = None,
    rtol: flags.Rtol = None,
    timeout: flags.Timeout = None,
    out: flags.Out = None,
    json: flags.Json = None,
    junit: flags.Junit = None,
    html: flags.Html = None,
    markdown: flags.Markdown = None,
) -> None:
    """Compare one tf.raw_ops op, or its gradient, across TensorFlow's modes and devices."""
    options = Options(**given_options(dict(locals())))
    from xrt.commands.op.run import compare_op
    from xrt.readers.files import input_paths

    if unpaired := [text for text in attr or () if "=" not in text]:
        raise UsageError(f"--attr {unpaired[0]} cannot be read.", "Write it as --attr depth_radius=2.")
    attrs = dict(text.split("=", 1) for text in attr or ())
    files = {"json": json, "junit": junit, "html": html, "markdown": markdown}
    output.check_destinations(files, [str(path) for path in input_paths(options.inputs)])
    with Workers() as workers, output.progress() as progress:
        report = compare_op(name, options, workers, attrs, gradient, progress)
    output.deliver(report, files)
    raise typer.Exit(report.exit_code)
