"""Checks our subclasses against what their bases in vLLM declare."""

import ast
from collections.abc import Iterator

from backend_plugin.compat.drift.classes import PROPERTIES
from backend_plugin.compat.drift.exemptions import HOOKS_OF_SOME_RELEASES
from backend_plugin.compat.drift.report import Finding, Kind
from backend_plugin.compat.drift.signatures import signature_of
from backend_plugin.compat.drift.sources import Sources
from backend_plugin.compat.drift.syntax import decorators, last_name
from backend_plugin.compat.drift.uses import Uses
from backend_plugin.compat.drift.values import MISSING, Class, Function, FunctionNode, is_vllm

# CustomOp declares `forward_oot` with *args, and calls it with the arguments of `forward_native`.
_STANDS_IN_FOR = {"forward_oot": "forward_native"}
_CALLED_BY_NAME = r"""\.WORD\b|["']WORD["']"""


class SubclassCheck:
    def __init__(self, plugin: Sources, uses: Uses) -> None:
        self._plugin = plugin
        self._uses = uses
        self._classes = uses.classes
        self._vllm = uses.candidate.sources

    def findings(self) -> Iterator[Finding]:
        for cls in self._classes.ours:
            if base := self._uses.first_vllm_class(cls):
                yield from self._abstract_methods(cls)
                for names, line, method in self._methods(cls):
                    for name in names:
                        yield from self._override(cls, name, line, method)
                    yield from self._uncalled(cls, base, names, line, method)

    def _methods(self, cls: Class) -> Iterator[tuple[list[str], int, Function]]:
        """Each method with all its names, those of our mixins included."""
        names: dict[Function, list[str]] = {}
        for owner in self._classes.order(cls):
            if owner == cls or not self._uses.first_vllm_class(owner):
                for name in self._classes.body(owner):
                    method = self._classes.member(cls, name, on_instance=True)
                    if isinstance(method, Function) and method.owner == owner:
                        names.setdefault(method, []).append(name)
        for method, aliases in names.items():
            yield aliases, method.node.lineno, method

    def _inherited(self, cls: Class, name: str) -> Function | None:
        for owner in self._classes.order(cls):
            if is_vllm(owner.module) and name in self._classes.body(owner):
                found = self._classes.member(owner, name, on_instance=True)
                return found if isinstance(found, Function) else None
        return None

    def _override(self, cls: Class, name: str, line: int, method: Function) -> Iterator[Finding]:
        # A constructor that we call ourselves can take what it likes.
        if name == "__init__" and cls in self._uses.constructed:
            return
        inherited = self._inherited(cls, _STANDS_IN_FOR.get(name, name))
        theirs = signature_of(inherited, self._classes)
        ours = signature_of(method, self._classes)
        if not (theirs and ours and theirs.reliable and ours.reliable):
            return
        renamed = theirs.renamed(ours)
        problems = list(theirs.override_problems(ours))
        breaks = bool(problems) or any(self._passed_by_name(name, new) for new in renamed)
        if problems := problems or [f"ours has another name for {new}" for new in renamed]:
            detail = f"takes {theirs}; {', '.join(problems)}"
            yield Finding(self._file(method), line, Kind.OVERRIDE, theirs.path, detail, breaks)

    def _passed_by_name(self, method: str, parameter: str) -> bool:
        return any(
            isinstance(node, ast.Call)
            and last_name(node.func) == method
            and any(keyword.arg == parameter for keyword in node.keywords)
            for module in self._vllm.search(method, rf"\.WORD\((?s:.){{0,999}}?\b{parameter}=")
            for node in ast.walk(self._vllm.tree(module))
        )

    def _abstract_methods(self, cls: Class) -> Iterator[Finding]:
        classes = self._classes
        if any(classes.subclasses(cls)):
            return  # its subclasses are checked instead, since they may supply the methods
        seen: set[str] = set()
        for owner in classes.order(cls):
            for name, own in classes.body(owner).items():
                node = own[0].statement
                if name in seen or not is_vllm(owner.module) or not isinstance(node, FunctionNode):
                    continue
                if "abstractmethod" in decorators(node):
                    what = "property" if decorators(node) & PROPERTIES else "method"
                    detail = f"is an abstract {what} that {cls.node.name} lacks"
                    place = self._file(cls), cls.node.lineno
                    yield Finding(*place, Kind.ABSTRACT_METHOD, f"{owner.path}.{name}", detail)
            seen.update(classes.body(owner))

    def _uncalled(
        self, cls: Class, base: Class, names: list[str], line: int, method: Function
    ) -> Iterator[Finding]:
        """Find a method that nothing calls. If vLLM renames a hook, ours is ignored silently."""
        if "?" in self._classes.foreign_bases(cls):
            return
        theirs = [owner for owner in self._classes.order(cls) if is_vllm(owner.module)]
        for name in names:
            if (
                name in HOOKS_OF_SOME_RELEASES
                or any(name in self._classes.body(owner) for owner in theirs)
                or self._classes.member(base, name, on_instance=False) is not MISSING
                or any(self._plugin.search(name, r"(?<!super\(\))\.WORD\b"))
                or any(self._plugin.search(name, r'collective_rpc\("WORD"'))
                or any(self._vllm.search(name, _CALLED_BY_NAME, base.module))
            ):
                return
        detail = f"is absent, and nothing calls {cls.node.name}'s"
        symbol = f"{base.path}.{names[0]}"
        yield Finding(self._file(method), line, Kind.UNCALLED_HOOK, symbol, detail, breaks=False)

    def _file(self, definition: Class | Function) -> str:
        return self._plugin.files[definition.module].path
