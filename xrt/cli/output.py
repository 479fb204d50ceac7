"""Show progress, print the screen and write report files."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from xrt.core.errors import UsageError
from xrt.core.report import Report

STANDARD_OUTPUT = "-"
# When piped, a step is announced only once it has taken this long.
SLOW_STEP_SECONDS = 10.0
MAX_WIDTH = 120


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """A spinner on a terminal. In a log, one plain line for each slow step."""
    from xrt.render.terminal import printable

    if sys.stderr.isatty():
        from rich.console import Console
        from rich.text import Text

        with Console(stderr=True).status("") as status:
            yield lambda step: status.update(Text(printable(step)))
        return
    timers: dict[str, threading.Timer] = {}
    lock = threading.Lock()

    def announce(step: str | None) -> None:
        with lock:
            if step in timers:
                return
            while timers:
                timers.popitem()[1].cancel()
            if step:
                timers[step] = threading.Timer(
                    SLOW_STEP_SECONDS, lambda: print(f"xrt: {printable(step)}", file=sys.stderr)
                )
                timers[step].daemon = True
                timers[step].start()

    try:
        yield announce
    finally:
        announce(None)


def check_destinations(files: Mapping[str, str | None], protected: list[str]) -> None:
    """Refuse before the work, not after it, a report that could not be written or would replace an input."""
    if sum(path == STANDARD_OUTPUT for path in files.values()) > 1:
        raise UsageError("Only one report can go to standard output.", "Give the others a file name.")
    taken: dict[Path, str] = {}
    for option, path in files.items():
        if path is None or path == STANDARD_OUTPUT:
            continue
        target = Path(path).resolve()
        if taken.setdefault(target, option) != option and path != os.devnull:
            raise UsageError(f"--{taken[target]} and --{option} both name {path}.", "Give each its own file.")
        if any(target.is_relative_to(Path(given).resolve()) for given in protected):
            raise UsageError(f"--{option} {path} would change one of the files being checked.", "Choose another path.")
        parent = next(folder for folder in target.parents if folder.exists())
        if target.is_dir() or not parent.is_dir() or not os.access(target if target.exists() else parent, os.W_OK):
            raise UsageError(f"--{option} {path} cannot be written.", "Give the path of a file in a folder of yours.")


def _render(report: Report, option: str) -> str:
    if option == "json":
        return report.to_json()
    # Each renderer's library is imported only if its format is asked for.
    return importlib.import_module(f"xrt.render.{option}").render(report)


def deliver(report: Report, files: Mapping[str, str | None]) -> None:
    """The screen goes to standard error when a report takes standard output."""
    from rich.console import Console

    from xrt.render.terminal import render

    console = Console(stderr=STANDARD_OUTPUT in files.values(), highlight=False, soft_wrap=True)
    console.print(render(report, min(console.width, MAX_WIDTH) if console.is_terminal else MAX_WIDTH))
    for option, path in files.items():
        if path == STANDARD_OUTPUT:
            sys.stdout.flush()
            sys.stdout.buffer.write(_render(report, option).encode())  # a report is UTF-8, whatever the locale
        elif path:
            try:
                Path(path).parent.mkdir(parents=True, exist_ok=True)
                Path(path).write_text(_render(report, option), encoding="utf-8")
            except OSError as error:
                raise UsageError(
                    f"--{option} {path} cannot be written: {error.strerror}.", "Choose another path."
                ) from error
