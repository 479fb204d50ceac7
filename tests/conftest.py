"""Fixtures that every test shares. One set of workers serves the whole run, so TensorFlow is imported once."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import hypothesis
import pytest

import xrt

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["XRT_RAISE_BUGS"] = "1"
ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "models"

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["XRT_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def workers():
    with xrt.Workers() as shared:
        yield shared


@pytest.fixture
def check(workers, tmp_path):
    """`xrt.check` on the shared workers, with no cache and a fresh run folder for each call."""
    numbers = itertools.count()

    def run(model, **options):
        return xrt.check(
            model, workers=workers, **{"out": tmp_path / f"run{next(numbers)}", "no_cache": True, **options}
        )

    return run


@pytest.fixture
def cli(tmp_path):
    """The real command, in a process of its own, run from a temporary folder."""

    def run(*arguments, env=None, **settings):
        environment = {**os.environ, "PYTHONPATH": str(ROOT), **(env or {})}
        command = [sys.executable, "-m", "xrt", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, env=environment, **{"cwd": tmp_path, **settings})

    return run
