"""The candidate: a copy of vLLM whose source is read, and never imported."""

from backend_plugin.compat.drift.classes import Classes
from backend_plugin.compat.drift.modules import Modules
from backend_plugin.compat.drift.report import Kind
from backend_plugin.compat.drift.signatures import signature_of
from backend_plugin.compat.drift.sources import Sources
from backend_plugin.compat.drift.values import MISSING, Class, Instance, Module, Value, is_vllm

_HOMES_NAMED = 3


class Candidate:
    """Answers gates and probes from the source, as the `Facts` protocol asks."""

    def __init__(self, sources: Sources, version: str) -> None:
        self.sources = sources
        self.version = version
        self.modules = Modules(sources)
        self.classes = Classes(self.modules)

    def has_symbol(self, path: str) -> bool:
        return self.resolve(path) is not MISSING

    def has_parameter(self, path: str, name: str) -> bool:
        signature = signature_of(self.resolve(path), self.classes)
        return signature is not None and name in signature.names

    def resolve(self, path: str) -> Value | None:
        module, _, attributes = path.partition(":")
        if not is_vllm(module):
            return None
        found: Value | None = Module(module) if module in self.sources else MISSING
        for name in filter(None, attributes.split(".")):
            found = MISSING if found is MISSING else self.member(found, name)
        return found

    def member(self, owner: Value | None, name: str) -> Value | None:
        match owner:
            case Module(module):
                return self.modules.member(module, name)
            case Class():
                return self.classes.member(owner, name, on_instance=False)
            case Instance(cls):
                return self.classes.member(cls, name, on_instance=True)
        return None

    def explain_absence(self, path: str) -> tuple[Kind, str]:
        """The kind and the wording of a finding for a missing symbol, which may have moved."""
        module, _, attributes = path.partition(":")
        outer = attributes.partition(".")[0]
        if not attributes:
            tail = "." + module.rpartition(".")[2]
            homes = [name for name in self.sources.files if name.endswith(tail)]
        elif self.has_symbol(f"{module}:{outer}"):
            homes = []
        else:
            elsewhere = (f"{home}:{attributes}" for home in self.modules.homes(outer, module))
            homes = list(filter(self.has_symbol, elsewhere))
        if not homes:
            return Kind.VANISHED, "is absent"
        return Kind.MOVED, f"moved to {' or '.join(homes[:_HOMES_NAMED])}"
