"""A package's Python files, on disk or in a wheel, read and parsed on demand."""

import ast
import importlib
import os
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from backend_plugin.core.errors import PluginError

_WHAT_TO_GIVE = "Give a vLLM wheel, the vllm package's directory, or the directory that holds it."
_READ_ERRORS = (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)
_METADATA = re.compile(r"vllm-[^/]+\.dist-info/METADATA")
_METADATA_VERSION = re.compile(rb"^Version: *(\S+)", re.MULTILINE)
_BUILT_VERSION = re.compile(rb"""^__version__\b.*= *['"]([^'"]+)""", re.MULTILINE)


@dataclass(frozen=True)
class SourceFile:
    path: str  # as shown to the user
    read: Callable[[], bytes]

    def content(self) -> bytes:
        try:
            return self.read()
        except _READ_ERRORS as error:
            raise PluginError(f"Cannot read {self.path}: {error}. Fetch a fresh copy.") from None


class Sources:
    def __init__(self, files: dict[str, SourceFile]) -> None:
        """`files` is keyed by import path, such as "vllm/config/__init__.py"."""
        self.files = {_module_name(path): file for path, file in sorted(files.items())}
        self.packages = {os.path.dirname(path).replace("/", ".") for path in files}
        for package in list(self.packages):
            while package := package.rpartition(".")[0]:
                self.packages.add(package)
        self._texts: dict[str, bytes] = {}
        self._trees: dict[str, ast.Module] = {}

    def __contains__(self, module: str) -> bool:
        return module in self.files or module in self.packages

    def text(self, module: str) -> bytes:
        if module not in self._texts:
            self._texts[module] = self.files[module].content() if module in self.files else b""
        return self._texts[module]

    def tree(self, module: str) -> ast.Module:
        if module not in self._trees:
            try:
                with warnings.catch_warnings(action="ignore"):
                    self._trees[module] = ast.parse(self.text(module))
            except (SyntaxError, ValueError, RecursionError) as error:
                raise PluginError(
                    f"Cannot parse {self.files[module].path}: {error}. If it is meant for a newer "
                    "Python, run this command on that one."
                ) from None
        return self._trees[module]

    def search(self, word: str, pattern: str, near: str = "") -> Iterator[str]:
        """The modules that match `pattern`, where WORD stands for `word`; those `near` first."""
        needle = word.encode()
        regex = re.compile(pattern.replace("WORD", re.escape(word)).encode(), re.MULTILINE)
        package = near.rpartition(".")[0]
        for module in sorted(self.files, key=lambda name: not name.startswith(package)):
            text = self.text(module)
            if needle in text and regex.search(text):
                yield module

    def imported_module(self, importer: str, statement: ast.ImportFrom) -> str:
        if not statement.level:
            return statement.module or ""
        parts = importer.split(".")
        package = parts[: len(parts) - statement.level + (importer in self.packages)]
        return ".".join([*package, *filter(None, [statement.module])])


def files_under(directory: Path, import_path: str, shown_as: str = "") -> dict[str, SourceFile]:
    files = {}
    for folder, subfolders, names in os.walk(directory, followlinks=True):
        subfolders[:] = [name for name in subfolders if name.isidentifier()]
        inner = folder.removeprefix(str(directory))
        for name in filter(lambda name: name.endswith(".py"), names):
            shown = f"{shown_as or import_path}{inner}/{name}"
            files[f"{import_path}{inner}/{name}"] = SourceFile(shown, Path(folder, name).read_bytes)
    return files


def plugin_sources() -> Sources:
    package = Path(__file__).parents[2]
    # In a checkout, patches/ lies outside the package.
    patches = Path(importlib.import_module("backend_plugin.patches").__path__[0])
    files = files_under(package, "backend_plugin")
    files |= files_under(patches, "backend_plugin/patches", shown_as="patches")
    return Sources(files)


@contextmanager
def open_candidate(path: Path) -> Iterator[tuple[Sources, str | None]]:
    """A copy of vLLM, and the version that it states."""
    if path.is_dir():
        package = path / "vllm" if (path / "vllm" / "__init__.py").is_file() else path
        # Walking a directory that is not a package could take long, and would find nothing.
        files = files_under(package, "vllm") if (package / "__init__.py").is_file() else {}
        found = sorted(package.resolve().parent.glob("vllm-*.dist-info/METADATA"))
        yield _candidate(path, files, (SourceFile(str(file), file.read_bytes) for file in found))
        return
    if not path.exists():
        raise PluginError(f"{path} does not exist. {_WHAT_TO_GIVE}")
    try:
        wheel = zipfile.ZipFile(path)
    except _READ_ERRORS as error:
        raise PluginError(f"{path} is not a readable wheel: {error}. {_WHAT_TO_GIVE}") from None
    with wheel:
        members = {name: SourceFile(name, partial(wheel.read, name)) for name in wheel.namelist()}
        files = {name: file for name, file in members.items() if re.fullmatch(r"vllm/.*\.py", name)}
        yield _candidate(path, files, (members[name] for name in filter(_METADATA.match, members)))


def _candidate(
    path: Path, files: dict[str, SourceFile], metadata: Iterable[SourceFile]
) -> tuple[Sources, str | None]:
    sources = Sources(files)
    # Either module identifies vLLM. If the other is gone, that is drift and not bad input.
    if not any(name in sources for name in ("vllm.sampling_params", "vllm.model_executor")):
        raise PluginError(f"{path} holds no vLLM. {_WHAT_TO_GIVE}")
    matches = [_BUILT_VERSION.search(sources.text("vllm._version"))]
    matches += [_METADATA_VERSION.search(file.content()) for file in metadata]
    return sources, next((match[1].decode(errors="replace") for match in matches if match), None)


def _module_name(path: str) -> str:
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
