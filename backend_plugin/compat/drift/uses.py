"""Judges each use that our code makes of vLLM, and keeps the results."""

import ast
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from backend_plugin.compat.drift.candidate import Candidate
from backend_plugin.compat.drift.report import Finding, Kind
from backend_plugin.compat.drift.signatures import Arguments, signature_of
from backend_plugin.compat.drift.syntax import last_name
from backend_plugin.compat.drift.values import (
    MISSING,
    Class,
    External,
    Instance,
    Module,
    Super,
    Value,
    is_vllm,
)

# How one of vLLM's classes gives another a weight: `layer.x = ...` or `register_parameter("x")`.
_ATTACHED = (
    r"""(?<!\bself)\.WORD *=(?!=)|(?:register_\w+|replace_parameter|setattr)\([^)]*"WORD\""""
)


class Uses:
    def __init__(self, candidate: Candidate, attached_by_us: set[str]) -> None:
        self.candidate = candidate
        self.classes = candidate.classes
        self.file = ""  # the one being read
        self.reported: list[Finding] = []
        self.findings = self.reported  # where `report` appends; `withheld` redirects it
        self.reads: dict[Class, dict[str, tuple[str, int]]] = {}  # where each was first read
        self.constructed: set[Class] = set()
        self._attached_by_us = attached_by_us

    def report(self, line: int, kind: Kind, symbol: str, detail: str, breaks: bool = True) -> None:
        self.findings.append(Finding(self.file, line, kind, symbol, detail, breaks))

    @contextmanager
    def withheld(self) -> Iterator[list[Finding]]:
        """Collects the findings made meanwhile, in place of reporting them."""
        kept, self.findings = self.findings, []
        try:
            yield self.findings
        finally:
            self.findings = kept

    @contextmanager
    def harmless(self) -> Iterator[None]:
        """Reports the findings made meanwhile as notices."""
        with self.withheld() as findings:
            yield
        self.findings += [replace(finding, breaks=False) for finding in findings]

    def require(self, line: int, paths: Sequence[str]) -> Value | None:
        """The first of `paths` that exists."""
        for path in paths:
            if (found := self.candidate.resolve(path)) is not MISSING:
                return found
        absences = {path: self.candidate.explain_absence(path) for path in paths}
        path = next((path for path in paths if absences[path][0] is Kind.MOVED), paths[0])
        kind, detail = absences[path]
        if others := [other for other in paths if other != path]:
            detail += f" (also tried: {', '.join(others)})"
        self.report(line, kind, path, detail)
        return None

    def optional_attribute(self, line: int, owner: Value | None, name: str) -> Value | None:
        match owner:
            case External(package):
                return External(f"{package}.{name}")
            case Super(cls):
                return self.classes.member(cls, name, on_instance=True, skip=1)
            case Instance(cls):
                self.reads.setdefault(cls, {}).setdefault(name, (self.file, line))
        found = self.candidate.member(owner, name)
        if found is MISSING and isinstance(owner, Instance) and self._may_have(owner, name):
            return None
        return found

    def has_attribute(self, line: int, owner: Value, name: str) -> bool | None:
        if self.optional_attribute(line, owner, name) is MISSING:
            return False
        if isinstance(owner, Instance) and name not in self.classes.fields(owner.cls):
            return None  # some objects of the class may have it, and others not
        return True

    def attribute(self, line: int, owner: Value | None, name: str) -> Value | None:
        found = self.optional_attribute(line, owner, name)
        if found is not MISSING:
            return found
        match owner:
            case Module(module):
                self.require(line, [f"{module}:{name}"])
            case Instance(cls) | Super(cls) | (Class() as cls):
                if theirs := self.first_vllm_class(cls):
                    self.report(line, Kind.VANISHED, f"{theirs.path}.{name}", "is absent")
        return None

    def store(self, line: int, owner: Value | None, name: str) -> None:
        """Check an assignment, since setting a field that is gone fails without any error."""
        match owner:
            case Module():
                self.attribute(line, owner, name)
            case Instance(cls) if self.classes.is_record(cls):
                self.attribute(line, owner, name)

    def call(self, line: int, callee: Value | None, arguments: Arguments) -> None:
        if isinstance(callee, Class):
            self.constructed.update(self.classes.order(callee))
        signature = signature_of(callee, self.classes)
        if not (signature and signature.reliable and is_vllm(signature.path.partition(":")[0])):
            return
        if problems := ", ".join(signature.call_problems(arguments)):
            self.report(line, Kind.CALL, signature.path, f"takes {signature}; {problems}")

    def first_vllm_class(self, cls: Class) -> Class | None:
        return next((owner for owner in self.classes.order(cls) if is_vllm(owner.module)), None)

    def _may_have(self, instance: Instance, name: str) -> bool:
        """Whether an object can have an attribute that its class does not declare."""
        cls = instance.cls
        if not self.first_vllm_class(cls) or "Protocol" in map(last_name, cls.node.bases):
            return True
        if name in self._attached_by_us and not self.classes.is_record(cls):
            return True
        subclasses = self.classes.subclasses(cls)
        if any(self.classes.member(sub, name, True) is not MISSING for sub in subclasses):
            return True
        is_layer = "Module" in self.classes.foreign_bases(cls)
        return is_layer and any(self.candidate.sources.search(name, _ATTACHED, cls.module))


def attached_attributes(tree: ast.Module) -> Iterator[str]:
    """The attributes that a module sets on objects other than `self`."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(owner, name, ast.Store()) if ast.unparse(owner) != "self":
                yield name
