"""`xrt replay`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from xrt.cli import flags, output
from xrt.cli.check import given_options
from xrt.workers.launch import Workers

_FOLDER = typer.Argument(metavar="RUN_DIR", help="The run folder of a finished check.", show_default=False)
_ONNX = typer.Option("--onnx", metavar="FILE", help="Run this file in place of the recorded one.", show_default=False)
_ON = typer.Option(
    "--on",
    metavar="TARGET",
    help="Replaces the recorded targets; repeatable. ort, ort:noopt, tract or all, with a device as in ort@cuda.",
    rich_help_panel="Verdict",
    show_default=False,
)
_OUT = typer.Option(
    "--out",
    metavar="DIR",
    help="Where the replay's own results go; default exports/<model name>-replay/.",
    rich_help_panel="Output",
    show_default=False,
)


def replay(
    folder: Annotated[Path, _FOLDER],
    onnx: Annotated[str | None, _ONNX] = None,
    map: flags.Map = None,
    state: flags.State = None,
    on: Annotated[list[str] | None, _ON] = None,
    strict: flags.Strict = None,
    atol: flags.Atol = None,
    rtol: flags.Rtol = None,
    timeout: flags.Timeout = None,
    diagnosis_time: flags.DiagnosisTime = None,
    out: Annotated[str | None, _OUT] = None,
    json: flags.Json = None,
    junit: flags.Junit = None,
    html: flags.Html = None,
    markdown: flags.Markdown = None,
) -> None:
    """Run a finished check's cases again, with no TensorFlow."""
    options = given_options(dict(locals())) | ({} if strict is None else {"strict": strict})
    from xrt.commands.replay.run import replay_run
    from xrt.storage.folder import ENTRIES, MANIFEST

    files = {"json": json, "junit": junit, "html": html, "markdown": markdown}
    recorded = [str(folder / entry) for entry in (*ENTRIES, MANIFEST)]
    output.check_destinations(files, recorded + ([onnx] if onnx else []))
    with Workers() as workers, output.progress() as progress:
        report = replay_run(folder, workers, progress, **options)
    output.deliver(report, files)
    raise typer.Exit(report.exit_code)
