"""Give xrt damaged files, dying workers and full disks, and see that it stays honest.

No trial may end in a traceback, a hang, a pass that was not earned, blame for a full disk, or a lost earlier run.
Usage: python scripts/damage.py [--seed N] [--only FAMILY]... [--small-disk DIR]. Linux only.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import io
import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx
import onnxruntime

import xrt
from xrt.commands.replay.run import replay_run
from xrt.render.terminal import render
from xrt.workers.launch import Worker

HANG_SECONDS = 120
RNG = np.random.default_rng(0)
ROWS = RNG.normal(size=(5, 6)).round(3).astype(np.float32)
WEIGHTS = {
    name: RNG.normal(0, 0.4, shape).astype(np.float32) for name, shape in {"w": (6, 96), "b": 96, "v": (96, 3)}.items()
}
_SAVE_TENSORFLOW = """
import keras, tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2 as freeze
keras.utils.set_random_seed(0)
x = keras.Input([6], name="x")
model = keras.Model(x, keras.layers.Dense(3, "sigmoid")(keras.layers.Dense(16, "relu")(x)))
model.save("model.keras"), model.save("model.h5"), model.export("saved")
traced = tf.function(lambda x: model(x)).get_concrete_function(tf.TensorSpec([None, 6]))
tf.io.write_graph(freeze(traced).graph, ".", "model.pb", as_text=False)
"""


class Hang(BaseException):
    """Not an Exception, so that nothing in xrt can swallow it."""


@dataclass
class Trial:
    label: str
    run: Callable[[], xrt.Report]
    # Decides, without xrt, whether a pass was deserved.
    earned: Callable[[], bool] = lambda: False
    may_fail: bool = True


def network(last: str = "Sigmoid") -> onnx.ModelProto:
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 18]> net (float[N, 6] x) => (float[N, 3] y)'
        f"{{ a = Gemm<alpha = 1.0>(x, w, b)  h = Relu(a)  z = MatMul(h, v)  y = {last}(z) }}"
    )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in WEIGHTS.items())
    return model


def harms(data: bytes, rng: random.Random, count: int) -> Iterator[tuple[str, bytes]]:
    """What happens to files. Half of the places are near an end, where the structure is."""
    yield "emptied", b""
    yield "noise", rng.randbytes(len(data))
    for index in range(count - 2):
        near = rng.randrange(min(len(data), 260))
        at = rng.choice([near, len(data) - 1 - near // 4, rng.randrange(len(data)), rng.randrange(len(data))])
        head, tail = data[:at], data[at + 1 :]
        name, damaged = [
            ("cut", head),
            ("bit flipped", head + bytes([data[at] ^ 1 << rng.randrange(8)]) + tail),
            ("byte replaced", head + bytes([(data[at] + rng.randrange(1, 256)) % 256]) + tail),
            ("bit flipped", head + bytes([data[at] ^ 1 << rng.randrange(8)]) + tail),
            ("zeroed", (head + bytes(32) + data[at + 32 :])[: len(data)]),
            ("byte lost", head + tail),
        ][index % 6]
        if damaged != data:
            yield f"{name} at {at}", damaged


def graph_harms() -> Iterator[tuple[str, bytes]]:
    """Files that parse, and make no sense."""
    edits: dict[str, Callable[[Any], Any]] = {
        "no opset": lambda m: m.ClearField("opset_import"),
        "opset 999": lambda m: setattr(m.opset_import[0], "version", 999),
        "opset -1": lambda m: setattr(m.opset_import[0], "version", -1),
        "IR 99": lambda m: setattr(m, "ir_version", 99),
        "no nodes": lambda m: m.graph.ClearField("node"),
        "no inputs": lambda m: m.graph.ClearField("input"),
        "no weights": lambda m: m.graph.ClearField("initializer"),
        "untyped input": lambda m: m.graph.input[0].ClearField("type"),
        "untyped output": lambda m: m.graph.output[0].ClearField("type"),
        "input of type 77": lambda m: setattr(m.graph.input[0].type.tensor_type, "elem_type", 77),
        "input of strings": lambda m: setattr(m.graph.input[0].type.tensor_type, "elem_type", 8),
        "vast input": lambda m: setattr(m.graph.input[0].type.tensor_type.shape.dim[1], "dim_value", 2**40),
        "input twice": lambda m: m.graph.input.append(m.graph.input[0]),
        "output twice": lambda m: m.graph.output.append(m.graph.output[0]),
        "unnamed output": lambda m: setattr(m.graph.output[0], "name", ""),
        "vast weight": lambda m: m.graph.initializer[0].dims.append(2**40),
        "negative size": lambda m: m.graph.initializer[0].dims.insert(0, -1),
        "untyped weight": lambda m: setattr(m.graph.initializer[0], "data_type", 0),
        "weight twice": lambda m: m.graph.initializer.append(m.graph.initializer[0]),
        "weight elsewhere": lambda m: setattr(m.graph.initializer[0], "data_location", 1),
        "cycle": lambda m: m.graph.node[0].input.insert(0, "z"),
        "untyped attribute": lambda m: m.graph.node[0].attribute[0].ClearField("type"),
    }
    for index in range(4):
        edits[f"node {index} lost"] = lambda m, i=index: m.graph.node.pop(i)
        edits[f"node {index} with no inputs"] = lambda m, i=index: m.graph.node[i].ClearField("input")
        edits[f"node {index} with no outputs"] = lambda m, i=index: m.graph.node[i].ClearField("output")
    for op in ("Gather", "Reshape", "Less", "Cast", "If", "TopK", "Clip", "Constant", "Where", "Div"):
        edits[f"Relu made {op}"] = lambda m, op=op: setattr(m.graph.node[1], "op_type", op)
    for name, edit in edits.items():
        edit(model := network())
        yield name, model.SerializeToString()


def outputs_of(path: Path, rows: np.ndarray) -> np.ndarray:
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return session.run(None, {port.name: rows for port in session.get_inputs()})[0]


def snapshot(folder: Path) -> dict[Path, bytes]:
    return {p: p.read_bytes() for p in folder.rglob("*") if p.is_file() and p.name != ".xrt-lock"}


class Trials:
    def __init__(self, folder: Path, workers: xrt.Workers, seed: int, small_disk: Path | None) -> None:
        self.folder, self.workers, self.rng, self.small_disk = folder, workers, random.Random(seed), small_disk
        self.good, self.broken, self.earlier = folder / "good.onnx", folder / "broken.onnx", folder / "earlier"
        self.out = folder / "out"
        onnx.save(network(), self.good)
        onnx.save(network("Tanh"), self.broken)
        assert self.check(self.good, out=self.earlier).verdict is xrt.Verdict.PASS

    def check(self, model: Path, **options: Any) -> xrt.Report:
        settings = {"out": self.out, "no_cache": True, "timeout": 30, "diagnosis_time": 2, **options}
        return xrt.check(model, workers=self.workers, **settings)

    def tensorflow(self, name: str) -> Path:
        if not (self.folder / "saved").exists():
            subprocess.run([sys.executable, "-c", _SAVE_TENSORFLOW], cwd=self.folder, capture_output=True, check=True)
        return self.folder / name

    def is_equivalent(self, path: Path) -> bool:
        rows = np.random.default_rng(1).normal(size=(256, 6)).astype(np.float32)
        return np.allclose(outputs_of(path, rows), outputs_of(self.good, rows), rtol=0, atol=1e-4)

    def is_self_consistent(self) -> bool:
        """Damage can turn a model into another, healthy one. Its export must then give its recorded outputs."""
        rows, expected = list(np.load(self.out / "io.npz").values())[:2]
        return np.allclose(outputs_of(self.out / "model.onnx", rows), expected, rtol=1e-3, atol=1e-4, equal_nan=True)

    def onnx_sources(self) -> Iterator[Trial]:
        path = self.folder / "damaged.onnx"
        for label, data in [*harms(self.good.read_bytes(), self.rng, 70), *graph_harms()]:
            path.write_bytes(data)
            yield Trial(label, partial(self.check, path), self.is_self_consistent)

    def onnx_exports(self) -> Iterator[Trial]:
        path = self.folder / "damaged.onnx"
        for label, data in [*harms(self.good.read_bytes(), self.rng, 70), *graph_harms()]:
            path.write_bytes(data)
            yield Trial(label, partial(self.check, self.good, onnx=path), partial(self.is_equivalent, path))

    def tensorflow_sources(self) -> Iterator[Trial]:
        inside = ("saved_model.pb", "variables/variables.index", "variables/variables.data-00000-of-00001")
        for name in ("model.keras", "model.h5", "model.pb", *(f"saved/{name}" for name in inside)):
            path = self.tensorflow(name)
            whole = path.read_bytes()
            for label, data in harms(whole, self.rng, 8 if "variables" in name else 20):
                path.write_bytes(data)
                model = self.folder / name.partition("/")[0]
                yield Trial(f"{name} {label}", partial(self.check, model), self.is_self_consistent)
            path.write_bytes(whole)

    def inputs(self) -> Iterator[Trial]:
        def packed(save: Callable[[Any], None]) -> bytes:
            save(buffer := io.BytesIO())
            return buffer.getvalue()

        forms: dict[str, tuple[bytes, Callable[[Path], Any]]] = {
            "x.npy": (packed(lambda file: np.save(file, ROWS)), np.load),
            "x.npz": (packed(lambda file: np.savez(file, x=ROWS)), lambda p: np.load(p)["x"]),
            "small.npz": (packed(lambda file: np.savez_compressed(file, x=ROWS)), lambda p: np.load(p)["x"]),
            "x.json": (json.dumps({"x": ROWS.tolist()}).encode(), lambda p: json.loads(p.read_bytes()).popitem()[1]),
            "x.csv": (packed(lambda file: np.savetxt(file, ROWS, "%.3f", ",")), partial(np.loadtxt, delimiter=",")),
        }

        def was_read(path: Path, read: Callable[[Path], Any]) -> bool:
            ran = np.load(self.out / "io.npz")["x"]
            if ran.shape == ROWS.shape and (ran == ROWS).all():
                return True
            return np.array_equal(ran, np.asarray(read(path)).astype(np.float32).reshape(-1, 6), equal_nan=True)

        for name, (whole, read) in forms.items():
            for label, data in harms(whole, self.rng, 26):
                (path := self.folder / name).write_bytes(data)
                run = partial(self.check, self.good, inputs=[path], only_inputs=True)
                yield Trial(f"{name} {label}", run, partial(was_read, path, read))

    def run_folders(self) -> Iterator[Trial]:
        moved = self.folder / "moved"

        def is_harmless(name: Path) -> bool:
            if name.name == "index.json":
                return json.loads((moved / name).read_bytes()) == json.loads((self.earlier / name).read_bytes())
            return name.parts[0] != "record" and self.is_equivalent(moved / "model.onnx")

        for path, whole in sorted(snapshot(self.earlier).items()):
            name = path.relative_to(self.earlier)
            for label, data in [("deleted", None), *harms(whole, self.rng, 4 if name.parts[0] == "logs" else 14)]:
                shutil.rmtree(moved, ignore_errors=True)
                shutil.copytree(self.earlier, moved)
                (moved / name).unlink() if data is None else (moved / name).write_bytes(data)
                run = partial(replay_run, moved, self.workers, out=self.out, diagnosis_time=2)
                yield Trial(f"{name} {label}", run, partial(is_harmless, name))

    def _signalled(self, number: int, nth: int, run: Callable[[], xrt.Report]) -> xrt.Report:
        """Signal the worker that gets the nth request, just before it does."""
        send, count = Worker._send, iter(range(10**9))

        def sending(worker: Worker, request: Any) -> None:
            # Start-up is allowed ten minutes whatever --timeout says, so it is not frozen.
            starting = number == signal.SIGSTOP and request.module.endswith((".installed", ".start"))
            if next(count) == nth and worker._process and not starting:
                worker._process.send_signal(number)
            send(worker, request)

        with mock.patch.object(Worker, "_send", sending):
            return run()

    def dying_workers(self) -> Iterator[Trial]:
        def everything_ran() -> bool:
            runs = json.loads((self.out / "report.json").read_text())["runs"]
            return len(runs) > 1 and all(run["status"] == "ok" and run["agrees"] for run in runs)

        runs: dict[str, tuple[Callable[[], xrt.Report], Callable[[], bool], int]] = {
            "healthy": (partial(self.check, self.good, timeout=3), everything_ran, 12),
            "broken": (partial(self.check, self.good, onnx=self.broken, timeout=3), lambda: False, 18),
            "replay": (partial(replay_run, self.earlier, self.workers, out=self.out, timeout=3), everything_ran, 6),
            "TensorFlow": (partial(self.check, self.tensorflow("saved")), everything_ran, 4),
        }
        for name, (run, earned, count) in runs.items():
            for index, nth in enumerate(self.rng.sample(range(4 * count if count > 6 else 20), count)):
                number = (signal.SIGKILL, signal.SIGABRT, signal.SIGKILL, signal.SIGSEGV, signal.SIGSTOP)[index % 5]
                yield Trial(f"{name}, {number.name} at {nth}", partial(self._signalled, number, nth, run), earned)

    def _limited(self, size: int, own: bool, run: Callable[[], xrt.Report]) -> xrt.Report:
        """No file may grow past `size`, in the workers and perhaps here."""

        def limit(value: int) -> None:
            pids = [w._process.pid for w in self.workers._workers.values() if w._process] + [0] * own
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    resource.prlimit(pid, resource.RLIMIT_FSIZE, (value, resource.RLIM_INFINITY))

        limit(size)
        try:
            return run()
        finally:
            limit(resource.RLIM_INFINITY)

    def full_disks(self) -> Iterator[Trial]:
        runs = {
            "check": partial(self.check, self.good),
            "TensorFlow": partial(self.check, self.tensorflow("saved")),
            "replay": partial(replay_run, self.earlier, self.workers),
        }
        for name, run in runs.items():
            run = partial(run, out=self.out)
            run()  # so that every worker is there to be limited
            for size in (0, 200, 1000, 3000, 5000, 12_000, 40_000):
                for own in (True, False):
                    label = f"{name}, files of {size} bytes" + " in the workers" * (not own)
                    yield Trial(label, partial(self._limited, size, own, run), self.is_self_consistent, False)
        if self.small_disk:
            usual, self.out = self.out, self.small_disk / "out"
            for free in range(0, 80_000, 4096):
                yield Trial(f"{free} bytes free", partial(self._filled, free), self.is_self_consistent, False)
            shutil.rmtree(self.out)
            self.out = usual

    def _filled(self, free: int) -> xrt.Report:
        ballast = self.out.with_name("ballast")
        ballast.write_bytes(bytes(max(shutil.disk_usage(self.out).free - free, 0)))
        try:
            return self.check(self.good)
        finally:
            ballast.unlink()

    def _command(self, model: Path) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-m", "xrt", "check", model, "--out", self.out, "--no-cache"]
        temporary = {**os.environ, "TMPDIR": str(self.folder)}
        return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, env=temporary)

    def _whole_run(self, processes: list[subprocess.Popen[bytes]], codes: tuple[int, ...]) -> xrt.Report:
        """Whichever run is in the folder afterwards, all of its files must be of that one run."""
        for process in processes:
            errors = process.communicate()[1].decode()
            assert process.returncode in codes and "Traceback" not in errors, f"exit {process.returncode}: {errors}"
        report = xrt.Report.model_validate_json((self.out / "report.json").read_text())
        assert (self.out / "model.onnx").read_bytes() == Path(report.models[0].path).read_bytes()
        replayed = replay_run(self.out, self.workers, out=self.folder / "replayed", strict=True)
        assert replayed.verdict is xrt.Verdict.PASS, replayed.models[0].headline
        return report

    def shared_folders(self) -> Iterator[Trial]:
        def race() -> xrt.Report:
            return self._whole_run([self._command(model) for model in (self.good, self.broken)], (0,))

        def interrupted(number: int, delay: float) -> xrt.Report:
            process = self._command(self.broken)
            while process.poll() is None and not any(self.out.glob(".xrt-staging-*")):
                time.sleep(0.01)
            time.sleep(delay)
            process.send_signal(number)
            return self._whole_run([process], (0, 130, -number))

        for index in range(5):
            yield Trial(f"two checks at once, {index}", race, self.is_self_consistent, False)
        for number in (signal.SIGKILL, signal.SIGINT, signal.SIGTERM) * 3:
            delay = self.rng.uniform(0, 1.5)
            label = f"{number.name} after {delay:.2f} s"
            yield Trial(label, partial(interrupted, number, delay), self.is_self_consistent, False)

    def outcome(self, trial: Trial) -> tuple[str, str | None]:
        """What xrt said, and what was wrong with that."""
        shutil.rmtree(self.out, ignore_errors=True)
        shutil.copytree(self.earlier, self.out)
        before = snapshot(self.out)
        signal.alarm(HANG_SECONDS)
        try:
            report = trial.run()
            render(report)
        except xrt.UsageError as error:
            return "refused", None if snapshot(self.out) == before else f"the earlier run was changed ({error})"
        except Hang:
            return "hang", f"no answer in {HANG_SECONDS} s"
        except Exception:
            return "traceback", traceback.format_exc(-4)
        finally:
            signal.alarm(0)
        verdict, headline = report.verdict.value, report.models[0].headline
        if json.loads((self.out / "report.json").read_text())["verdict"] != verdict:
            return verdict, "the run folder holds another report"
        if verdict == "fail" and not trial.may_fail:
            return verdict, f"a healthy model was blamed: {headline}"
        try:
            return verdict, None if verdict != "pass" or trial.earned() else "the pass was not earned"
        except Exception as error:
            return verdict, f"the pass cannot be confirmed: {error}"


FAMILIES = ["onnx_sources", "onnx_exports", "tensorflow_sources", "inputs", "run_folders"]
FAMILIES += ["dying_workers", "full_disks", "shared_folders"]


def _hang(*_: object) -> None:
    raise Hang


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", action="append", choices=FAMILIES)
    parser.add_argument("--small-disk", type=Path, help="a folder on a file system of a few megabytes, to be filled")
    arguments = parser.parse_args()
    if arguments.small_disk and shutil.disk_usage(arguments.small_disk).total > 2**26:
        parser.error("--small-disk is filled up, so it must be no larger than 64 MiB")
    signal.signal(signal.SIGALRM, _hang)
    onnxruntime.set_default_logger_severity(4)
    total = faults = 0
    with tempfile.TemporaryDirectory() as folder, xrt.Workers() as workers:
        trials = Trials(Path(folder), workers, arguments.seed, arguments.small_disk)
        for family in arguments.only or FAMILIES:
            tally, started = collections.Counter[str](), time.monotonic()
            trials.rng.seed(f"{arguments.seed}{family}")
            for trial in getattr(trials, family)():
                said, fault = trials.outcome(trial)
                tally[said] += 1
                if fault:
                    faults += 1
                    print(f"FAULT {family}, {trial.label}: {fault}", flush=True)
            total += tally.total()
            counts = ", ".join(f"{count} {said}" for said, count in sorted(tally.items()))
            print(f"{family}: {tally.total()} trials in {time.monotonic() - started:.0f} s: {counts}", flush=True)
    print(f"{total} trials, {faults} faults")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
