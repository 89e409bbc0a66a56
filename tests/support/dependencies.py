"""Which packages the plugin's source imports, and which ones pyproject.toml declares."""

import ast
import sys
import tomllib
from functools import cache
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import backend_plugin
from tests.support.tools import ROOT

PACKAGE = Path(backend_plugin.__file__).parent
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def source_files():
    """In a checkout, patches/ lies beside the package. In a wheel, it lies inside it."""
    return [*PACKAGE.rglob("*.py"), *ROOT.glob("patches/**/*.py")]


def names_in(requirements):
    """The distributions that these requirements install here, when no extra is asked for."""
    parsed = map(Requirement, requirements or ())
    return {
        canonicalize_name(each.name)
        for each in parsed
        if not each.marker or each.marker.evaluate({"extra": ""})
    }


def third_party_imports(files):
    """The top-level modules that these files import, apart from Python's own and ours."""
    modules = set()
    for path in files:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                modules.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module)
    top_level = {module.partition(".")[0] for module in modules}
    return top_level - sys.stdlib_module_names - {"backend_plugin"}


def providers_of(module):
    """The installed distributions that hold a top-level module."""
    return set(map(canonicalize_name, _providers().get(module, ())))


_providers = cache(metadata.packages_distributions)


def link_only(requirements, folder):
    """Fill `folder` with links to the plugin, to these requirements and to theirs.

    With it as PYTHONPATH, `python -S` can import nothing else but the standard library.
    """
    links, waiting, seen = {"backend_plugin": PACKAGE}, names_in(requirements), set()
    while waiting:
        seen.add(name := waiting.pop())
        distribution = metadata.distribution(name)
        waiting |= names_in(distribution.requires) - seen
        entries = {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}
        links.update({entry: distribution.locate_file(entry) for entry in entries})
    folder.mkdir()
    for entry, target in links.items():
        (folder / entry).symlink_to(target)
    return folder
