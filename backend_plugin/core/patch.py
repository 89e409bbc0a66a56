"""A patch is a declaration. Only the registry, in host/, acts on it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from backend_plugin.core.gates import Gate


@dataclass(frozen=True)
class Replacement:
    target: str  # "module:function" or "module:Class.method"
    # The target's; any others stop start-up. A last "*" stands for any that are only passed on.
    parameters: tuple[str, ...]
    wrap: Callable[[Any], Any]  # from the original to its replacement

    def fits(self, parameters: tuple[str, ...]) -> bool:
        if self.parameters[-1:] == ("*",):
            return parameters[: len(self.parameters) - 1] == self.parameters[:-1]
        return parameters == self.parameters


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
