"""The one registry that applies patches."""

import importlib
import inspect
import pkgutil
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from functools import wraps
from typing import Any

from backend_plugin.compat.probes import find_symbol
from backend_plugin.compat.versions import INSTALLED
from backend_plugin.core.errors import PluginError
from backend_plugin.core.gates import Facts
from backend_plugin.core.patch import Patch, Replacement


class Status(StrEnum):
    APPLIED = "applied"
    NOT_NEEDED = "not needed"
    FAILED = "failed"


@dataclass(frozen=True)
class Outcome:
    patch: Patch
    status: Status
    error: str | None = None


@dataclass(frozen=True)
class _Swap:
    owner: Any  # a module or a class
    name: str
    original: Any
    replacement: Any

    def reversed(self) -> "_Swap":
        return _Swap(self.owner, self.name, self.replacement, self.original)

    def perform(self) -> None:
        setattr(self.owner, self.name, self.replacement)
        if not inspect.ismodule(self.owner):
            return
        # `from module import function` made copies of the name.
        packages = (self.owner.__name__.partition(".")[0], __name__.partition(".")[0])
        for module_name, module in list(sys.modules.items()):
            if module_name.partition(".")[0] in packages and module is not None:
                names = vars(module)
                for name in [name for name, value in names.items() if value is self.original]:
                    names[name] = self.replacement


def declared_patches() -> list[Patch]:
    """The PATCH of each module in patches/."""
    package = importlib.import_module("backend_plugin.patches")
    modules = pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    return [importlib.import_module(module.name).PATCH for module in modules]


class PatchRegistry:
    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._swaps: list[_Swap] = []
        self.outcomes: dict[str, Outcome] = {}

    def apply(self, patches: Iterable[Patch]) -> None:
        """Apply each patch whose gate is open, once, wholly or not at all."""
        for patch in patches:
            if patch.name not in self.outcomes:
                self.outcomes[patch.name] = self._try(patch)
        failures = [
            f"The patch {name} cannot be applied: {outcome.error}"
            for name, outcome in self.outcomes.items()
            if outcome.status is Status.FAILED
        ]
        if failures:
            raise PluginError("\n".join(failures))

    def revert(self) -> None:
        while self._swaps:
            self._swaps.pop().reversed().perform()
        self.outcomes.clear()

    def _try(self, patch: Patch) -> Outcome:
        try:
            if not patch.gate.is_open(self._facts):
                return Outcome(patch, Status.NOT_NEEDED)
            swaps = [_prepare(replacement) for replacement in patch.replacements]
        except PluginError as error:
            return Outcome(patch, Status.FAILED, str(error))
        for swap in swaps:
            swap.perform()
        self._swaps += swaps
        return Outcome(patch, Status.APPLIED)


def _prepare(replacement: Replacement) -> _Swap:
    original = find_symbol(replacement.target)
    parameters = tuple(inspect.signature(original).parameters)
    if not replacement.fits(parameters):
        raise PluginError(
            f"{replacement.target} takes ({', '.join(parameters)}), not "
            f"({', '.join(replacement.parameters)}). Install a supported vLLM release."
        )
    module, _, qualified_name = replacement.target.partition(":")
    outer, _, name = qualified_name.rpartition(".")
    owner = find_symbol(f"{module}:{outer}")
    return _Swap(owner, name, original, wraps(original)(replacement.wrap(original)))


REGISTRY = PatchRegistry(INSTALLED)


def patch_is_active(name: str) -> bool:
    """For code of ours that a patch's gate selects."""
    return REGISTRY.outcomes[name].status is Status.APPLIED
