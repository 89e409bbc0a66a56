"""`backend-plugin docs`, to which error messages send someone who has only the wheel."""

import re
from pathlib import Path

import pytest

import backend_plugin
from backend_plugin.cli.main import main
from tests.support.tools import ROOT

SOURCE = "\n".join(x.read_text() for x in Path(backend_plugin.__file__).parent.rglob("*.py"))


@pytest.mark.parametrize("name", ["models", "models.md", "docs/models.md#refused", "Models"])
def test_it_prints_a_page_by_its_name_or_a_link(capsys, name):
    assert main(["docs", name]) == 0
    assert capsys.readouterr().out == (ROOT / "docs/models.md").read_text()


def test_it_lists_the_pages(capsys):
    assert main(["docs"]) == 0
    assert re.search(r"(?m)^kv-cache +\w", capsys.readouterr().out)
    assert main(["docs", "../README"]) == 2
    assert "troubleshooting" in capsys.readouterr().err


def test_messages_name_only_pages_that_it_has():
    named = set(re.findall(r"`backend-plugin docs ([\w-]+)`", SOURCE))
    assert "models" in named
    assert [name for name in named if main(["docs", name])] == []


def test_the_troubleshooting_page_quotes_real_messages():
    # A message may be split over several string literals.
    source = re.sub(r'"\n\s*f?"', "", SOURCE)
    ours = (ROOT / "docs/troubleshooting.md").read_text().partition("## Messages from elsewhere")[0]
    quotes = re.findall(r"(?m)^\| `(.+?)` \|", ours)
    assert len(quotes) > 10
    assert [
        part for quote in quotes for part in quote.split("…") if part.strip() not in source
    ] == []
