"""`xrt doctor`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

from xrt.cli import flags, output
from xrt.core.errors import UsageError
from xrt.core.options import Options
from xrt.core.report import ExitCode
from xrt.workers.launch import Workers

_PYTHON = typer.Option("--python", metavar="PATH", help="Examine this interpreter's TensorFlow.", show_default=False)
_STRICT = typer.Option("--strict", help="Exit 1 if there is a problem.")


def doctor(
    python: Annotated[str | None, _PYTHON] = None, strict: Annotated[bool, _STRICT] = False, json: flags.Json = None
) -> None:
    """Show versions, devices, providers, plugins and known conflicts."""
    from rich.console import Console

    from xrt.commands.doctor.examine import examine
    from xrt.commands.doctor.screen import render

    output.check_destinations({"json": json}, [])
    with Workers() as workers, output.progress() as progress:
        checkup = examine(workers, Options(python=python).interpreter, progress)
    console = Console(stderr=json == output.STANDARD_OUTPUT, highlight=False, soft_wrap=True)
    console.print(render(checkup, min(console.width, output.MAX_WIDTH) if console.is_terminal else output.MAX_WIDTH))
    text = checkup.model_dump_json(indent=2, by_alias=True) + "\n"
    if json == output.STANDARD_OUTPUT:
        sys.stdout.write(text)
    elif json:
        try:
            Path(json).parent.mkdir(parents=True, exist_ok=True)
            Path(json).write_text(text, encoding="utf-8")
        except OSError as error:
            raise UsageError(f"--json {json} cannot be written: {error.strerror}.", "Choose another path.") from error
    raise typer.Exit(ExitCode.FAIL if strict and checkup.faults else ExitCode.PASS)
