"""Every relative link in the docs, and every page that the source names, leads somewhere."""

import re
from collections import Counter
from importlib.util import find_spec
from os.path import relpath
from pathlib import Path

import pytest

from tests.support.dependencies import source_files
from tests.support.tools import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
# A wheel is tested from a copy of the repository that lacks these folders.
IN_THE_PACKAGE = {
    "backend_plugin": Path(find_spec("backend_plugin").origin).parent,
    "patches": Path(find_spec("backend_plugin.patches").origin).parent,
}
OTHER_FILES = (
    "Makefile",
    "*.toml",
    "*.py",
    "CMakeLists.txt",
    ".ci/*",
    ".github/**/*.yml",
    "benchmarks/**/*.py",
    "csrc/**/*.*",
    "examples/**/*.py",
    "scripts/*.py",
    "tests/**/*.py",
    "*/*.mk",
    "tests/*/*.mk",
)


def without_code_blocks(page):
    return re.sub(r"(?ms)^ *```.*?^ *```$", "", page.read_text())


def anchors_of(page):
    """As GitHub makes them from the headings. It numbers those that repeat."""
    seen = Counter()
    for heading in re.findall(r"(?m)^#+ +(.*?) *$", without_code_blocks(page)):
        text = re.sub(r"\]\(.*?\)", "", heading)
        anchor = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
        yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
        seen[anchor] += 1


def relative_links_in(page):
    prose = re.sub(r"`[^`\n]*`", "", without_code_blocks(page))
    inline = re.findall(r"\]\(([^)\s]+)", prose)
    defined = re.findall(r"(?m)^\[[^\]]+\]: +(\S+)", prose)
    return [link for link in inline + defined if not re.match(r"\w+:", link)]


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    top, *rest = Path(relpath(target, ROOT)).parts
    if top in IN_THE_PACKAGE:
        target = Path(IN_THE_PACKAGE[top], *rest)
    return target.exists() and (not anchor or anchor in anchors_of(target))


def broken_links_in(page):
    return [link for link in relative_links_in(page) if not resolves(link, page)]


def test_broken_links_are_told_from_sound_ones(tmp_path):
    (tmp_path / "other.md").write_text(
        "# The `cpu` device's ops\n## Use\n## Use\n```\n# Code\n```\n"
    )
    (page := tmp_path / "page.md").write_text(
        "# Top\n[a](#top) [b](other.md#the-cpu-devices-ops) [c](other.md#use-1) `f[0](x)`\n"
        "[d](https://example.invalid/x) [`e`](#bottom) ![f](gone.svg) [g\nh](other.md#code)\n"
        "[i]: gone.md\n"
    )
    assert broken_links_in(page) == ["#bottom", "gone.svg", "other.md#code", "gone.md"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_relative_link_resolves(page):
    assert not (broken := broken_links_in(page)), f"{page.name} has broken links: {broken}"


def test_the_readme_links_to_every_page():
    readme, *others = PAGES
    linked = {ROOT / link for link in relative_links_in(readme)}
    assert [page.name for page in others if page not in linked] == []


def test_each_page_that_the_source_names_exists():
    files = {*source_files(), *(path for pattern in OTHER_FILES for path in ROOT.glob(pattern))}
    named = {
        (str(path), link)
        for path in files
        for link in re.findall(r"(?<![\w/])docs/[\w/-]+\.md(?:#[\w-]+)?", path.read_text())
    }
    assert named
    assert sorted(each for each in named if not resolves(each[1], ROOT / "README.md")) == []
