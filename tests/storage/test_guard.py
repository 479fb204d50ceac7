"""No command replaces or deletes a file that it reads, or one that xrt did not write."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import xrt
from tests.builders import saved_function
from tests.conftest import ROOT
from tests.usage.conftest import dense
from xrt import UsageError
from xrt.cli import commands
from xrt.cli.main import app
from xrt.core.report import Culprit, Finding, Kind, Report, Severity, Verdict
from xrt.extend import LoadRequest
from xrt.storage.folder import RunFolder


def files(folder):
    found = (file for file in Path(folder).rglob("*") if file.is_file() and file.name != ".xrt-lock")
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in found}


def with_data(path):
    onnx.save(onnx.load(dense(path)), path, save_as_external_data=True, location="w.data", size_threshold=0)


@pytest.fixture(scope="module")
def template(tmp_path_factory, workers):
    """A project with the run folder `r` of a failed check, which has a repro."""
    root = tmp_path_factory.mktemp("project")
    (root / ".git").mkdir()
    with_data(root / "heavy.onnx")
    good, lost = dense(root / "good.onnx"), dense(root / "lost.onnx", "Identity")
    assert xrt.check(good, onnx=lost, out=root / "r", workers=workers, no_cache=True).findings[0].repro
    return root


@pytest.fixture
def project(template, tmp_path, monkeypatch):
    shutil.copytree(template, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def run(project, workers, monkeypatch):
    """The command line, in this process and on the shared workers. Gives the exit code and what was said."""

    monkeypatch.setattr(commands, "Workers", lambda: contextlib.nullcontext(workers))

    def invoke(line):
        result = CliRunner().invoke(app, line.split())
        if isinstance(result.exception, UsageError):
            return 2, str(result.exception)
        if not isinstance(result.exception, SystemExit | None):
            raise result.exception
        return result.exit_code, result.output

    return invoke


CLASHES = {
    "check r/model.onnx --onnx good.onnx --out r": "one of the files being read",
    "check soft.onnx --onnx good.onnx --out r": "one of the files being read",
    "check r/model.onnx --to z --out r": "one of the files being read",
    "check good.onnx --inputs r/io.npz --out r": "one of the files being read",
    "check good.onnx --inputs data --out r": "one of the files being read",
    "op Exp --inputs r/io.npz --out r": "one of the files being read",
    "replay r --out r": "must not change",
    "check good.onnx --out r --json r/model.onnx": "the run folder needs",
    "check good.onnx --out new --json new/manifest.json": "the run folder needs",
    "check good.onnx --out new --html new/record/run.json": "the run folder needs",
    "check good.onnx --out new/deep --json new": "the run folder needs",
    "check good.onnx --json exports/good/io.npz": "the run folder needs",
    "check good.onnx lost.onnx --json exports/lost/report.json": "the run folder needs",
    "check good.onnx --onnx heavy.onnx --out new --json new/w.data": "the run folder needs",
    "replay r --json exports/good-replay/model.onnx": "the run folder needs",
    "op Exp --junit exports/Exp/io.npz": "the run folder needs",
    "check good.onnx --onnx heavy.onnx --json w.data": "files being checked",
    "check heavy.onnx --markdown w.data": "files being checked",
    "replay r --onnx heavy.onnx --json w.data": "files being checked",
    "replay r --json r/report.json": "files being checked",
    "check good.onnx --json hard.json": "files being checked",
    "check good.onnx --inputs data --json data/new.json": "files being checked",
    "check --json lost.onnx good.onnx": "no report of xrt's",
    "doctor --json lost.onnx": "no report of xrt's",
}


@pytest.mark.parametrize("line", CLASHES)
def test_a_clash_is_refused_before_any_work(run, project, line, monkeypatch, workers):
    os.symlink("r/model.onnx", "soft.onnx")
    os.link("good.onnx", "hard.json")
    os.mkdir("data")
    os.symlink("../r/io.npz", "data/case.npz")
    monkeypatch.setattr(workers, "get", None)
    before = files(project)

    code, said = run(line)

    assert code == 2 and CLASHES[line] in said
    assert files(project) == before


@pytest.mark.parametrize("name", ["model.onnx", "io.npz", "report.json", "record/run.json"])
def test_an_edited_file_is_the_users(run, project, name):
    with (project / "r" / name).open("ab") as file:
        file.write(b" ")
    before = files(project)

    code, said = run("check good.onnx --out r")

    assert code == 2 and "changed since xrt wrote it" in said
    assert files(project) == before


def test_a_file_can_be_checked_where_it_lies_and_stays_the_users(run):
    mended = dense("r/model.onnx").read_bytes()

    assert run("check good.onnx --onnx r/model.onnx --out r")[0] == 0
    assert run("check r/model.onnx --out r")[0] == 0
    assert run("check lost.onnx --out r")[0] == 2
    assert Path("r/model.onnx").read_bytes() == mended


def test_the_users_files_among_the_logs_and_repros_stay_while_xrts_own_go(run):
    os.makedirs("r/logs", exist_ok=True)
    Path("r/logs/mine.log").write_text("mine")
    dense("r/repro/fixed.onnx")

    assert run("check good.onnx --onnx r/repro/fixed.onnx --out r")[0] == 0
    assert run("check good.onnx --out r")[0] == 0

    assert os.listdir("r/repro") == ["fixed.onnx"] and Path("r/logs/mine.log").read_text() == "mine"


def test_an_edited_repro_stays_whole_and_the_new_one_takes_another_name(run):
    Path("r/repro/repro.py").write_text("mine")
    before = files("r/repro")

    code, said = run("check good.onnx --onnx lost.onnx --out r --no-cache")

    assert code == 1 and "r/repro-2/repro.py" in said
    assert json.loads(Path("r/report.json").read_text())["findings"][0]["repro"] == "repro-2/repro.py"
    assert files("r/repro") == before and files("r/repro-2").keys() == before.keys()
    assert run("check good.onnx --out r")[0] == 0 and not Path("r/repro-2").exists()


def test_a_new_fresh_export_makes_way_for_the_one_being_read(tmp_path):
    advice = Finding(
        severity=Severity.ERROR, kind=Kind.MISMATCH, culprit=Culprit.EXPORT, message="", next=f"{tmp_path}/fresh.onnx"
    )
    for text in ("old", "new"):
        with RunFolder(tmp_path, [tmp_path / "fresh.onnx"] if text == "new" else []) as folder:
            for name in ("fresh.onnx", "fresh.onnx.data"):
                (folder.staging / name).write_text(text)
            report = folder.finish(Report(verdict=Verdict.FAIL, findings=(advice,)))

    new = Path(report.findings[0].next)
    assert (new.read_text(), new.with_name("fresh.onnx.data").read_text()) == ("new", "new")
    assert (tmp_path / "fresh.onnx").read_text() == "old"


def test_a_link_in_the_run_folder_is_not_followed(run, project):
    shutil.move("r/repro", "kept")
    os.symlink("../kept", "r/repro")
    before = files("kept")

    assert run("check good.onnx --onnx lost.onnx --out r --no-cache")[0] == 1

    assert files("kept") == before and Path("r/repro").is_symlink()


def test_one_models_check_spares_what_another_reads(project):
    before = Path("r/model.onnx").read_bytes()
    Path("x.toml").write_text("[tool.xrt]\nmodels = [{ path = 'good.onnx', out = 'r' }, 'r/model.onnx']")

    report = xrt.check_many(config="x.toml", on="ort")

    assert [model.exit_code for model in report.models] == [2, 0]
    assert Path("r/model.onnx").read_bytes() == before


def test_reports_replace_their_own_earlier_selves(run):
    line = "check good.onnx --out r --json r/report.json --junit r/a.xml --html a.html --markdown a.md"

    assert [run(line)[0], run(line)[0], run(f"check good.onnx --json a.json --html {os.devnull}")[0]] == [0, 0, 0]
    assert run("check lost.onnx --json a.json")[0] == 0 and "lost" in Path("a.json").read_text()


@pytest.mark.parametrize(
    "line", ["check m --onnx heavy.onnx", "check m --stock", "export m", "replay old", "op Exp --on tf:graph"]
)
def test_nothing_is_written_behind_the_guards_back(run, released, project, monkeypatch, line):
    """Until a run is swapped in, the coordinator, the workers and their libraries write only to its staging folder."""
    import tensorflow as tf

    saved_function("m", lambda x: tf.tanh(x[:, :2]), x=[None, 3])
    before, finish, seen = files(project), RunFolder.finish, []

    def watched(folder, report):
        seen.append({name: data for name, data in files(project).items() if not name.startswith("r/.xrt-staging-")})
        report = finish(folder, report)
        seen.append(files(project))
        return report

    monkeypatch.setattr(RunFolder, "finish", watched)

    assert run(f"{line} --out r")[0] in (0, 1)

    assert seen[0] == before
    after = files(project)
    assert after.items() <= seen[1].items()
    assert files("r").keys() == {*json.loads(after["r/manifest.json"])["files"], "manifest.json"}


@pytest.fixture
def released(project):
    shutil.unpack_archive(ROOT / "tests/released/run.zip", "old")


def test_an_edited_export_in_a_released_folder_is_the_users(run, released):
    dense("old/model.onnx")

    assert "changed since" in run("check lost.onnx --out old")[1]


def test_the_users_files_in_a_released_folder_stay(run, released):
    os.mkdir("old/logs")
    Path("old/manifest.json").write_text(Path("old/manifest.json").read_text().replace('"repro"', '"repro", "logs"'))
    for name in ("logs/mine.log", "logs/tensorflow.log", "repro/notes.txt"):
        Path("old", name).write_text("text")

    assert run("check good.onnx --out old")[0] == 0

    assert os.listdir("old/repro") == ["notes.txt"]
    assert Path("old/logs/mine.log").exists() and not Path("old/logs/tensorflow.log").exists()


def test_export_keeps_the_checks_files_and_refreshes_the_configured_one(run):
    import tensorflow as tf

    saved_function("m", tf.tanh, x=[None, 3])
    os.mkdir("deploy")
    theirs = dense("deploy/m.onnx").read_bytes()
    Path("pyproject.toml").write_text("[[tool.xrt.models]]\npath = 'm'\nonnx = 'deploy/m.onnx'\nout = 'r'\non = 'ort'")
    made_by_check = {name: data for name, data in files("r").items() if name.startswith(("io", "record", "repro"))}

    code, said = run("export m")

    assert code == 0 and "r/replaced/1-m.onnx" in said
    assert made_by_check.items() <= files("r").items()
    assert Path("deploy/m.onnx").read_bytes() == Path("r/model.onnx").read_bytes() != theirs
    saved_function("m", tf.sin, x=[None, 3])
    assert [run("export m")[0], run("check m")[0]] == [0, 0]
    assert files("r/replaced") == {"1-m.onnx": theirs} and not Path("r/repro").exists()


def test_export_does_not_refresh_a_file_that_it_reads(run):
    Path("build.py").touch()
    Path("pyproject.toml").write_text("[[tool.xrt.models]]\npath = 'build.py:f'\nname = 'm'\nonnx = 'build.py'")

    assert "would change build.py" in run("export m")[1]


def test_tests_with_like_names_keep_their_own_folders(project):
    Path("test_m.py").write_text(
        "import pytest\n"
        "@pytest.mark.parametrize('n', [-1, 1, 'a', 'A', 'a' * 200 + 'x', 'b' + 'a' * 199 + 'x'])\n"
        "def test_it(xrt_assert, n): xrt_assert('good.onnx', on='ort')\n"
    )
    command = [sys.executable, "-m", "pytest", "-p", "xrt.pytest_plugin", "--xrt-out", "kept", "test_m.py"]
    env = {**os.environ, "PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

    subprocess.run(command, env=env, check=True, capture_output=True)

    assert len({name.lower() for name in os.listdir("kept")}) == 6


@pytest.mark.parametrize("external", [False, True])
def test_a_runtime_leaves_no_copy_beside_the_file_that_it_loads(project, external):
    from xrt.runtimes.tract import adapter

    model = onnx.load("good.onnx")
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("z", onnx.TensorProto.FLOAT, [1, 2]))
    onnx.save(model, "m.onnx", save_as_external_data=external, location="m.data", size_threshold=0)
    before = files(project)

    loaded = adapter.load(LoadRequest(str(project / "m.onnx"), inputs=("x",), outputs=("y",)))

    assert loaded.run({"x": np.ones((5, 3), np.float32)})["y"].shape == (5, 2)
    assert "value_info" in loaded.setup().detail and files(project) == before


def test_a_report_can_go_to_a_descriptor_that_is_a_file(run):
    with open("ci.log", "w") as log:
        print("earlier output", file=log, flush=True)

        assert run(f"check good.onnx --json /dev/fd/{log.fileno()}")[0] == 0
