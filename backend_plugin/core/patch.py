"""A patch is a declaration. Only the registry, in host/, acts on it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from backend_plugin.core.gates import Gate


@dataclass(frozen=True)
class Replacement:
    target: str  # "module:function" or "module:Class.method"
    parameters: tuple[str, ...]  # the target's; any others stop start-up
    wrap: Callable[[Any], Any]  # from the original to its replacement


@dataclass(frozen=True)
class Patch:
    """Without replacements, it only selects among our own code paths: see `patch_is_active`."""

    name: str
    reason: str
    upstream: str  # a link to the change that caused it, or that ends it
    gate: Gate  # open where the patch applies
    # Open where vLLM no longer needs the patch. `backend-plugin drift` reports it.
    obsolete_when: Gate | None = None
    replacements: tuple[Replacement, ...] = ()
