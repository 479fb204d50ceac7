import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import xrt
from tests.builders import saved_onnx
from tests.conftest import ROOT
from tests.usage.conftest import dense
from xrt.project import batch

pytestmark = pytest.mark.skipif(os.name != "posix", reason="these send signals")

# Stands in for a slow model: asked to be the model's interpreter, it notes its parent and waits while `hold` exists.
GATE = f'#!/bin/sh\necho $PPID >> entered\nwhile [ -e hold ]; do sleep 0.1; done\nexec "{sys.executable}" "$@"\n'
GATED = """
[tool.xrt]
on = "ort"
models = [{ path = "good.onnx" }, { path = "slow.onnx", python = "./gate" }]
"""


@pytest.fixture
def gated(project):
    dense(project / "slow.onnx", "Tanh")
    (project / "gate").write_text(GATE)
    (project / "gate").chmod(0o755)
    (project / "hold").touch()
    (project / "pyproject.toml").write_text(GATED)
    yield project
    (project / "hold").unlink(missing_ok=True)


def wait_for(condition):
    for _ in range(2400):
        if found := condition():
            return found
        time.sleep(0.05)
    pytest.fail("it never happened")


def holder(folder):
    """The process that is checking the slow model, once it is."""
    entered = folder / "entered"
    return psutil.Process(int(wait_for(lambda: entered.exists() and entered.read_text()).split()[0]))


def alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextlib.contextmanager
def started(*arguments, **env):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **env}
    command = [sys.executable, "-m", "xrt", "check", *arguments]
    with psutil.Popen(command, env=environment, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                process.kill()


@pytest.mark.parametrize("jobs", [1, 2])
def test_one_bad_model_does_not_stop_the_rest(project, cli, jobs):
    (project / "torn.onnx").write_bytes(b"\x08\x08\xff")
    saved_onnx(project / "flat.onnx", "g (float[N,3] x) => (float[N,3] y) { y = Sub(x, x) }")

    done = cli("check", "torn.onnx", "good.onnx", "flat.onnx", "--on", "ort", "--jobs", jobs, "--json", "-")

    assert done.returncode == 2
    assert [model["verdict"] for model in json.loads(done.stdout)["models"]] == [None, "pass", "inconclusive"]
    assert "3 models" in done.stderr and "Traceback" not in done.stderr


def test_models_with_one_name_get_their_own_folders():
    assert batch.unique_names(["m", "M", "m-2", "m"]) == ["m", "M-3", "m-2", "m-4"]


@pytest.mark.parametrize("jobs", ["1", "2"])
def test_ctrl_c_leaves_nothing_behind_and_the_batch_resumes(gated, cli, jobs):
    (gated / "tmp").mkdir()
    cache = {"XRT_CACHE_DIR": str(gated / "cache")}
    with started("--jobs", jobs, TMPDIR=str(gated / "tmp"), **cache) as process:
        holder(gated)
        wait_for((gated / "exports/good/report.json").exists)
        family = [child for child in process.children(recursive=True) if alive(child) and child.name() != "sleep"]
        os.killpg(process.pid, signal.SIGINT)
        errors = process.communicate()[1]

    assert process.returncode == 130 and "Traceback" not in errors
    assert family and not any(map(alive, family))
    assert not list((gated / "tmp").glob("xrt-*")) and not (gated / "exports/slow").exists()

    (gated / "hold").unlink()
    models = json.loads(cli("check", "--json", "-", env=cache).stdout)["models"]
    assert [(model["verdict"], model["cached"]) for model in models] == [("pass", True), ("pass", False)]


def test_a_killed_job_is_inconclusive_and_the_others_finish(gated):
    with ThreadPoolExecutor(1) as pool:
        checking = pool.submit(xrt.check_many, config="pyproject.toml", jobs=2)
        holder(gated).kill()
        (gated / "hold").unlink()

    assert [model.verdict for model in checking.result().models] == ["pass", "inconclusive"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    distributed = pytest.importorskip("distributed")
    folder = str(tmp_path_factory.mktemp("dask"))
    settings = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": folder}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **settings) as local:
        yield local


def test_a_cluster_finishes_the_batch_when_a_worker_is_killed_midway(gated, cluster):
    with ThreadPoolExecutor(1) as pool:
        checking = pool.submit(xrt.check_many, config="pyproject.toml", scheduler=cluster.scheduler_address)
        try:
            delegate = holder(gated)
            assert delegate.ppid() in [nanny.pid for nanny in cluster.workers.values()]
            delegate.parent().kill()
            wait_for(lambda: not alive(delegate))
        finally:
            (gated / "hold").unlink()

    assert [(model.name, model.verdict) for model in checking.result().models] == [("good", "pass"), ("slow", "pass")]
    assert len(set((gated / "entered").read_text().split())) == 2
    assert (gated / "exports/slow/report.json").exists()


def test_ctrl_c_stops_the_checks_on_the_cluster_too(gated, cluster):
    with started("slow", "--scheduler", cluster.scheduler_address) as process:
        delegate = holder(gated)
        process.send_signal(signal.SIGINT)
        errors = process.communicate()[1]

    assert process.returncode == 130 and "Traceback" not in errors
    assert wait_for(lambda: not alive(delegate))


def test_a_scheduler_that_does_not_answer_is_misuse(project):
    pytest.importorskip("distributed")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(xrt.UsageError, match="cannot be reached"):
            xrt.check_many(["good.onnx"], scheduler=f"tcp://127.0.0.1:{closed.getsockname()[1]}", timeout=0.3)


def test_a_cluster_with_no_workers_is_inconclusive(project):
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None) as empty:
        report = xrt.check_many(["good.onnx"], scheduler=empty.scheduler_address, timeout=2)

    assert report.exit_code == 3 and "no worker" in report.models[0].headline
