import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

import xrt
from tests.builders import saved_onnx
from tests.conftest import EXAMPLES, ROOT
from xrt import Kind, Status, Verdict
from xrt.core.errors import Stopped, WorkerBug
from xrt.sources import installed
from xrt.workers import serve
from xrt.workers.launch import Worker
from xrt.workers.requests import call


@pytest.fixture
def model(tmp_path):
    return saved_onnx(tmp_path / "tanh.onnx", "tanh (float[N, 4] x) => (float[N, 4] y) { y = Tanh(x) }")


@pytest.mark.parametrize(
    ("number", "status", "verdict", "detail"),
    [
        (signal.SIGABRT, Status.CRASHED, Verdict.FAIL, "SIGABRT"),
        (signal.SIGKILL, Status.CRASHED, Verdict.INCONCLUSIVE, "killed"),
        (signal.SIGSTOP, Status.TIMEOUT, Verdict.INCONCLUSIVE, "no answer"),
    ],
)
def test_a_worker_that_dies_or_hangs_is_a_result(check, model, monkeypatch, number, status, verdict, detail):
    send, receive = Worker._send, Worker._receive

    def doomed(worker, request):
        if worker.name == "tract" and request.name == "run":
            worker._process.send_signal(number)
            if number == signal.SIGSTOP:  # only this wait is cut short, so a slow machine changes nothing
                monkeypatch.setattr(worker, "_receive", lambda _: receive(worker, 0.1))
        send(worker, request)

    monkeypatch.setattr(Worker, "_send", doomed)
    report = check(model, diagnosis_time=0)

    ort, tract = report.runs
    assert (ort.status, ort.agrees) == (Status.OK, True)
    assert (report.verdict, tract.status) == (verdict, status)
    assert detail in tract.detail
    assert (Kind.CRASH in {finding.kind for finding in report.findings}) == (status is Status.CRASHED)


@pytest.mark.parametrize("during", ["export", "check", "describe"])
def test_a_killed_worker_is_nobodys_fault_at_any_step(check, monkeypatch, during):
    send = Worker._send

    def doomed(worker, request):
        if request.name == during and not request.module.endswith("installed"):
            worker._process.kill()
        send(worker, request)

    monkeypatch.setattr(Worker, "_send", doomed)
    report = check(EXAMPLES / "sigmoid_mlp")

    assert report.verdict == "inconclusive" and "SIGKILL" in report.models[0].headline
    assert {(finding.code, finding.culprit) for finding in report.findings} == {("killed", "unknown")}


def test_a_frozen_worker_times_out_on_a_request_larger_than_its_pipe(workers):
    worker = workers.get("frozen")
    worker.request(call(installed.describe, []))
    worker._process.send_signal(signal.SIGSTOP)

    with pytest.raises(Stopped, match="no answer"):
        worker.request(call(installed.describe, ["x" * 2**20]), 0.1)
    assert worker.request(call(installed.describe, [])).python


def test_a_slip_in_xrts_own_code_is_not_blamed_on_a_runtime(workers):
    with pytest.raises(WorkerBug, match="KeyError"):
        workers.get("onnx").request(call(serve.run, -5, [{"x": np.zeros(1)}], [], {}))


def test_a_full_disk_is_not_blamed_on_a_runtime():
    from xrt.workers.serve import _describe

    def described(error):
        try:
            raise error
        except Exception as raised:
            return _describe(raised)["status"]

    assert described(RuntimeError("variables.data; No space left on device")) == "system"
    assert described(RuntimeError("CUDA failure 2: out of memory")) == "killed"
    assert described(RuntimeError("bad shape")) == "cannot-run"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP, signal.SIGKILL])
def test_an_interrupted_command_leaves_no_process(tmp_path, number):
    (tmp_path / "python").write_text(f'#!/bin/sh\nPYTHONPATH="{tmp_path}" exec "{sys.executable}" "$@"\n')
    os.chmod(tmp_path / "python", 0o755)
    (tmp_path / "tensorflow.py").write_text("import time\nopen('hung', 'w').close()\ntime.sleep(600)")
    (tmp_path / "model.py").touch()
    command = [sys.executable, "-m", "xrt", "check", "model.py:build", "--on", "tf:graph", "--python", "./python"]
    env = {**os.environ, "PYTHONPATH": str(ROOT), "TMPDIR": str(tmp_path)}
    process = subprocess.Popen(command, cwd=tmp_path, env=env, stderr=subprocess.PIPE, text=True)
    while not (tmp_path / "hung").exists():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.05)
    children = psutil.Process(process.pid).children(recursive=True)

    process.send_signal(number)

    assert "Traceback" not in process.communicate()[1]
    assert children and all(map(has_ended, children))
    if number != signal.SIGKILL:
        assert process.returncode == 130
        assert not (tmp_path / "exports").exists() and not list(tmp_path.glob("xrt-*"))


def has_ended(process):
    """An orphan stays a zombie where nothing reaps it, as in a container."""
    for _ in range(1200):
        try:
            if process.status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    return False


def test_closing_the_workers_stops_them_and_removes_their_files():
    with xrt.Workers() as workers:
        process = workers.get("idle").start()._process

    assert process.returncode is not None and not workers.folder.exists()
