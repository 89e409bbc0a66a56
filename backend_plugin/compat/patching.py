"""The registry, which applies the patches and remembers which named gates are open."""

import importlib
import inspect
import pkgutil
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum
from functools import cache, partial, wraps

from backend_plugin.compat.probes import find_symbol
from backend_plugin.compat.versions import INSTALLED
from backend_plugin.core.errors import PluginError
from backend_plugin.core.gates import Facts, NamedGate
from backend_plugin.core.patch import EntryReplacement, Patch, Replacement

_WAY_OUT = "Install a supported vLLM release."


class Status(StrEnum):
    APPLIED = "applied"
    NOT_NEEDED = "not needed"
    FAILED = "failed"


@dataclass(frozen=True)
class Outcome:
    """A named gate counts as applied where it is open."""

    declaration: Patch | NamedGate
    status: Status
    error: str | None = None


@dataclass(frozen=True)
class _Swap:
    store: Callable[[object], None]  # puts a value in the target's place
    original: object
    replacement: object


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

    def apply(self, declarations: Iterable[Patch | NamedGate]) -> None:
        """Test each gate once. A patch whose gate is open is applied wholly or not at all."""
        for declaration in declarations:
            if declaration.name not in self.outcomes:
                self.outcomes[declaration.name] = self._try(declaration)
        failures = [
            f"The patch {name} cannot be applied: {outcome.error}"
            if isinstance(outcome.declaration, Patch)
            else f"The gate {name} cannot be tested: {outcome.error}"
            for name, outcome in self.outcomes.items()
            if outcome.status is Status.FAILED
        ]
        if failures:
            raise PluginError("\n".join(failures))

    def revert(self) -> None:
        while self._swaps:
            swap = self._swaps.pop()
            swap.store(swap.original)
        self.outcomes.clear()

    def _try(self, declaration: Patch | NamedGate) -> Outcome:
        swaps: list[_Swap] = []
        try:
            if not declaration.gate.is_open(self._facts):
                return Outcome(declaration, Status.NOT_NEEDED)
            if isinstance(declaration, Patch):
                swaps += map(_prepare_function, declaration.replacements)
                swaps += map(_prepare_entry, declaration.entries)
        except PluginError as error:
            return Outcome(declaration, Status.FAILED, str(error))
        for swap in swaps:
            swap.store(swap.replacement)
        self._swaps += swaps
        return Outcome(declaration, Status.APPLIED)


def _prepare_function(replacement: Replacement) -> _Swap:
    original = find_symbol(replacement.target)
    parameters = tuple(inspect.signature(original).parameters)
    if not replacement.fits(parameters):
        raise PluginError(
            f"{replacement.target} takes ({', '.join(parameters)}), not "
            f"({', '.join(replacement.parameters)}). {_WAY_OUT}"
        )
    module, _, qualified_name = replacement.target.partition(":")
    outer, _, name = qualified_name.rpartition(".")
    store = partial(_store_function, find_symbol(f"{module}:{outer}"), name)
    return _Swap(store, original, wraps(original)(replacement.wrap(original)))


def _store_function(owner: object, name: str, function: object) -> None:
    previous = getattr(owner, name)
    setattr(owner, name, function)
    if not inspect.ismodule(owner):
        return
    # Modules that ran `from module import function` have a name of their own for the function.
    packages = (owner.__name__.partition(".")[0], __name__.partition(".")[0])
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] in packages and module is not None:
            names = vars(module)
            for alias in [alias for alias, value in names.items() if value is previous]:
                names[alias] = function


def _prepare_entry(entry: EntryReplacement) -> _Swap:
    table = find_symbol(entry.table)
    if entry.key not in table:
        raise PluginError(f"{entry.table} has no entry {entry.key!r}. {_WAY_OUT}")
    original = table[entry.key]
    return _Swap(partial(table.__setitem__, entry.key), original, entry.wrap(original))


REGISTRY = PatchRegistry(INSTALLED)


def patch_is_active(name: str) -> bool:
    """Whether the patch is applied. Device packages also ask this about named gates."""
    return REGISTRY.outcomes[name].status is Status.APPLIED


def gate_is_open(name: str) -> bool:
    """Whether the named gate was open at start-up."""
    return REGISTRY.outcomes[name].status is Status.APPLIED


def rebind(patch: str, owner: object, **values: object) -> None:
    """Set attributes of one of vLLM's modules or objects, if the named patch is applied.

    The patch must list each attribute in its `late_targets`.
    """
    declaration = REGISTRY.outcomes[patch].declaration
    declared = _attribute_names(declaration.late_targets) if isinstance(declaration, Patch) else ()
    if undeclared := [name for name in values if name not in declared]:
        raise ValueError(f"The patch {patch} does not declare {', '.join(undeclared)}.")
    if not patch_is_active(patch):
        return
    # After a rename in vLLM, setting the old name would succeed and change nothing.
    if missing := [name for name in values if not hasattr(owner, name)]:
        raise PluginError(
            f"The patch {patch} cannot be applied: vLLM has no {' or '.join(missing)}. {_WAY_OUT}"
        )
    for name, value in values.items():
        setattr(owner, name, value)


@contextmanager
def rebound(patch: str, owner: object, **values: object) -> Iterator[None]:
    """The same as `rebind`, but the attributes are restored when the block ends."""
    own = vars(owner)
    originals = {name: own[name] for name in values if name in own}
    rebind(patch, owner, **values)
    try:
        yield
    finally:
        for name in values:
            if name in originals:
                setattr(owner, name, originals[name])
            elif name in own:  # it was hiding a method of the owner's class
                delattr(owner, name)


@cache
def _attribute_names(targets: tuple[str, ...]) -> frozenset[str]:
    return frozenset(re.split("[:.]", target)[-1] for target in targets)
