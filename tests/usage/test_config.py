import dataclasses
import json
from pathlib import Path

import pytest
import typer

import xrt
from scripts import keywords
from tests.conftest import ROOT
from xrt.cli.main import app
from xrt.core.errors import UsageError
from xrt.core.options import FLAGS, spelling
from xrt.project import config
from xrt.project import selection as planning

TWO_MODELS = """
[tool.xrt]
version = 1
on = ["ort"]
seed = 1
range = { x = [0, 1], z = "-1:1" }

[[tool.xrt.models]]
path = "good.onnx"

[[tool.xrt.models]]
path = "good.onnx"
name = "stale"
onnx = "lost.onnx"
seed = 2
range = ["x=0:2"]
"""


def planned(text, *models, **flags):
    Path("pyproject.toml").write_text(text)
    return planning.plan(models, flags, config.load())


def test_flags_win_over_a_model_and_a_model_over_the_project(project):
    good, stale = planned(TWO_MODELS)
    (flagged,) = planned(TWO_MODELS, "stale", seed=0, on=["tract"], range={"z": (3, 4)})

    assert (good.options.seed, good.options.range) == (1, {"x": (0, 1), "z": (-1, 1)})
    assert (stale.options.seed, stale.options.range) == (2, {"x": (0, 2), "z": (-1, 1)})
    assert (flagged.options.seed, flagged.options.on) == (0, ["tract"])
    assert flagged.options.range == {"x": (0, 2), "z": (3, 4)}


def test_paths_are_relative_to_the_file_from_any_folder(project, monkeypatch):
    (project / "pyproject.toml").write_text('[tool.xrt]\nmodels = ["*.onnx"]\ninputs = ["x=rows.csv"]')
    (project / "sub").mkdir()
    monkeypatch.chdir(project / "sub")

    jobs = planning.plan([], {}, config.load())

    assert [Path(job.model) for job in jobs] == [Path("../good.onnx"), Path("../lost.onnx")]
    assert (jobs[0].options.inputs, jobs[0].options.out) == (["x=../rows.csv"], Path("../exports/good"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_read(project, encoding):
    (project / "pyproject.toml").write_bytes(TWO_MODELS.replace("\n", "\r\n").encode(encoding))

    assert [entry.name for entry in config.load().models] == [None, "stale"]


MODEL = '[[tool.xrt.models]]\npath = "good.onnx"\n'


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[tool.xrt]\nstrikt = true", "unknown key strikt. Did you mean strict?"),
        (MODEL + "onxx = 'a'", "model 1 has the unknown key onxx. Did you mean onnx?"),
        ("[[tool.xrt.models]]\nname = 'a'", "model 1 gives no path. Give each model its path"),
        ("[tool.xrt]\nonnx = 'a'", "under [[tool.xrt.models]]"),
        ("[tool.xrt]\nmodels = [3]", "model 1 is no table"),
        ("[tool.xrt]\nno_cache = true\nno-cache = false", "has no-cache twice"),
        ("[tool.xrt]\natol = '1'", "atol is '1'. Give a number"),
        (MODEL + "name = '../a'", "cannot name its run folder"),
        (MODEL + "range = { a.b = [0, 1] }", "has dots in quotation marks"),
        (MODEL + "accept = [{ cod = 'a', reason = 'known' }]", "unknown key cod. Did you mean code?"),
        (MODEL + "accept = [{ code = 'a', targets = 'ort', reason = 'known' }]", "Give a list"),
        (MODEL + "accept = [{ code = 'a', reason = ' ' }]", "Give text"),
        (MODEL + "jobs = 2", "move it to [tool.xrt]"),
        ("[tool.xrt]\nstrict = 'false'", "Give true or false"),
        ("[tool.xrt]\nseed = true", "Give a whole number"),
        ("[tool.xrt]\nstrict = True", "Write true or false"),
        ("[tool.xrt]\nversion = 2\nnew = 1", "is version 2"),
        ("[tool.XRT]\nseed = 1", "Spell it [tool.xrt]"),
        ('[tool.xrt]\nmodels = ["models\\new.onnx"]', "Write paths with /"),
        ("[tool.xrt]\nseed = 1", "lists no models"),
        (MODEL + "shape = { x = [0] }", "cannot be read"),
        (MODEL + "on = ['trakt']", "Did you mean tract?"),
        (MODEL + "out = 'a'\n" + MODEL + "out = 'a'", "share the run folder"),
        (MODEL + "accept = [{ kind = 'crash', op = 'Gather' }]", "gives no reason"),
        (MODEL + "accept = [{ kind = 'mismatch', reason = 'known' }]", "would hide new faults"),
        (MODEL + "accept = [{ kind = 'crashed', op = 'Gather', reason = 'known' }]", "unknown kind crashed"),
    ],
)
def test_a_slip_is_an_error_that_names_its_cause(project, text, cause):
    with pytest.raises(UsageError) as caught:
        planned(text)

    assert cause in str(caught.value)


def test_a_broken_file_without_the_section_is_left_alone(project):
    assert planned('[project\ndependencies = ["xrt"]', "good.onnx")[0].options.seed == 0


def test_the_apis_keywords_are_those_of_the_options():
    assert keywords.PATH.read_text() == keywords.render(), "Run: python -m scripts.keywords"
    assert set(xrt.CheckOptions.__annotations__) == {field.name for field in dataclasses.fields(xrt.Options)}


@pytest.mark.parametrize("name", FLAGS)
def test_every_option_is_a_documented_flag_and_key(project, name):
    flags = {flag for each in typer.main.get_command(app).commands["check"].params for flag in each.opts}

    with pytest.raises(UsageError, match=f"model 1 {spelling(name)} is datetime"):
        planned(f"{MODEL}{spelling(name)} = 2020-01-01")

    assert f"--{spelling(name)}" in flags
    assert f"`{spelling(name)}`" in (ROOT / "docs" / "configuration.md").read_text()
    assert f"`--{spelling(name)}" in (ROOT / "docs" / "commands.md").read_text()


def test_a_bare_check_checks_the_project_and_writes_its_reports(project, cli):
    (project / "pyproject.toml").write_text(
        TWO_MODELS.replace(', z = "-1:1" }', '}\njson = "reports/all.json"\ndiagnosis-time = 0')
    )

    done = cli("check")

    report = json.loads((project / "reports/all.json").read_text())
    assert done.returncode == 1, done.stderr
    assert [(model["name"], model["verdict"]) for model in report["models"]] == [("good", "pass"), ("stale", "fail")]


def test_a_flag_turns_off_what_the_configuration_turns_on(project, cli):
    stale = "accept = [{ kind = 'crash', targets = ['ort'], reason = 'old' }]"
    (project / "pyproject.toml").write_text(f"[tool.xrt]\nstrict = true\non = 'ort'\n{MODEL}{stale}")

    done = cli("check", "--no-strict")

    assert planning.plan([], {}, config.load())[0].options.strict
    assert done.returncode == 0 and "no longer occurs" in done.stdout
