"""Show progress, print the screen and write report files."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NoReturn

import typer
from rich.console import Console
from rich.text import Text

from xrt.core.errors import UsageError
from xrt.core.report import Report
from xrt.core.wording import printable
from xrt.render.terminal import render

STANDARD_OUTPUT = "-"
# When piped, a step is announced only once it has taken this long.
SLOW_STEP_SECONDS = 10.0
MAX_WIDTH = 120


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """A spinner on a terminal. In a log, one plain line for each slow step."""
    if sys.stderr.isatty():
        with Console(stderr=True).status("") as status:
            yield lambda step: status.update(Text(printable(step)))
        return
    timers: dict[str, threading.Timer] = {}
    lock = threading.Lock()

    def announce(step: str | None) -> None:
        with lock:
            while timers and step not in timers:
                timers.popitem()[1].cancel()
            if step and not timers:
                timers[step] = threading.Timer(SLOW_STEP_SECONDS, sys.stderr.write, [f"xrt: {printable(step)}\n"])
                timers[step].start()

    try:
        yield announce
    finally:
        announce(None)


def check_destinations(files: Mapping[str, str], protected: list[str]) -> None:
    """Refuse before the work, not after it, a report that could not be written or would replace an input."""
    if [*files.values()].count(STANDARD_OUTPUT) > 1:
        raise UsageError("Only one report can go to standard output.", "Give the others a file name.")
    taken: dict[Path, str] = {}
    for option, path in files.items():
        if path in (STANDARD_OUTPUT, os.devnull):
            continue
        target = Path(path).resolve()
        if taken.setdefault(target, option) != option:
            raise UsageError(f"--{taken[target]} and --{option} both name {path}.", "Give each its own file.")
        if any(target.is_relative_to(Path(given).resolve()) for given in protected):
            raise UsageError(f"--{option} {path} would change one of the files being checked.", "Choose another path.")
        parent = next(folder for folder in target.parents if folder.exists())
        if target.is_dir() or not parent.is_dir() or not os.access(target if target.exists() else parent, os.W_OK):
            raise UsageError(f"--{option} {path} cannot be written.", "Give the path of a file in a folder of yours.")


def show(screen: Callable[[int], Text], files: Mapping[str, str]) -> None:
    """`screen` takes a width. It goes to standard error when a report takes standard output."""
    console = Console(stderr=STANDARD_OUTPUT in files.values(), highlight=False, soft_wrap=True)
    console.print(screen(min(console.width, MAX_WIDTH) if console.is_terminal else MAX_WIDTH))


def write(files: Mapping[str, str], text_for: Callable[[str], str]) -> None:
    for option, path in files.items():
        if path == STANDARD_OUTPUT:
            sys.stdout.flush()
            sys.stdout.buffer.write(text_for(option).encode())  # a report is UTF-8, whatever the locale
            continue
        try:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            Path(path).write_text(text_for(option), encoding="utf-8")
        except OSError as error:
            raise UsageError(f"--{option} {path} cannot be written: {error.strerror}.", "Choose another.") from error


def deliver(report: Report, files: Mapping[str, str]) -> NoReturn:
    def text_for(option: str) -> str:
        # Each renderer's library is imported only if its format is asked for.
        return report.to_json() if option == "json" else importlib.import_module(f"xrt.render.{option}").render(report)

    show(lambda width: render(report, width), files)
    write(files, text_for)
    raise typer.Exit(report.exit_code)
