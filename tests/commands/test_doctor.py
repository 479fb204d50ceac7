import json
import os
import sys

import pytest

import xrt
from xrt.commands.doctor import conflicts
from xrt.commands.doctor.examine import examine
from xrt.core.environment import has_nvidia_gpu
from xrt.render.doctor import render

VARIABLE = "TF_PLUGGABLE_DEVICE_LIBRARY_PATH"


def test_a_healthy_install_lists_what_really_starts(workers, monkeypatch):
    monkeypatch.setenv("TF_DETERMINISTIC_OPS", "0")

    checkup = examine(workers)

    assert {library.status for library in checkup.libraries} == {"ok"}
    assert "CPU:0" in checkup.devices
    assert "TF_DETERMINISTIC_OPS" in {flag.name for flag in checkup.flags}
    started = {provider.name for provider in checkup.providers if provider.starts}
    assert "CPU" in started
    assert has_nvidia_gpu() or not started & {"CUDA", "Tensorrt"}
    assert checkup.environment.versions["tract"] in render(checkup).plain


def test_each_plugin_is_loaded_alone(fake_device, tmp_path, monkeypatch):
    (tmp_path / "libgarbage.so").write_bytes(b"not a library")
    (tmp_path / "libfake_device.so").write_bytes(fake_device.read_bytes())
    monkeypatch.setenv(VARIABLE, str(tmp_path))

    with xrt.Workers() as workers:
        checkup = examine(workers)

    fake, garbage = checkup.plugins
    assert (fake.status, fake.devices, garbage.status) == ("wrong", ("FAKE:0",), "broken")
    assert checkup.libraries[0].status == "ok"
    assert [problem.remedy for problem in checkup.faults] == [f"unset {VARIABLE}"] * 2


def test_it_works_when_importing_tensorflow_aborts(cli, tmp_path):
    (tmp_path / "site" / "tensorflow").mkdir(parents=True)
    (tmp_path / "site" / "tensorflow" / "__init__.py").write_text("import os; os.abort()")
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nPYTHONPATH="{tmp_path / "site"}" exec "{sys.executable}" "$@"\n')
    os.chmod(python, 0o755)

    done = cli("doctor", "--python", python, "--strict", "--json", "-")

    checkup = json.loads(done.stdout)
    assert (done.returncode, checkup["schema"], checkup["libraries"][0]["status"]) == (1, 1, "broken")
    assert "SIGABRT" in checkup["problems"][0]["message"] and checkup["problems"][0]["remedy"]
    assert {"name": "CPU", "runtime": "onnxruntime", "starts": True, "detail": None} in checkup["providers"]
    assert "Traceback" not in done.stderr


def test_an_interpreter_that_does_not_exist_is_misuse(workers, tmp_path):
    with pytest.raises(xrt.UsageError, match="--python"):
        examine(workers, str(tmp_path / "nothing"))


HEALTHY = {"tensorflow": "2.18.0", "tf-keras": "2.18.0", "numpy": "2.0.2", "onnxruntime": "1.20.0"}


@pytest.mark.parametrize(
    ("change", "remedy"),
    [
        ({"onnxruntime-gpu": "1.20.0"}, "pip uninstall onnxruntime onnxruntime-gpu"),
        ({"tensorflow-cpu": "2.18.0"}, "pip uninstall tensorflow tensorflow-cpu"),
        ({"nvidia-cudnn-cu12": "9.1", "nvidia-cudnn-cu13": "9.12"}, "--python"),
        ({"tensorflow": "2.16.1", "tf-keras": "2.16.0"}, "numpy<2"),
        ({"tf-keras": "2.19.0"}, "tf-keras==2.18.*"),
        ({"tensorflow-metal": "1.2.0"}, "pip uninstall tensorflow-metal"),
        ({"tensorflow-metal": "1.2.0", "tensorflow": "2.22.0"}, "pip install 'tensorflow==2.19.*' 'tf-keras==2.19.*'"),
        ({"zentf": "2.21.0.0"}, "pip uninstall zentf"),
    ],
)
def test_each_known_conflict_has_its_remedy(change, remedy):
    def problems(versions):
        return [*conflicts.of_tensorflow(versions, {}), *conflicts.of_onnx(versions)]

    assert problems(HEALTHY) == []
    assert [remedy in problem.remedy for problem in problems({**HEALTHY, **change})] == [True]
