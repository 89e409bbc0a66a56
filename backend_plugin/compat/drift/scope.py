"""The variables of one of our modules, classes or functions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from backend_plugin.compat.drift.values import MISSING, Class, External, Value, either

Variables = dict[str, Value | None]


@dataclass
class Scope:
    module: str
    module_member: Callable[[str, str], Value | None]
    parent: "Scope | None" = None
    owner: Class | None = None  # whose method this is
    is_class_body: bool = False
    variables: Variables = field(default_factory=dict)

    def inner(self, owner: Class | None = None) -> "Scope":
        return Scope(self.module, self.module_member, self, owner or self.owner)

    def lookup(self, name: str) -> Value | None:
        module, _, member = name.rpartition(":")
        if module:
            found = self.module_member(module, member)
            return None if found is MISSING else found
        if name in self.variables:
            return self.variables[name]
        return self.parent.lookup(name) if self.parent else External(name)

    def join(self, branches: Sequence[Variables]) -> None:
        """Keep what is known of each variable whichever of `branches` ran."""
        names = {name for branch in branches for name in branch}
        self.variables = {
            name: either(branch[name] for branch in branches if name in branch) for name in names
        }
