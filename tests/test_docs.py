"""The manual's code runs, and its links lead somewhere."""

import re
import sys
import types
from pathlib import Path

import pytest

from jaxmem._src.cost import cards

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_the_python_of_a_page_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.setitem(sys.modules, "page", module := types.ModuleType("page"))
    has_plugin = cards.compile_only_devices(cards.CARDS["h100"])
    parts = [
        each for each in blocks(page, "python") if has_plugin or "needs jaxmem[cuda]" not in each
    ]
    (file := tmp_path / "page.py").write_text("\n".join(parts))
    exec(compile(file.read_text(), file, "exec"), vars(module))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_the_files_in_commands_exist(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
    for path in re.findall(r"\b(?:examples|benchmarks|tests)/[\w/]+\.py", page.read_text()):
        assert (ROOT / path).exists(), path


def test_every_finding_has_a_section():
    sources = "".join(path.read_text() for path in (ROOT / "jaxmem").rglob("*.py"))
    documented = re.findall(r"^## (\S+)", (ROOT / "docs" / "findings.md").read_text(), re.MULTILINE)
    assert set(re.findall(r'Finding\(\s*"([a-z-]+)"', sources)) == set(documented)
