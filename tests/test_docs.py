"""The docs' commands run as printed, and their links lead somewhere."""

import re

import pytest

from scripts import api_reference, tutorial
from tests.conftest import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def opening(screen):
    """Its first paragraph, without the numbers, which follow the processor."""
    return re.sub(r"[\d.e+-]*\d|\s+", "", screen.partition("\n\n")[0])


def test_the_tutorial(tmp_path):
    ran = []
    for command, said, done in tutorial.steps(tmp_path):
        assert done.returncode == said.startswith("FAIL"), (command, done.stdout, done.stderr)
        assert not said or opening(done.stdout) == opening(said), command
        ran.append(command)

    assert len(ran) >= 10


def test_the_readmes_examples(tmp_path):
    (tmp_path / "models").symlink_to(ROOT / "models")
    text = (ROOT / "README.md").read_text()
    (right,) = re.findall(r"^scripts/(xrt .*)", text, re.M)
    ((wrong, said),) = re.findall(r"^\$ scripts/(xrt .*)\n((?s:.*?))^```", text, re.M)

    passed, failed = (tutorial.run(command, tmp_path) for command in (right, wrong))

    assert (passed.returncode, failed.returncode) == (0, 1)
    assert re.sub(r"[\d.e+-]*\d|\s+", "", failed.stdout) == re.sub(r"[\d.e+-]*\d|\s+", "", said)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / file if file else page
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_api_reference_is_current():
    assert (ROOT / "docs" / "api.md").read_text() == api_reference.render(), "run python -m scripts.api_reference"


def test_a_failed_first_install_is_started_afresh(tmp_path):
    """The stand-in for Python makes an environment whose pip always fails."""
    (python := tmp_path / "python").write_text(
        '#!/bin/sh\n[ "$2" = pip ] && exit 1\n[ "$2" = venv ] && mkdir "$3/bin" && cp "$0" "$3/bin/python"\nexit 0\n'
    )
    python.chmod(0o755)
    command = f"XRT_VENV=env PYTHON={python} {ROOT}/scripts/xrt --version"

    first = tutorial.run(command, tmp_path)
    (tmp_path / "env" / "half-installed").touch()
    second = tutorial.run(command, tmp_path)

    assert (first.returncode, second.returncode) == (2, 2) and "did not install" in second.stderr
    assert not (tmp_path / "env" / "half-installed").exists()
