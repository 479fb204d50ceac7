"""onnxruntime's providers on a machine that has none: a stand-in library behaves as their documentation says."""

import os
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

from tests.builders import saved_onnx
from tests.test_devices import no_gpu
from xrt.core.errors import Stopped
from xrt.core.targets import parse_target
from xrt.diagnose import scripts
from xrt.extend import LoadRequest
from xrt.runtimes.onnxruntime import adapter
from xrt.workers.serve import _describe

CUDA = "CUDAExecutionProvider"


@pytest.fixture
def model(tmp_path):
    return saved_onnx(tmp_path / "model.onnx", "g (float[N,4] x) => (float[N,4] y) { h = Tanh(x) y = Exp(h) }")


def pretend(monkeypatch, fails=lambda model: None):
    """A release before 1.24, with no placement API, whose CUDA provider starts and takes no node."""
    real = onnxruntime.InferenceSession

    class Old:
        def __init__(self, model, options, providers, **settings):
            assert settings["enable_fallback"] == 0
            if message := fails(model):
                raise RuntimeError(message)
            session = real(model, options, providers=["CPUExecutionProvider"])
            for name in ("run", "get_outputs", "disable_fallback", "end_profiling"):
                setattr(self, name, getattr(session, name))

        def get_providers(self):
            return [CUDA, "CPUExecutionProvider"]

    monkeypatch.setattr(onnxruntime, "InferenceSession", Old)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, "CPUExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None, raising=False)


def test_a_run_wholly_on_the_cpu_is_seen_without_the_placement_api(monkeypatch, model):
    pretend(monkeypatch)
    session = adapter.load(LoadRequest(str(model), device="cuda"))

    session.run({"x": np.ones((1, 4), "f")})

    assert vars(session.placement()) == {"placed": 0, "total": 2, "elsewhere": ("Exp", "Tanh")}


@pytest.mark.parametrize(
    ("message", "always", "status"),
    [
        ("CUDA failure 2: out of memory", True, "killed"),
        ("Failed to allocate memory for requested buffer of size 8589934592", False, "killed"),
        ("CUDA failure 35: CUDA driver version is insufficient", True, "absent"),
        ("Could not find an implementation for Tanh", False, "cannot-run"),
        (
            "The runtime shape ({0}) has zero elements. This is not supported by the CoreML EP.",
            False,
            "empty",
        ),
    ],
)
def test_why_a_provider_stops_is_told_apart(monkeypatch, model, message, always, status):
    pretend(monkeypatch, lambda given: message if always or isinstance(given, str) else None)

    with pytest.raises(Stopped) as stop:
        adapter.load(LoadRequest(str(model), device="cuda"))

    assert _describe(stop.value)["status"] == status


def script_for(target, folder):
    np.savez(
        folder / "io.npz",
        x=np.ones((1, 4), "f"),
        y=np.exp(np.tanh(np.ones((1, 4), "f"))),
        **{"allowed:y": np.full((1, 4), 1e-5)},
    )
    names = ["x"], ["y"]
    (folder / "repro.py").write_text(scripts.onnx_script("a fault", parse_target(target), names, names, 1, {}))
    return folder / "repro.py"


@no_gpu
@pytest.mark.parametrize(("target", "code"), [("ort", 0), ("ort@cuda", 3), ("ort@tensorrt", 3)])
def test_a_repro_without_its_device_does_not_say_that_the_fault_is_gone(model, target, code):
    done = subprocess.run([sys.executable, script_for(target, model.parent)], capture_output=True, text=True)

    assert done.returncode == code and ("is gone" in done.stdout) == (code == 0)


def test_telemetry_is_off_before_onnxruntime_is_imported_by_a_worker_or_a_repro(cli, model, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(f"""
import os, sys

def note(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        with open({str(tmp_path / "seen")!r}, "a") as file:
            file.write(os.environ.get("ORT_DISABLE_TELEMETRY", "unset") + " ")
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # so that a failing test sends nothing either

sys.addaudithook(note)
""")
    env = {"ORT_DISABLE_TELEMETRY": "0", "PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), *sys.path])}

    assert cli("check", model, "--no-cache", env=env).returncode == 0
    by_workers = (tmp_path / "seen").read_text().split()
    subprocess.run([sys.executable, script_for("ort", tmp_path)], env={**os.environ, **env}, check=True)

    seen = (tmp_path / "seen").read_text().split()
    assert set(seen) == {"1"} and 0 < len(by_workers) < len(seen)
