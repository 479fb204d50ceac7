"""Packages outside the project, installed on a path of their own."""

import os
import re
import sys
import tomllib

import pytest

import xrt
from tests.conftest import ROOT
from xrt.core import registry

# It reads a format of its own, has a mode and a switch, and goes wrong in ways that its variables choose.
PACKED = {
    "packed/__init__.py": """
from xrt.extend import Format, Mode, Runtime, Switch

FORMAT = Format("gz", ".gz", converter="packed.adapter")
FAST = Switch("its fast Sigmoid", "pass fast=False", {"fast": False}, only_in=("fast",))
MODES = (Mode(""), Mode("fast"), Mode("abort"), Mode("starved"), Mode("fragile"))
RUNTIME = Runtime("packed", "gz", "packed.adapter", modes=MODES, switches=(FAST,), variables={"PACKED_KEY": "set"})
GONE = Runtime("gone", "onnx", "packed.gone")
""",
    "packed/gone.py": "import not_installed_anywhere",
    "packed/adapter.py": """
import gzip, os, pathlib, signal

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from xrt.extend import Placed, Stopped


class Sigmoid(OpRun):
    def _run(self, x):
        return (np.clip(x / 4 + 0.5, 0, 1),)


def convert(onnx_path, path):
    pathlib.Path(path).write_bytes(gzip.compress(onnx.load(onnx_path).SerializeToString()))


class Session:
    def __init__(self, request):
        model = onnx.load_from_string(gzip.decompress(pathlib.Path(request.path).read_bytes()))
        self.request, self.ops = request, {node.op_type for node in model.graph.node}
        fast = request.mode in ("fast", "fragile") and request.settings.get("fast", True)
        self.evaluator = ReferenceEvaluator(model, new_ops=[Sigmoid] * fast)

    def run(self, feeds):
        assert os.environ["PACKED_KEY"] == "set"
        if self.request.mode == "abort" and "Sigmoid" in self.ops:
            os.abort()
        if self.request.mode == "starved":
            raise RuntimeError("CUDA failure 2: out of memory")
        if self.request.mode == "fragile" and self.request.part:
            os.kill(os.getpid(), signal.SIGKILL)
        results = self.evaluator.run(None, feeds)
        if self.request.device and not all(result.size for result in results):
            raise Stopped("empty", "no elements")
        return dict(zip(self.evaluator.output_names, results))

    def placement(self):
        return Placed(len(self.ops), len(self.ops))


load = Session
""",
    "packed-1.dist-info/METADATA": "Name: packed\nVersion: 1\n",
    "packed-1.dist-info/entry_points.txt": """
[xrt.runtimes]
packed = packed:RUNTIME
gone = packed:GONE
broken = packed:MISSING
[xrt.formats]
gz = packed:FORMAT
""",
}


def documented_package():
    """The files that docs/architecture.md prints, with the metadata that pip would make of them."""
    section = (ROOT / "docs" / "architecture.md").read_text().partition("## Adding a runtime")[2]
    files = dict(re.findall(r"```\w+\n# (\S+)\n(.*?)```", section, re.S))
    groups = tomllib.loads(files.pop("pyproject.toml"))["project"]["entry-points"]
    points = "".join(f"[{group}]\n{name} = {value}\n" for group, own in groups.items() for name, value in own.items())
    return files | {"toy-1.dist-info/entry_points.txt": points, "toy-1.dist-info/METADATA": "Name: toy\nVersion: 1\n"}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    for name, text in (documented_package() | PACKED).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setenv("PYTHONPATH", os.pathsep.join([str(folder), str(ROOT)]))
        registry.installed.cache_clear()
        yield folder
    registry.installed.cache_clear()
    for name in ("my_package", "packed"):
        sys.modules.pop(name, None)


@pytest.fixture(scope="module")
def workers(site):
    with xrt.Workers() as own:
        yield own
