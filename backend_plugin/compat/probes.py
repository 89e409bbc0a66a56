"""Asks the installed vLLM what it has, where releases differ.

A path is "module" or "module:Outer.inner". Pass paths as literals: `backend-plugin drift` reads
them from our source.
"""

import importlib
import inspect
from collections.abc import Callable
from typing import Any

from backend_plugin.core.errors import PluginError

_MISSING = object()


def find_symbol(*paths: str) -> Any:
    """The first of `paths` that exists."""
    for path in paths:
        if (found := _look_up(path)) is not _MISSING:
            return found
    raise PluginError(
        f"This vLLM has no {' or '.join(paths)}. Install a supported release, "
        "or run `backend-plugin drift` to see all that moved."
    )


def has_symbol(path: str) -> bool:
    """Whether a module, attribute or dataclass field exists."""
    return _look_up(path) is not _MISSING


def has_parameter(path: str, name: str) -> bool:
    found = _look_up(path)
    return found is not _MISSING and name in inspect.signature(found).parameters


def call_with_accepted(function: Callable[..., Any], **arguments: Any) -> Any:
    """Call `function` with those of `arguments` that it takes."""
    accepted = inspect.signature(function).parameters
    return function(**{name: value for name, value in arguments.items() if name in accepted})


def _look_up(path: str) -> Any:
    module, _, attributes = path.partition(":")
    try:
        found = importlib.import_module(module)
    except ModuleNotFoundError as error:
        # A module that exists, but lacks a dependency of its own, is broken and not absent.
        if error.name is None or not f"{module}.".startswith(f"{error.name}."):
            raise
        return _MISSING
    for name in filter(None, attributes.split(".")):
        fields = getattr(found, "__dataclass_fields__", {})
        found = getattr(found, name, fields.get(name, _MISSING))
        if found is _MISSING:
            break
    return found
