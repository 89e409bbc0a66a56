"""The declaration of a change to vLLM. Only the registry, in compat/patching.py, acts on it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from backend_plugin.core.gates import Gate


@dataclass(frozen=True)
class Replacement:
    """A function or method of vLLM's that is replaced at start-up."""

    target: str  # "module:function" or "module:Class.method"
    # The parameters that the target must have, or start-up stops. If the last is "*", the target
    # may have more, which the replacement only passes on.
    parameters: tuple[str, ...]
    wrap: Callable[[Any], Any]  # takes the original, and returns its replacement

    def fits(self, parameters: tuple[str, ...]) -> bool:
        if self.parameters[-1:] == ("*",):
            return parameters[: len(self.parameters) - 1] == self.parameters[:-1]
        return parameters == self.parameters


@dataclass(frozen=True)
class EntryReplacement:
    """An entry in one of vLLM's dictionaries that is replaced at start-up."""

    table: str  # "module:dictionary" or "module:object.dictionary"
    key: str
    wrap: Callable[[Any], Any]  # takes the original, and returns its replacement


@dataclass(frozen=True)
class Patch:
    """A change to vLLM. One that has no target is treated as a `NamedGate`."""

    name: str
    reason: str
    upstream: str  # a link to the code or the change in vLLM that makes the patch necessary
    gate: Gate  # open where the patch applies
    # Open where vLLM no longer needs the patch, if a probe can tell. `drift` then reports it.
    obsolete_when: Gate | None = None
    replacements: tuple[Replacement, ...] = ()
    entries: tuple[EntryReplacement, ...] = ()
    # Attributes that our code rebinds later, with `rebind` or `rebound`, because the object does
    # not exist at start-up or the change lasts only for one call. Each is a path as in
    # `Replacement`, or "<description of the object>.attribute".
    late_targets: tuple[str, ...] = ()
    # The exit plan: what must happen before the patch can be deleted. It continues the sentence
    # "Remove it when".
    remove_when: str = ""

    @property
    def targets(self) -> tuple[str, ...]:
        return (
            *(replacement.target for replacement in self.replacements),
            *(f"{entry.table}[{entry.key!r}]" for entry in self.entries),
            *self.late_targets,
        )
