"""Give a command the flags that core/options.py declares for it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import typer

from xrt.core.options import EVERY_FLAG, FLAGS, REPORTS, Flag, Options, parse_pairs, spelling
from xrt.core.targets import known

Command = Callable[..., None]
_TYPES: dict[type, Any] = {bool: bool, int: int, float: float, Sequence: list[str], Mapping: list[str]}


def _parameter(name: str, flag: Flag, text: str) -> inspect.Parameter:
    spelt, default = spelling(name), getattr(Options, name, None)
    text = text.format(targets=", ".join(map(str, known())))
    text += " Repeatable." if flag.kind in (Sequence, Mapping) else ""
    text += f" Default {default:g}." if type(default) in (int, float) else ""
    names = f"--{spelt}/--no-{spelt}" if flag.negatable else f"--{spelt}"
    # A blank keeps typer from showing a switch as if it took a <bool>.
    option = typer.Option(names, help=text, metavar=flag.metavar or " ", rich_help_panel=flag.panel, show_default=False)
    hint = Annotated[_TYPES.get(flag.kind, str) | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=hint)


def declared(**helps: str) -> Callable[[Command], Command]:
    """The flags arrive in the command's `**given`. `helps` reword those that mean something else to it."""

    def decorate(command: Command) -> Command:
        *own, _ = inspect.signature(command, eval_str=True).parameters.values()
        taken = {name: flag for name, flag in EVERY_FLAG.items() if flag.is_for(command.__name__)}
        shared = [_parameter(name, flag, helps.get(name, flag.help)) for name, flag in taken.items()]
        command.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
        return command

    return decorate


def options(given: Mapping[str, Any]) -> dict[str, Any]:
    """The `Options` fields that were set on the command line."""
    chosen = {name: given[name] for name in FLAGS if given.get(name) is not None}
    return {name: parse_pairs(name, value) if FLAGS[name].parse else value for name, value in chosen.items()}


def reports(given: Mapping[str, Any]) -> dict[str, str]:
    return {name: given[name] for name in REPORTS if given.get(name)}
