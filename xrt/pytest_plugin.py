"""pytest fixtures. pytest loads this in every project of the environment, so it imports nothing until one is used."""

from __future__ import annotations

import hashlib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, Unpack

import pytest

import xrt

if TYPE_CHECKING:
    from xrt.core.options import StrPath
    from xrt.sources.live import KerasModel

# File systems allow 255 bytes.
_MAX_NAME = 120


class Assertion(Protocol):
    """The type of the `xrt_assert` fixture."""

    def __call__(self, model: StrPath | KerasModel, **options: Unpack[xrt.CheckOptions]) -> xrt.Report: ...


def _folder_name(test: str) -> str:
    """Parameters, a cut or a capital can make two tests' names alike, so a hash of the whole id tells those apart."""
    name = re.sub(r"[^\w.]+", "-", test)
    if re.fullmatch(r"[\w./:]+::[a-z0-9_]+", test, re.ASCII) and len(name) <= _MAX_NAME:
        return name
    tail = name.encode()[-_MAX_NAME:].decode(errors="ignore").rstrip("-")
    return f"{tail}-{hashlib.sha256(test.encode(errors='surrogatepass')).hexdigest()[:8]}"


def pytest_addoption(parser: pytest.Parser) -> None:
    text = "Keep each check's run folder under DIR, named after its test."
    parser.getgroup("xrt").addoption("--xrt-out", metavar="DIR", help=text)


@pytest.fixture(scope="session")
def xrt_workers() -> Iterator[xrt.Workers]:
    """Worker processes for the whole session, so that TensorFlow is imported once."""
    with xrt.Workers() as workers:
        yield workers


@pytest.fixture
def xrt_assert(request: pytest.FixtureRequest, xrt_workers: xrt.Workers, tmp_path: Path) -> Assertion:
    """`xrt.assert_passes` on the session's workers, with a run folder of its own for each call."""
    root = tmp_path / "xrt"
    if kept := request.config.getoption("--xrt-out"):
        root = request.config.invocation_params.dir / kept / _folder_name(request.node.nodeid)
    numbers = itertools.count(1)

    def assertion(model: StrPath | KerasModel, **options: Unpack[xrt.CheckOptions]) -> xrt.Report:
        __tracebackhide__ = True
        options.setdefault("out", root / str(next(numbers)))
        return xrt.assert_passes(model, workers=xrt_workers, **options)

    return assertion
