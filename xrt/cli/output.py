"""Show progress, print the screen and write report files."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NoReturn

import typer
from rich.console import Console
from rich.text import Text

from xrt.core.errors import UsageError
from xrt.core.report import Report
from xrt.core.wording import printable
from xrt.render.terminal import render
from xrt.storage.guard import Guard
from xrt.storage.manifest import REPORT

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


class Outlet:
    """Where a command's results go. `files` are by option, and are refused now if `guard` would refuse them later.

    `reserved` are the paths that the command's runs will write. `only` is the run folder, if there is just one.
    """

    def __init__(
        self, files: Mapping[str, str], guard: Guard, reserved: Collection[Path] = (), only: Path | None = None
    ) -> None:
        if only and os.path.realpath(files.get("json", "")) == os.path.realpath(only / REPORT):
            files = {name: path for name, path in files.items() if name != "json"}  # the run writes that anyway
        if [*files.values()].count(STANDARD_OUTPUT) > 1:
            raise UsageError("Only one report can go to standard output.", "Give the others a file name.")
        guard.check_reports({name: Path(path) for name, path in files.items() if path != STANDARD_OUTPUT}, reserved)
        self._files, self._guard = files, guard

    def show(self, screen: Callable[[int], Text]) -> None:
        """`screen` takes a width. It goes to standard error when a report takes standard output."""
        console = Console(stderr=STANDARD_OUTPUT in self._files.values(), highlight=False, soft_wrap=True)
        console.print(screen(min(console.width, MAX_WIDTH) if console.is_terminal else MAX_WIDTH))

    def write(self, text_for: Callable[[str], str]) -> None:
        for option, path in self._files.items():
            if path == STANDARD_OUTPUT:
                sys.stdout.flush()
                sys.stdout.buffer.write(text_for(option).encode())  # a report is UTF-8, whatever the locale
            else:
                self._guard.write_report(option, Path(path), text_for(option))

    def deliver(self, report: Report, remarks: Iterable[str] = ()) -> NoReturn:
        def text_for(name: str) -> str:
            # Each renderer's library is imported only if its format is asked for.
            return report.to_json() if name == "json" else importlib.import_module(f"xrt.render.{name}").render(report)

        self.show(lambda width: render(report, width))
        self.write(text_for)
        if said := "\n".join(map(printable, remarks)):
            self.show(lambda _: Text(said))
        raise typer.Exit(report.exit_code)


def misuse(error: UsageError) -> None:
    print(f"error: {printable(str(error))}", file=sys.stderr)
