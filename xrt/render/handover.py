"""What a hand-over holds, as one screen of text."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich.text import Text

from xrt.core.wording import counted, listed
from xrt.render.terminal import wrapped


def render(handover: Mapping[str, Any], folder: Path, width: int) -> Text:
    runtimes = listed(f"{name} {each['version']}" for name, each in handover["runtimes"].items())
    tests = ["cargo test"] * (folder / "Cargo.toml").exists() + ["python verify.py"]
    fields = {
        "cases": f"{counted(len(handover['cases']), 'recorded case')}, which pass here in {runtimes}",
        "warning": f"the check was inconclusive: {handover['headline']}" * (handover["verdict"] != "pass"),
        "test it": f"cd {shlex.quote(str(folder))} && {' && '.join(tests)}",
    }
    lines = [wrapped("", f"{handover['model']} is handed over in {folder}.", width), Text()]
    return Text("\n").join(lines + [wrapped(f"  {label:<10}", text, width) for label, text in fields.items() if text])
