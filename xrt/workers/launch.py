"""Start worker processes and talk to them. A crash or a time-out comes back as `Stopped`."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import json
import os
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Self, TypeVar

from xrt.core import registry, spill
from xrt.core.errors import Stopped, UsageError, WorkerBug
from xrt.core.installation import Env
from xrt.workers.requests import Call
from xrt.workers.serve import OUT_OF_MEMORY
from xrt.workers.wire import create, decode, encode

if TYPE_CHECKING:  # it would import pydantic, which TensorFlow's start must not wait for
    from xrt.core.targets import Target

R = TypeVar("R")
_MAIN = Path(__file__).with_name("main.py")
# Importing TensorFlow from a cold disk can take minutes, and is not what --timeout is about.
START_SECONDS = 600.0
_QUIET = {"TF_CPP_MIN_LOG_LEVEL": "1", "RUST_BACKTRACE": "0", "KERAS_BACKEND": "tensorflow", "PYTHONWARNINGS": "ignore"}
_LOG_TAIL_BYTES = 16000
_FROM_OUTSIDE = {"SIGKILL": ", perhaps for lack of memory", "SIGTERM": "", "SIGHUP": "", "SIGINT": "", "SIGXCPU": ""}


class Worker:
    """One process, started on first use and again after it dies. `setup` is its first request each time."""

    def __init__(self, name: str, folder: Path, env: Env, setup: Call[Any] | None) -> None:
        self.name = name
        self.log = folder / "log"
        # Handles from an earlier process are void, so callers compare this with the one they loaded under.
        self.generation = 0
        # One that was started on a guess, and never needed, has no part in a run.
        self.used = False
        self._folder, self._env, self._setup = folder, env, setup
        self._process: subprocess.Popen[bytes] | None = None
        self._replies: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._ready = self._closed = False
        # What the log held before this request says nothing of why it died.
        self._logged = 0
        # Held by a caller whose requests must all reach the same process.
        self.lock = threading.RLock()

    def start(self) -> Self:
        """Start without waiting, so that the worker's imports overlap other work."""
        with self.lock:
            if self._closed:
                raise Stopped("killed", "the check was interrupted")
            if self._process is None:
                self._spawn()
        return self

    def ready(self) -> int:
        """Wait until the worker can take requests, and return its generation."""
        with self.lock:
            self.used = True
            if self._process and self._ready and self._process.poll() is not None:
                self.stop()  # it died while idle, which is no result of any request
            self.start()
            if not self._ready:
                try:
                    if self._setup:
                        self._receive(START_SECONDS)
                except (Stopped, OSError):
                    self.stop()
                    raise
                self._ready = True
            return self.generation

    def request(self, request: Call[R], timeout: float = START_SECONDS) -> R:
        with self.lock:
            self.ready()
            self._logged = self.log.stat().st_size
            self._send(request)
            spill.release()
            return self._receive(timeout)

    def notify(self, request: Call[Any]) -> None:
        """A request with no arrays and no reply."""
        if self._process:
            self._write({"call": encode(request, io.BytesIO()), "quiet": True})

    def stop(self) -> None:
        process, self._process, self._ready = self._process, None, False
        if process:
            process.kill()
            process.wait()
            self._requests.put(b"")

    def kill(self) -> None:
        self._closed = True
        if process := self._process:
            process.kill()

    def close(self) -> None:
        self.kill()
        self.stop()

    def _spawn(self) -> None:
        self.generation += 1
        self._requests, self._replies = queue.SimpleQueue(), queue.SimpleQueue()
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(
                [self._env.python or sys.executable, str(_MAIN), str(self._folder)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env={**os.environ, **_QUIET, **registry.variables(), **dict(self._env.variables)},
            )
        threading.Thread(target=_relay, args=(self._process.stdout, self._replies), daemon=True).start()
        threading.Thread(target=_feed, args=(self._process.stdin, self._requests), daemon=True).start()
        try:
            if self._setup:
                self._send(self._setup)
        except OSError:
            self.stop()  # or its first reply would be awaited for ever
            raise

    def _send(self, request: Call[Any]) -> None:
        with create(self._folder / "request") as file:
            packed = encode(request, file)
        # A shared worker outlives its caller's changes of directory, and relative paths must mean the same to both.
        self._write({"call": packed, "directory": _directory()})

    def _write(self, message: dict[str, Any]) -> None:
        self._requests.put(json.dumps(message).encode() + b"\n")

    def _receive(self, timeout: float) -> Any:
        process = self._process
        try:
            line = self._replies.get(timeout=min(timeout, threading.TIMEOUT_MAX))
        except queue.Empty:
            self.stop()
            raise Stopped("timeout", f"no answer within {timeout:.3g} s") from None
        except BaseException:
            self.stop()  # an interrupt; the late reply must not be taken for the next request's
            raise
        if not line.endswith(b"\n"):
            code = process.wait() if process else 0
            self.stop()
            raise self._obituary(code)
        reply = json.loads(line)
        if "error" in reply:
            raise _exception(reply["error"])
        with (self._folder / "reply").open("rb") as file:
            return decode(reply["result"], file)

    def _obituary(self, code: int) -> Stopped:
        how = signal.Signals(-code).name if -code in signal.valid_signals() else f"exit code {code}"
        if how in _FROM_OUTSIDE:
            return Stopped("killed", f"its process was killed ({how}){_FROM_OUTSIDE[how]}")
        lines = self.log.read_bytes()[self._logged :][-_LOG_TAIL_BYTES:].decode(errors="replace").splitlines()
        if any(map(OUT_OF_MEMORY.search, lines)):
            return Stopped("killed", "its process ran out of memory")
        telling = [i for i, line in enumerate(lines) if "panicked at" in line or line.startswith("F0") or " F " in line]
        last = " ".join(lines[telling[0] : telling[0] + 2]) if telling else ""
        return Stopped("crashed", f"its process died ({how})" + (f": {last[:300]}" if last else ""))


def _directory() -> str | None:
    with contextlib.suppress(OSError):  # it may have been deleted
        return os.getcwd()
    return None


def _feed(stream: IO[bytes], requests: queue.SimpleQueue[bytes]) -> None:
    """In a thread, because a frozen worker reads nothing, and a full pipe must not outlast the time-out."""
    with contextlib.suppress(OSError), stream:  # a dead worker shows itself as the end of its replies
        while line := requests.get():
            stream.write(line)
            stream.flush()


def _relay(stream: IO[bytes], replies: queue.SimpleQueue[bytes]) -> None:
    with stream:
        for line in stream:
            replies.put(line)
    replies.put(b"")


def _exception(error: dict[str, Any]) -> Exception:
    if error["status"] == "usage":
        return UsageError(error["message"], error["hint"])
    if error["status"] == "system":
        return OSError(error["errno"], error["message"])
    return WorkerBug(error["message"]) if error["status"] == "bug" else Stopped(error["status"], error["message"])


class Workers:
    """The worker processes of a check. Pass one to several checks, one at a time, to import TensorFlow only once."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="xrt-"))
        self._workers: dict[tuple[str, Env], Worker] = {}
        self._lock = threading.Lock()
        self._surroundings: str | None = None
        # What checks have learnt that holds for as long as these processes do.
        self.known: dict[str, Any] = {}

    def renew(self, surroundings: str) -> None:
        """A process keeps the libraries, settings and variables that it started with, so a change starts new ones."""
        if self._surroundings not in (None, surroundings):
            self.interrupt()
        self._surroundings = surroundings

    def get(self, name: str, env: Env | None = None, setup: Call[Any] | None = None) -> Worker:
        """The one worker of this name for an environment."""
        key = name, env or Env()
        with self._lock:
            if key not in self._workers:
                folder = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=self.folder))
                self._workers[key] = Worker(name, folder, key[1], setup)
            return self._workers[key]

    def of(self, target: Target, tf32: bool = True) -> Worker:
        """A device that crashes must not take the CPU's results with it, so it has a worker of its own."""
        env, devices = target.env, target.runtime.devices
        if target.device and devices and not tf32:
            env = dataclasses.replace(env, variables=(*env.variables, *devices.tf32_variables.items()))
        release = f"-{target.version}" if target.version else ""
        return self.get(target.family + release + "-device" * bool(target.device), env)

    def move_logs(self, destination: Path) -> None:
        """Hand what the libraries printed since the last call to a run folder."""
        for worker in self._workers.values():
            if worker.used and worker.log.exists() and worker.log.stat().st_size:
                destination.mkdir(exist_ok=True)
                with (destination / f"{worker.name}.log").open("ab") as file:
                    file.write(worker.log.read_bytes())
                os.truncate(worker.log, 0)

    def interrupt(self) -> None:
        """Stop every process, so that threads waiting on them return."""
        for worker in list(self._workers.values()):
            worker.kill()  # all first, as each takes a while to give its memory back
        for worker in list(self._workers.values()):
            worker.close()
        self._workers.clear()
        self.known.clear()

    def close(self) -> None:
        self.interrupt()
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
