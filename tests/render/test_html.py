import html as entities
import json
import os
import re
import shutil
import subprocess

import pytest

from tests.conftest import EXAMPLES
from tests.render.conftest import NAME, failing
from xrt.render import html, view

# The page runs no script of its own, so an outer one frames it and measures what the browser laid out.
MEASURE = """<body><iframe style="width:%dpx;height:900px" srcdoc="%s" onload="measure(this.contentDocument)"></iframe>
<script>
function measure(page) {
  const all = selector => [...page.querySelectorAll(selector)];
  const boxes = selector => all(selector).map(each => each.getBoundingClientRect().toJSON());
  document.body.textContent = JSON.stringify({
    heading: page.querySelector("h1").textContent,
    foreign: all("script, img, link, iframe, [src]").length,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    targets: boxes(".targets tr:first-child th"),
    faulty: all(".faulty span").map(each => each.textContent),
    bars: boxes(".column i"), limit: boxes(".limit")[0],
    spans: boxes(".ranges .axis i"), allowed: boxes(".allowed")[0],
    meter: boxes(".meter, .meter i"),
    sides: boxes(".diagram figure"), marked: all(".marked .op").map(each => each.textContent),
  });
}
</script>"""


@pytest.fixture
def laid_out(tmp_path):
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if browser is None:
        pytest.skip("Chromium is not on PATH")

    def measure(report, width):
        page = tmp_path / "page.html"
        page.write_text('<meta charset="utf-8">' + MEASURE % (width, entities.escape(html.render(report))), "utf-8")
        command = [browser, "--headless", "--disable-background-networking", f"--user-data-dir={tmp_path / 'profile'}"]
        command += ["--no-sandbox"] if os.name == "posix" and os.geteuid() == 0 else []
        done = subprocess.run([*command, "--dump-dom", page.as_uri()], capture_output=True, timeout=120, check=True)
        return json.loads(entities.unescape(re.search(r"<body>(.*)</body>", done.stdout.decode(), re.S)[1]))

    return measure


def test_the_page_shows_who_is_wrong_and_where(laid_out):
    page = laid_out(failing("out"), 1200)

    assert (page["heading"], page["faulty"]) == ("FAIL out", ["out"])
    assert len(page["targets"]) == 4 and len({box["top"] for box in page["targets"]}) == 1
    assert [bar["top"] < page["limit"]["top"] for bar in page["bars"]] == [False, False, True, True]
    band = page["allowed"]
    assert [band["left"] <= span["left"] <= span["right"] <= band["right"] for span in page["spans"]] == [True, False]
    assert page["meter"][1]["width"] / page["meter"][0]["width"] == pytest.approx(3 / 4, abs=0.01)


def test_names_stay_text_and_a_batch_fits_a_phone(laid_out, mixed):
    page = laid_out(mixed, 380)

    assert page["heading"] == "ERROR 4 models: 1 pass, 1 fail, 1 inconclusive, 1 error."
    assert page["faulty"] == ["\n".join(map(view.plain, NAME.split("\n")))]
    assert (page["foreign"], page["overflow"]) == (0, 0)


def test_the_page_asks_for_nothing_from_outside(mixed):
    page = html.render(mixed)

    assert "default-src 'none'" in page
    assert not re.search(r"https?:|url\(|@import|<script", page)


def test_the_graph_around_a_fault_is_drawn_side_by_side_or_stacked(laid_out, check):
    report = check(EXAMPLES / "sigmoid_mlp", onnx=EXAMPLES / "sigmoid_mlp_broken.onnx", on="ort")

    wide, narrow = laid_out(report, 1200), laid_out(report, 380)

    assert wide["marked"] == ["Sigmoid"] and any(box.marked for box in report.findings[0].diagram.source)
    assert wide["sides"][0]["top"] == wide["sides"][1]["top"] and narrow["sides"][0]["top"] < narrow["sides"][1]["top"]
    assert narrow["overflow"] == 0 and narrow["allowed"]["width"] > 80
