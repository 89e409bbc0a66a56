"""Looks names up in vLLM's modules, through re-exports, star imports and lazy attributes."""

import ast
import re
from functools import partial

from backend_plugin.compat.drift.annotations import annotated, named
from backend_plugin.compat.drift.sources import Sources
from backend_plugin.compat.drift.syntax import Binding, bindings, decorators
from backend_plugin.compat.drift.values import (
    MISSING,
    Class,
    External,
    Function,
    FunctionNode,
    Instance,
    Lookup,
    Module,
    Value,
    either,
    is_vllm,
)


class Modules:
    def __init__(self, sources: Sources) -> None:
        self.sources = sources
        self._bindings: dict[str, dict[str, list[Binding]]] = {}
        self._members: dict[tuple[str, str, bool], Value | None] = {}

    def member(self, module: str, name: str, typing: bool = False) -> Value | None:
        """What `name` is in `module`. With `typing`, names under TYPE_CHECKING count too."""
        key = module, name, typing
        if key not in self._members:
            # This first entry ends circular look-ups, such as a package's `from . import module`.
            self._members[key] = self._submodule(module, name)
            self._members[key] = self._find(module, name, typing)
        return self._members[key]

    def homes(self, name: str, near: str) -> list[str]:
        """The modules that define `name` at their top level, nearest first."""
        definition = r"^(?:(?:class|def|async def) WORD\b|WORD *(?::|=(?!=)))"
        found = self.sources.search(name, definition, near)
        return [module for module in found if name in self._names(module)]

    def _lookup(self, module: str, name: str) -> Value | None:
        outer, _, inner = name.rpartition(":")
        found = self.member(outer or module, inner, typing=True)
        if found is MISSING:
            return None if outer else External(name)
        return found

    def _names(self, module: str) -> dict[str, list[Binding]]:
        if module not in self._bindings:
            self._bindings[module] = bindings(self.sources.tree(module).body)
        return self._bindings[module]

    def _submodule(self, module: str, name: str) -> Value:
        return Module(f"{module}.{name}") if f"{module}.{name}" in self.sources else MISSING

    def _find(self, module: str, name: str, typing: bool) -> Value | None:
        if module not in self.sources:
            return MISSING
        if name in ("__doc__", "__file__", "__name__", "__path__"):
            return None
        names = self._names(module)
        lazy = "__getattr__" in names
        if own := [b for b in names.get(name, ()) if typing or lazy or not b.typing_only]:
            return self._bound(module, own, typing)
        if (submodule := self._submodule(module, name)) is not MISSING:
            return submodule
        for star in names.get("*", ()) if not name.startswith("_") else ():
            assert isinstance(star.statement, ast.ImportFrom)
            source = self.sources.imported_module(module, star.statement)
            if not is_vllm(source):
                return None
            if self._exports(source, name):
                return self.member(source, name, typing)
        if lazy:
            # If the module's `__getattr__` can raise, we assume that every name that it serves
            # appears in the module as a string.
            text = self.sources.text(module).decode(errors="replace")
            if "AttributeError" not in text or re.search(rf"""["']{re.escape(name)}["']""", text):
                return None
        return MISSING

    def _exports(self, module: str, name: str) -> bool:
        match self._names(module).get("__all__"):
            case [Binding(ast.Assign(_, ast.List(listed) | ast.Tuple(listed)))]:
                texts = [item.value for item in listed if isinstance(item, ast.Constant)]
                extended = self.sources.text(module).count(b"__all__") > 1
                if name not in texts and len(texts) == len(listed) and not extended:
                    return False
        return self.member(module, name) is not MISSING

    def _bound(self, module: str, own: list[Binding], typing: bool) -> Value | None:
        lookup = partial(self._lookup, module)
        values: list[Value | None] = []
        for binding in own:
            match binding.statement, binding.alias:
                case ast.Import(), ast.alias(name, asname):
                    name = name if asname else name.partition(".")[0]
                    values.append(Module(name) if is_vllm(name) else External(name))
                case ast.ImportFrom() as statement, ast.alias(name):
                    source = self.sources.imported_module(module, statement)
                    if not is_vllm(source):
                        values.append(External(f"{source}.{name}"))
                    elif source not in self.sources and source.rpartition(".")[2].startswith("_"):
                        values.append(None)  # compiled or generated, so not in a checkout
                    else:
                        values.append(self.member(source, name, typing))
                case statement, _ if not is_overload(statement):
                    values.append(defined(statement, module, lookup))
        return either(values)


def is_overload(statement: ast.stmt) -> bool:
    return isinstance(statement, FunctionNode) and "overload" in decorators(statement)


def defined(statement: ast.stmt, module: str, lookup: Lookup) -> Value | None:
    """The value that a definition or a simple assignment binds to its name."""
    match statement:
        case ast.ClassDef():
            return Class(module, statement, lookup)
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            return Function(module, statement, lookup)
        case ast.AnnAssign(_, annotation):
            return annotated(annotation, lookup)
        case ast.Assign([ast.Name() | ast.Attribute()], ast.Call(callee)):
            made = named(callee, lookup)
            return Instance(made) if isinstance(made, Class) else None
        case ast.Assign([ast.Name()], value):
            return named(value, lookup)
    return None
