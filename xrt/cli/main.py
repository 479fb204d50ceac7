"""The `xrt` command, and the mapping from exceptions to exit codes."""

from __future__ import annotations

import sys
import traceback
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from xrt.cli import commands, output
from xrt.core import signals
from xrt.core.environment import VERSION
from xrt.core.errors import UsageError
from xrt.core.report import ExitCode


class _Plain:
    """Left to itself, typer shows Python's types, and doubles the brackets and dots of an argument."""

    def get_params(self, context: Any) -> Any:
        params = super().get_params(context)  # type: ignore[misc]
        for param in params:
            if param.param_type_name == "argument" or param.is_flag:
                param.display_type_rich = lambda ctx: None
        return params


class _Group(_Plain, TyperGroup):
    pass


class _Command(_Plain, TyperCommand):
    def collect_usage_pieces(self, context: Any) -> list[str]:
        return ["[OPTIONS]", *(str(param.metavar) for param in self.params if param.param_type_name == "argument")]


app = typer.Typer(cls=_Group, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for _command in (commands.check, commands.export, commands.replay, commands.handover, commands.op, commands.doctor):
    app.command(cls=_Command)(_command)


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
        output.misuse(error)
        sys.exit(ExitCode.USAGE)
    except Exception:
        traceback.print_exc()
        print("error: this is a bug in xrt, not in your model. Please report it with the lines above.", file=sys.stderr)
        sys.exit(ExitCode.BUG)
