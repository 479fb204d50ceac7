"""The table of finding codes. `python -m scripts.findings` writes docs/findings.md."""

from __future__ import annotations

import importlib
import inspect
import pkgutil
from pathlib import Path

from xrt.core import findings

HEAD = """\
# Finding codes

Each finding has a `code`, which never changes. Programs and [accept rules](configuration.md) should match on it, as a
message may be reworded. `evidence` holds the values that the message was made from. It may also have `extreme`, and
`cure`: `whole` says whether the cure held on every case, and `file` is the mended file in the run folder. A later
release may add codes and evidence. A stored report that is older than codes has none.
"""


def render() -> str:
    parts = [HEAD]
    for found in pkgutil.iter_modules(findings.__path__):
        module = importlib.import_module(f"{findings.__name__}.{found.name}")
        coded = {name.replace("_", "-"): each for name, each in vars(module).items() if hasattr(each, "__wrapped__")}
        rows = [
            f"| `{code}` | {each.__doc__.splitlines()[0]} | {', '.join(inspect.signature(each).parameters)} |\n"
            for code, each in coded.items()
            if each.__module__ == module.__name__
        ]
        parts.append(
            f"{module.__doc__.splitlines()[0]}\n\n| Code | Meaning | Evidence |\n|---|---|---|\n{''.join(rows)}"
        )
    return "\n".join(parts)


if __name__ == "__main__":
    (Path(__file__).parents[1] / "docs" / "findings.md").write_text(render())
