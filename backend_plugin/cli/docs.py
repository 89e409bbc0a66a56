"""Print a page of the manual, or list the pages."""

import argparse
from pathlib import Path

from backend_plugin.core.errors import PluginError

_PACKAGE = Path(__file__).parents[1]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("page", nargs="?", help="such as troubleshooting; without it, a list")


def run(arguments: argparse.Namespace) -> int:
    # A wheel has the manual inside the package, and a checkout has it beside the package.
    folder = _PACKAGE / "docs" if (_PACKAGE / "docs").is_dir() else _PACKAGE.parent / "docs"
    pages = {path.stem: path for path in sorted(folder.glob("*.md"))}
    if arguments.page is None:
        for name, path in pages.items():
            title = path.read_text(encoding="utf-8").partition("\n")[0]
            print(f"{name:24} {title.removeprefix('# ')}")
        return 0
    # Pages link to each other as name.md, perhaps with a heading after it.
    name = Path(arguments.page.partition("#")[0]).stem.lower()
    if name not in pages:
        raise PluginError(f"There is no page {arguments.page}. The pages are: {', '.join(pages)}.")
    print(pages[name].read_text(encoding="utf-8"), end="")
    return 0
