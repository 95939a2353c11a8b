import dataclasses
import html.parser
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import f32, rollout

import jaxmem

NASTY = "<script>alert(1)</script>[bold red]&amp;"
BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "chrome"])), None)


@pytest.fixture(scope="module")
def report():
    return jaxmem.inspect(rollout, (f32(2**20),), budget="1GiB")


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def test_the_page_holds_the_report_and_needs_nothing_else(report):
    page = Page(report.to_html())
    for words in "peak 3.1 GiB", "budget 1.0 GiB", "backward pass", "lax.fori_loop(0, steps":
        assert words in page.text
    assert all(option.summary in page.text for option in report.options)
    assert report.options[0].how in page.text
    assert {"details", "svg"} <= {tag for tag, _ in page.tags} - {"script"}
    assert not re.search(r"<script|https?:|url\(|@import|src=", report.to_html())


def test_the_course_reaches_the_peak_and_fills_on_the_way_there(report):
    assert max(moment.bytes for moment in report.timeline) == report.peak_bytes
    forward = [moment.filled_bytes for moment in report.timeline if not moment.is_backward]
    assert forward[0] < 0.01 * report.peak_bytes < 0.98 * report.peak_bytes < max(forward)
    assert report.timeline[-1].is_backward


def test_a_notebook_can_hold_several(report):
    tags = Page(report._repr_html_()).tags
    assert not [tag for tag, attributes in tags if tag in ("html", "body") or "id" in attributes]


def test_names_and_source_stay_text(report, tmp_path):
    file = tmp_path / "<b>[red].py"
    file.write_text(NASTY)
    stack = (report.holders[0].stack[0]._replace(file=str(file), line=1),)
    holder = dataclasses.replace(report.holders[0], site=NASTY, stack=stack, parts=())
    nasty = dataclasses.replace(report, name=NASTY, holders=(holder,))
    page = Page(nasty.to_html())
    assert "script" not in [tag for tag, _ in page.tags]
    assert page.text.count(NASTY) == 4  # in the title too
    assert ("<b>[red].py" in page.text, "<b>[red].py" in str(nasty)) == (True, True)
    assert str(nasty).count("&amp;") == 3


def test_every_kind_of_report_has_a_page():
    stored = json.loads((Path(__file__).parents[1] / "data" / "report_schema_1.json").read_text())
    bare = [jaxmem.Report("bare", kind) for kind in ("gradient", "watch", "mcmc")]
    for report in *map(jaxmem.Report.from_dict, stored["reports"]), *bare:
        assert report.name in Page(report.to_html()).text


PROBE = """<script>
const card = document.querySelector(".jaxmem"), box = element => element.getBoundingClientRect();
const outside = [...card.querySelectorAll("*")].filter(e => box(e).right > box(card).right + 1);
document.title = JSON.stringify([getComputedStyle(card).backgroundColor, outside.length]);
</script>"""


@pytest.mark.skipif(not (BROWSER or os.environ.get("JAXMEM_TEST_PAGE")), reason="needs Chromium")
@pytest.mark.parametrize(("scheme", "paper"), [(1, "rgb(255, 255, 255)"), (0, "rgb(23, 27, 34)")])
def test_in_a_narrow_browser_nothing_sticks_out_in_light_or_dark(report, tmp_path, scheme, paper):
    (page := tmp_path / "page.html").write_text(report.to_html() + PROBE, encoding="utf-8")
    flags = ["--headless", "--disable-background-networking", "--dump-dom"]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    flags += [f"--user-data-dir={tmp_path}", f"--blink-settings=preferredColorScheme={scheme}"]
    command = [BROWSER, *flags, "--window-size=500,900", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout
    assert json.loads(re.search("<title>(.*?)</title>", dom)[1]) == [paper, 0]
