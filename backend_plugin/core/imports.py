"""Imports a class by the dotted path that vLLM knows it by."""

from importlib import import_module
from typing import Any


def import_class(path: str) -> Any:
    """Unlike `pkgutil.resolve_name`, this lets the module's own import error through."""
    module, _, name = path.rpartition(".")
    return getattr(import_module(module), name)
