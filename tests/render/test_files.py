import json
import shlex
from pathlib import Path

import pytest
from junitparser import JUnitXml
from markdown_it import MarkdownIt

from scripts import schema
from tests.conftest import ROOT
from tests.render.conftest import NAME, failing
from tests.usage.conftest import dense
from xrt import UsageError
from xrt.cli import output
from xrt.project import batch
from xrt.render import junit, markdown, view
from xrt.storage.guard import Guard


def test_junit_is_green_only_for_a_pass(mixed):
    xml = JUnitXml.fromstring(junit.render(mixed).encode())

    results = {(s.name, c.name): [type(result).__name__ for result in c.result] for s in xml for c in s}
    assert results == {
        (view.plain(NAME), "verdict"): ["Failure"],
        (view.plain(NAME), "tf:graph"): [],
        (view.plain(NAME), "ort"): ["Failure"],
        (view.plain(NAME), "tract"): ["Skipped"],
        ("fine", "verdict"): [],
        ("flat", "verdict"): ["Error"],
        ("torn", "verdict"): ["Error"],
    }
    assert (xml.tests, xml.failures, xml.errors) == (7, 2, 2)
    assert "a sigmoid restores agreement" in next(iter(next(iter(xml)))).result[0].text


def test_a_name_adds_no_structure_to_markdown():
    def tokens(name):
        blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(markdown.render(failing(name)))
        return [token for block in blocks for token in (block, *(block.children or ()))]

    assert [token.type for token in tokens(NAME)] == [token.type for token in tokens("out")]
    texts = [token.content for token in tokens(NAME) if token.type == "text"]
    assert view.plain(NAME) in [text.replace("\u2060", "") for text in texts]
    assert not any("@h" in text for text in texts)


def test_markdown_fits_a_comment():
    text = markdown.render(batch.merge([failing(f"model_{number}") for number in range(400)]))

    assert text.startswith("## xrt: FAIL") and "cut for length" in text and len(text) < 65_536


def test_the_published_schema_is_current():
    published = (ROOT / "docs/report.schema.json").read_text()

    assert published == schema.render(), "Run: python -m scripts.schema > docs/report.schema.json"


def test_a_report_with_infinities_fits_the_schema(mixed):
    jsonschema = pytest.importorskip("jsonschema")
    validator, report = jsonschema.Draft202012Validator(json.loads(schema.render())), json.loads(mixed.to_json())

    assert not list(validator.iter_errors(report))
    assert list(validator.iter_errors({**report, "verdict": "fine"}))


def test_the_command_writes_every_format_from_one_check(cli, tmp_path):
    reports = ["--junit", "-", "--html", "out/r.html", "--markdown", "r.md", "--diagnosis-time", "0"]

    done = cli("check", dense(tmp_path / "good.onnx"), "--onnx", dense(tmp_path / "lost.onnx", "Identity"), *reports)

    assert done.returncode == 1 and done.stderr.count("FAIL") == 1
    assert JUnitXml.fromstring(done.stdout.encode()).failures >= 2
    suite = next(iter(JUnitXml.fromstring(done.stdout.encode())))
    took = json.loads((tmp_path / "exports/good/report.json").read_text())["models"][0]["seconds"]
    assert suite.time == took and all(0 < case.time <= took for case in suite)
    assert (tmp_path / "r.md").read_text().startswith("## xrt: FAIL good")
    assert "<title>xrt: FAIL good" in (tmp_path / "out/r.html").read_text()


def test_two_reports_cannot_share_a_file(tmp_path):
    with pytest.raises(UsageError, match="--json and --html both name"):
        output.Outlet({"json": str(tmp_path / "r"), "html": str(tmp_path / "r")}, Guard())


@pytest.mark.parametrize("folder", ["my models/it's $HOME; x", "-c", "a long name " * 20])
def test_the_repro_line_can_be_pasted_into_a_shell(folder):
    report = failing("m")
    finding = report.findings[0].model_copy(update={"repro": "repro/repro.py"})
    model = report.models[0].model_copy(update={"folder": folder})
    screen = view.screen(report.model_copy(update={"findings": (finding,), "models": (model,)}))

    shown = next(line for line in screen.splitlines() if line.startswith("  repro")).removeprefix("  repro")
    for command in (shown, dict(view.details(finding, model))["repro"]):
        program, path = shlex.split(command)
        assert (program, Path(path)) == ("python", Path(folder, "repro/repro.py")) and not path.startswith("-")
