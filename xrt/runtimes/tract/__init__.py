"""tract, through its Python API."""

from __future__ import annotations

import re
import textwrap
from pathlib import Path

from xrt.extend import Devices, Mode, Releases, Runtime
from xrt.runtimes.tract.cargo import package

_RUN = """
arrays = list(feeds.values())
return {}(path, [fact(array) for array in arrays], {!r}, SETTINGS).run(arrays)
"""
_DEVICE = """
try:
    tract.runtime_for_name({0!r})
except (AttributeError, TractError):
    print("tract has no {0} runtime here.")
    sys.exit(CANNOT_TELL)"""


def _text(module: str) -> str:
    source = Path(__file__).with_name(module).read_text("utf-8").partition("\n")[2]
    return re.sub(r"^from (__future__|xrt)\b.*\n+", "", source, flags=re.M).strip() + "\n\n"


def _script(mode: str, device: str | None) -> str:
    """It runs on any release, so that one repro shows where a fault comes and goes."""
    body = _text("driver.py") + _text("forms.py") * bool(mode) + _DEVICE.format(device) * bool(device)
    body += _RUN.format(f"FORMS[{mode!r}]" if mode else "Plan", device)
    return "def run(path, feeds, outputs):\n" + textwrap.indent(body.replace("\n\n\n", "\n\n"), "    ")


def _spell(kind: str, index: str) -> str:
    if kind.lower() not in ("cuda", "metal") or index not in ("", "0"):
        raise ValueError("tract's Python API offers no such device.", "Choose cuda or metal, with no index.")
    return kind.lower()


RUNTIME = Runtime(
    name="tract",
    format="onnx",
    adapter="xrt.runtimes.tract.adapter",
    modes=(
        Mode(""),
        Mode("nnef", implied=False, file=".nnef.tar"),
        Mode("pulse", implied=False, streams=True),
        Mode("f16", implied=False, unit="float16"),
    ),
    default=True,
    packages=("tract",),
    # Earlier wheels take no input facts, or no arrays.
    releases=Releases("tract", oldest="0.19.15", crates=("tract-onnx", "tract-core", "tract")),
    devices=Devices(spell=_spell),
    script=_script,
    package=package,
)
