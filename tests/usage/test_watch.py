import os
import shutil
import signal
import subprocess
import sys

from tests.builders import saved_onnx
from tests.conftest import ROOT
from xrt.project import config, selection, watch


def test_each_save_gets_a_verdict_of_its_own(tmp_path):
    def save(name, op):
        saved_onnx(tmp_path / name, f"g (float[N,4] x) => (float[N,4] y) {{ y = {op}(x) }}")

    def said():
        return "".join(iter(lambda: "" if "Ctrl-C" in (line := process.stdout.readline()) else line, ""))

    save("source.onnx", "Tanh")
    save("file.onnx", "Tanh")
    command = [sys.executable, "-m", "xrt", "check", "source.onnx", "--onnx", "file.onnx", "--on", "ort", "--watch"]
    settings = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": tmp_path}
    with subprocess.Popen(command, env={**os.environ, "PYTHONPATH": str(ROOT)}, **settings) as process:
        try:
            screens = [said()]
            save("file.onnx", "Sigmoid")
            screens.append(said())
            (tmp_path / "source.onnx").unlink()
            screens.append(said())
            save("source.onnx", "Sigmoid")
            screens.append(said())
        finally:
            process.send_signal(signal.SIGTERM)

    assert [screen.split()[0] for screen in screens] == ["PASS", "FAIL", "error:", "PASS"]
    assert process.returncode == 130


def test_a_new_match_of_a_pattern_is_a_change_and_a_quiet_look_reads_no_model(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text('[[tool.xrt.models]]\npath = "*.onnx"\n')
    saved_onnx(tmp_path / "a.onnx", "g (float[N] x) => (float[N] y) { y = Tanh(x) }")
    monkeypatch.chdir(tmp_path)
    watcher = watch.Watcher(lambda: (project := config.load(None), selection.plan([], {}, project, True)))

    with monkeypatch.context() as quiet:
        quiet.delattr(watch, "watched")
        assert watcher.is_current()
    shutil.copy("a.onnx", "b.onnx")
    assert not watcher.is_current()
    watcher.wait()
    assert watcher.is_current() and {path.name for path in watcher.seen} == {"a.onnx", "b.onnx", "pyproject.toml"}
