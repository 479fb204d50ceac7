"""A process that checks models for another: one for each of --jobs, and one for each task on a cluster.

Threads would not do. Only a main thread can be interrupted, and any other would take the death of its
workers for a crash of the runtime, and record that.
"""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from typing import IO, Self

from xrt.commands.session import Progress
from xrt.core.report import ExitCode, Report
from xrt.project.jobs import Job
from xrt.workers.launch import Workers

# The same search path finds the same xrt, however the parent came by it.
_START = "import sys; sys.path[:] = sys.argv[1:]; from xrt.project.delegate import serve; serve()"
_POLL_SECONDS = 0.2
# Time to stop its workers and remove its files, after which it is killed.
_GRACE_SECONDS = 10.0


class Delegate:
    """Started on first use and again after it dies. It leaves when its input closes, so it cannot be orphaned."""

    def __init__(self, folder: str | None = None, env: Mapping[str, str] | None = None) -> None:
        self._folder, self._env = folder, env or {}
        self._process: subprocess.Popen[bytes] | None = None
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def check(self, job: Job, progress: Progress, cancelled: Callable[[], bool]) -> Report:
        if self._process is None or self._process.poll() is not None:
            self.close()
            self._start()
        assert self._process and self._process.stdin
        with contextlib.suppress(OSError):  # a dead process shows itself as the end of its lines
            pickle.dump(job, self._process.stdin)
            self._process.stdin.flush()
        while not cancelled():
            try:
                line = self._lines.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue
            if not line.endswith(b"\n"):
                break
            message = json.loads(line)
            if "report" in message:
                return Report.model_validate_json(message["report"])
            progress(message["step"])
        self.close()
        return job.unchecked(ExitCode.INCONCLUSIVE, "its check was killed, perhaps for lack of memory. Run it again.")

    def _start(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START, *map(os.path.abspath, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=self._folder,
            env={**os.environ, **self._env},
            start_new_session=True,  # Ctrl-C must reach it once, from here, and before it reaches its workers
        )
        self._lines = queue.SimpleQueue()
        threading.Thread(target=_relay, args=(self._process.stdout, self._lines), daemon=True).start()

    def close(self) -> None:
        process, self._process = self._process, None
        if process and process.stdin:
            with contextlib.suppress(OSError):
                process.stdin.close()
            try:
                process.wait(_GRACE_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _relay(stream: IO[bytes], lines: queue.SimpleQueue[bytes]) -> None:
    with stream:
        for line in stream:
            lines.put(line)
    lines.put(b"")


def _listen(requests: IO[bytes], jobs: queue.SimpleQueue[Job | None]) -> None:
    try:
        with contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                jobs.put(pickle.load(requests))
    finally:
        if hasattr(signal, "pthread_kill"):  # this wakes the main thread from a wait
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        else:  # Windows wakes no thread that waits for a job, so it is handed an end
            signal.raise_signal(signal.SIGINT)
            jobs.put(None)


def _interrupt_once(*_: object) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def serve() -> None:
    requests, replies = os.fdopen(os.dup(0), "rb"), os.dup(1)
    # On Windows, a child that inherits a pipe which a thread is reading hangs as it starts.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()

    def send(**message: str) -> None:
        with contextlib.suppress(OSError), open(replies, "wb", closefd=False) as file:
            file.write(json.dumps(message).encode() + b"\n")

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt_once)
    with contextlib.suppress(KeyboardInterrupt), Workers() as workers:
        threading.Thread(target=_listen, args=(requests, jobs), daemon=True).start()
        while job := jobs.get():
            send(report=job.run(workers, lambda step: send(step=step)).to_json())
