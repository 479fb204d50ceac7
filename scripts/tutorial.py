"""Run the commands of docs/tutorial.md. `python -m scripts.tutorial` puts their real output on the page."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs" / "tutorial.md"
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.S | re.M)
# These print much, and nothing that a reader needs.
QUIET = ("python train.py", "cargo test")


def run(command: str, folder: Path) -> subprocess.CompletedProcess[str]:
    env = {"CARGO_TARGET_DIR": str(ROOT / "build" / "cargo"), **os.environ, "PYTHONPATH": str(ROOT)}
    env["PATH"] = os.path.dirname(sys.executable) + os.pathsep + env["PATH"]
    return subprocess.run(command, shell=True, cwd=folder, env=env, capture_output=True, text=True)


def steps(folder: Path) -> Iterator[tuple[str, str, subprocess.CompletedProcess[str]]]:
    """Each command, what the page says that it prints, and what it did. Other blocks are files, named on line 1."""
    for kind, text in BLOCK.findall(PAGE.read_text()):
        if kind != "console":
            if (path := folder / text.split()[1]).parent.exists():
                path.write_text(text)
            continue
        for command, said in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.M):
            if not command.startswith("cargo") or shutil.which("cargo") or os.environ.get("XRT_NEEDS_RUST"):
                yield command, said, run(command, folder)


if __name__ == "__main__":
    page, rest = "", PAGE.read_text()
    with tempfile.TemporaryDirectory() as folder:
        for command, said, done in steps(Path(folder)):
            before, _, rest = rest.partition(f"$ {command}\n{said}")
            page += f"{before}$ {command}\n{'' if command.startswith(QUIET) else done.stdout}"
            print(done.returncode, command, done.stderr[-1500:] * (done.returncode > 1))
    PAGE.write_text(page + rest)
