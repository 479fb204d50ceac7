"""The `xrt` command, and the mapping from exceptions to exit codes."""

from __future__ import annotations

import sys
import traceback
from typing import Annotated

import typer

from xrt.cli import commands
from xrt.core import signals
from xrt.core.environment import VERSION
from xrt.core.errors import UsageError
from xrt.core.report import ExitCode
from xrt.core.wording import printable

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for _command in (commands.check, commands.export, commands.replay, commands.handover, commands.op, commands.doctor):
    app.command()(_command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"xrt {VERSION}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Check a TensorFlow or Keras model's ONNX export, and say who broke it, where and why.

    Exit codes: 0 pass, 1 fail, 2 misuse, 3 inconclusive, 4 a bug in xrt.
    """


def main() -> None:
    signals.interrupt_on_all()
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="xrt")
    except UsageError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(ExitCode.USAGE)
    except Exception:
        traceback.print_exc()
        print("error: this is a bug in xrt, not in your model. Please report it with the lines above.", file=sys.stderr)
        sys.exit(ExitCode.BUG)
