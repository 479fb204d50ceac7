"""Later releases may add to what was released, and take nothing away."""

import dataclasses
import json
import re
import shutil
from pathlib import Path

import jsonschema
import numpy as np
import pytest

import xrt
from tests.conftest import ROOT
from tests.released import trials
from tests.released.surface import surface
from xrt.project import config, selection

HERE = Path(__file__).parent
# An ellipsis stands for a value that depends on the generated cases, or for a runtime's own words.
FINDINGS = json.loads((HERE / "findings.json").read_text(encoding="utf-8"))


def test_every_name_argument_flag_field_and_value_is_still_there():
    assert set((HERE / "surface.txt").read_text().splitlines()) - surface() == set()


def test_options_are_frozen_and_can_be_replaced():
    options = dataclasses.replace(xrt.Options(on="ort", atol=1), seed=2)

    assert (options.on, options.seed, options.tolerance) == (("ort",), 2, (1, 0))
    with pytest.raises(dataclasses.FrozenInstanceError):
        options.seed = 3


@pytest.mark.parametrize("name", FINDINGS)
def test_a_rule_copied_from_a_released_report_still_matches(name, check, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, options = trials.TRIALS[name](Path())

    report = check(model, **options)

    assert report.verdict == FINDINGS[name]["verdict"]
    for then in FINDINGS[name]["findings"]:
        text = ".*".join(map(re.escape, then["message"].split("…")))
        now = [(f.severity, f.kind, f.culprit, list(f.targets)) for f in report.findings if re.search(text, f.message)]
        assert (then["severity"], then["kind"], then["culprit"], then["targets"]) in now, (then, report.findings)


@pytest.fixture
def run(tmp_path):
    """The run folder of the trial `tensorflow_source`, whose export has lost its sigmoid."""
    shutil.unpack_archive(HERE / "run.zip", tmp_path / "run")
    return tmp_path / "run"


def test_a_released_report_loads_and_fits_the_schema(run):
    text = (run / "report.json").read_text(encoding="utf-8")

    report = xrt.Report.model_validate_json(text)

    assert (report.exit_code, report.findings[0].culprit, report.findings[0].repro) == (1, "export", "repro/repro.py")
    jsonschema.validate(json.loads(text), json.loads((ROOT / "docs" / "report.schema.json").read_text()))


def test_a_released_run_replays(run, cli, tmp_path):
    failed = cli("replay", run, "--json", "-", "--diagnosis-time", 0)
    mended = cli("replay", run, "--onnx", trials.mlp(tmp_path / "mended.onnx"))

    assert (failed.returncode, mended.returncode) == (1, 0), failed.stderr + mended.stderr
    assert {"mismatch", "invariant"} <= {finding["kind"] for finding in json.loads(failed.stdout)["findings"]}


def test_a_released_run_is_replaced_by_a_new_one(run, check, tmp_path):
    (run / "notes.txt").write_text("mine")

    report = check(trials.mlp(tmp_path / "m.onnx"), out=run)

    assert report.verdict == json.loads((run / "report.json").read_text())["verdict"] == "pass"
    assert not (run / "repro").exists() and not (run / "fresh.onnx").exists()
    assert (run / "notes.txt").read_text() == "mine"


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(HERE / "project.toml", "pyproject.toml")
    trials.lost_op(tmp_path)
    trials.tract_refusal(tmp_path)
    np.save("rows.npy", np.float32([[1, -1, 0.5, 0], [-0.3, 0.8, -1, 0.2]]))
    return tmp_path


def test_a_released_configuration_gives_the_same_options(project):
    logits, refused, tower = (job.options for job in selection.plan([], {}, config.load()))

    assert (logits.strict, logits.no_cache, logits.opset, logits.seed) == (True, True, 17, 3)
    assert (logits.timeout, logits.diagnosis_time, logits.tolerance) == (90, 30.5, (1e-4, 0))
    assert (logits.onnx, list(logits.inputs), logits.only_inputs) == ("export.onnx", ["x=rows.npy"], True)
    assert (logits.shape, logits.expect, logits.map) == ({"x": (2, 4)}, {"y": (0, np.inf)}, {"y": "y"})
    assert (logits.range, refused.range) == ({"x": (-1, 1)}, {"x": (0, 2)})
    assert (Path(logits.out), Path(refused.out), list(refused.on)) == (Path("own"), Path("runs/m"), ["ort", "tract"])
    assert (tower.signature, tower.stock, tower.python) == ("serving_default", True, "python3")
    assert (list(tower.from_), list(tower.to), tower.state) == (["hidden"], ["logits", "next"], {"next": "hidden"})
    assert tower.value == {"scale": [0.6, 0.7], "word": ["a,b"]}
    assert list(tower.accepted) == [{"kind": "precision", "layer": "head", "reason": "Known."}]


def test_a_released_configuration_still_accepts_its_findings(project, cli):
    done = cli("check", "logits", "m")

    assert done.returncode == 0, done.stdout + done.stderr
    findings = json.loads(Path("reports/xrt.json").read_text())["findings"]
    reasons = {"The server applies it.", "They are logits.", "Served by onnxruntime only."}
    assert {finding["accepted"] for finding in findings} - {None} == reasons
    assert {file.suffix for file in Path("reports").iterdir()} == {".json", ".xml", ".html", ".md"}
