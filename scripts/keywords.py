"""Write xrt/core/keywords.py from `Options`. Type checkers run no code, so they need the API's keywords spelt out."""

from collections.abc import Sequence
from pathlib import Path

from xrt.core.options import FLAGS, Options

PATH = Path(__file__).parent.parent / "xrt" / "core" / "keywords.py"
HEAD = '''"""The API's keywords. `python -m scripts.keywords` writes this file from `Options`."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from xrt.core.acceptance import Acceptance
from xrt.core.options import StrPath

# PATH or NAME=PATH, arrays by input name, or the array for a model's only input.
Inputs = StrPath | Mapping[str, ArrayLike] | np.ndarray
'''
# Where the API takes more than the field holds, or can say more of it.
WIDER = {"inputs": "Inputs | Sequence[Inputs]", "accepted": "Sequence[Acceptance]"}


def _hint(name: str) -> str:
    hint = Options.__annotations__[name]
    return WIDER.get(name) or (f"str | {hint}" if FLAGS[name].kind is Sequence else hint)


def _typed_dict(command: str, base: str, names: list[str]) -> str:
    head = f"\n\nclass {command.title()}Options({base}, total=False):\n"
    text = f'    """The options of `xrt {command}`, each named as its flag."""\n\n'
    return head + text + "".join(f"    {name}: {_hint(name)}\n" for name in names)


def render() -> str:
    exported = [name for name, flag in FLAGS.items() if flag.is_for("export")]
    rest = [name for name in Options.__annotations__ if name not in exported]
    return HEAD + _typed_dict("export", "TypedDict", exported) + _typed_dict("check", "ExportOptions", rest)


if __name__ == "__main__":
    PATH.write_text(render())
