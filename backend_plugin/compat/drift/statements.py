"""Reads our modules in the order that Python would run them, along the live branches only."""

import ast
from collections import deque
from collections.abc import Sequence

from backend_plugin.compat.drift.annotations import annotated
from backend_plugin.compat.drift.expressions import Expressions
from backend_plugin.compat.drift.guards import helper
from backend_plugin.compat.drift.report import Kind
from backend_plugin.compat.drift.scope import Scope
from backend_plugin.compat.drift.sources import Sources
from backend_plugin.compat.drift.syntax import decorators, is_type_checking, last_name, parameters
from backend_plugin.compat.drift.uses import Uses
from backend_plugin.compat.drift.values import (
    MISSING,
    Answer,
    Class,
    External,
    Function,
    FunctionNode,
    Instance,
    Module,
    Value,
    element_of,
    is_vllm,
)

_CAUGHT_KINDS = {
    "AttributeError": (Kind.MOVED, Kind.VANISHED),
    "ImportError": (Kind.MOVED, Kind.VANISHED),
    "ModuleNotFoundError": (Kind.MOVED, Kind.VANISHED),
    "TypeError": (Kind.CALL,),
}


class Reader:
    def __init__(self, plugin: Sources, uses: Uses, expressions: Expressions) -> None:
        self._plugin = plugin
        self._uses = uses
        self._expressions = expressions
        self._evaluate = expressions.evaluate
        self._dead = uses.classes.dead
        self._scopes: dict[str, Scope] = {}
        self._bodies: deque[tuple[FunctionNode, Scope]] = deque()
        self._to_read: Sequence[str] = ()
        self._typing_only = False

    def read(self, modules: Sequence[str]) -> None:
        self._to_read = modules
        for module in modules:
            self._module_scope(module)
        # A function runs after its module has been imported, and so sees all of it.
        while self._bodies:
            node, scope = self._bodies.popleft()
            self._uses.file = self._plugin.files[scope.module].path
            self._function_body(node, scope)

    def _module_scope(self, module: str) -> Scope:
        if module not in self._scopes:
            scope = self._scopes[module] = Scope(module, self._module_member)
            uses, expressions = self._uses, self._expressions
            importer = uses.file, uses.findings, expressions.sure, self._typing_only
            uses.file, uses.findings = self._plugin.files[module].path, uses.reported
            expressions.sure, self._typing_only = True, False
            self._block(self._plugin.tree(module).body, scope)
            uses.file, uses.findings, expressions.sure, self._typing_only = importer
        return self._scopes[module]

    def _module_member(self, module: str, name: str) -> Value | None:
        if is_vllm(module):
            return self._uses.candidate.modules.member(module, name, typing=True)
        if found := helper(module, name) or helper(f"{module}.{name}"):
            return found
        if f"{module}.{name}" in self._plugin:
            return Module(f"{module}.{name}")
        if module in self._to_read:
            return self._module_scope(module).variables.get(name)
        return None if module in self._plugin else External(f"{module}.{name}")

    def _block(self, body: Sequence[ast.stmt], scope: Scope) -> bool:
        """Read `body`, and return whether the code after it can run."""
        for index, statement in enumerate(body):
            rest = body[index + 1 :]
            if isinstance(statement, ast.If) and not is_type_checking(statement):
                test = self._evaluate(statement.test, scope)
                goes_on = self._if(statement, test, scope)
                if goes_on and test == Answer(None) and _may_leave(statement):
                    with self._expressions.under(test):
                        return self._block(rest, scope)
            else:
                goes_on = self._statement(statement, scope)
            if not goes_on:
                self._dead.update(rest)
                return False
        return True

    def _statement(self, node: ast.stmt, scope: Scope) -> bool:
        match node:
            case ast.Import() | ast.ImportFrom():
                self._import(node, scope)
            case ast.If(_, body, otherwise):
                self._block(otherwise, scope)
                self._typing_only = True
                with self._uses.harmless():
                    self._block(body, scope)
                self._typing_only = False
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                self._function(node, scope)
            case ast.ClassDef():
                self._class(node, scope)
            case ast.Assign(targets, source):
                value = self._evaluate(source, scope)
                for target in targets:
                    self._expressions.assign(target, value, scope)
            case ast.AnnAssign(target, annotation, source):
                value = self._evaluate(source, scope) if source else None
                self._expressions.assign(
                    target, annotated(annotation, scope.lookup) or value, scope
                )
            case ast.AugAssign(target, _, source):
                self._evaluate(target, scope)
                self._evaluate(source, scope)
                self._expressions.assign(target, None, scope)
            case ast.For() | ast.AsyncFor() | ast.While():
                self._loop(node, scope)
            case ast.With(items, body) | ast.AsyncWith(items, body):
                return self._with(items, body, scope)
            case ast.Try() | ast.TryStar():
                self._try(node, scope)
            case ast.Match(subject, cases):
                self._evaluate(subject, scope)
                for pattern in (part for case in cases for part in ast.walk(case.pattern)):
                    if isinstance(pattern, ast.MatchAs | ast.MatchStar) and pattern.name:
                        scope.variables[pattern.name] = None
                self._any_of([[], *(case.body for case in cases)], scope)
            case _:
                self._evaluate(node, scope)
                return not isinstance(node, ast.Return | ast.Raise | ast.Continue | ast.Break)
        return True

    def _import(self, node: ast.Import | ast.ImportFrom, scope: Scope) -> None:
        for alias in node.names:
            found: Value | None
            if isinstance(node, ast.Import):
                module = alias.name if alias.asname else alias.name.partition(".")[0]
                if is_vllm(module):
                    self._uses.require(alias.lineno, [alias.name])
                known = module in self._plugin or module in self._uses.candidate.sources
                found = Module(module) if known else External(module)
                scope.variables[alias.asname or module] = helper(module) or found
                continue
            module = self._plugin.imported_module(scope.module, node)
            found = self._module_member(module, alias.name)
            if is_vllm(module) and (found is MISSING or not self._typing_only):
                found = self._uses.require(alias.lineno, [f"{module}:{alias.name}"])
            scope.variables[alias.asname or alias.name] = found

    def _if(self, node: ast.If, test: Value | None, scope: Scope) -> bool:
        if isinstance(test, Answer) and test.holds is not None:
            self._dead.update(node.orelse if test.holds else node.body)
            return self._block(node.body if test.holds else node.orelse, scope)
        narrowed = {}
        match node.test:
            case ast.Call(ast.Name("isinstance"), [ast.Name(name), annotation]):
                narrowed = {name: annotated(annotation, scope.lookup)}
        with self._expressions.under(test):
            return self._any_of([node.body, node.orelse], scope, narrowed)

    def _any_of(
        self,
        bodies: Sequence[Sequence[ast.stmt]],
        scope: Scope,
        in_first: dict[str, Value | None] | None = None,
    ) -> bool:
        before, outcomes = scope.variables, []
        for body in bodies:
            scope.variables, in_first = before | (in_first or {}), None
            if self._block(body, scope):
                outcomes.append(scope.variables)
        scope.join(outcomes or [before])
        return bool(outcomes)

    def _loop(self, node: ast.For | ast.AsyncFor | ast.While, scope: Scope) -> None:
        if isinstance(node, ast.While):
            self._evaluate(node.test, scope)
        else:
            element = element_of(self._evaluate(node.iter, scope))
            self._expressions.assign(node.target, element, scope)
        self._any_of([node.body, node.orelse], scope)

    def _with(self, items: list[ast.withitem], body: list[ast.stmt], scope: Scope) -> bool:
        suppressed: list[ast.expr] = []
        for item in items:
            self._evaluate(item.context_expr, scope)
            if item.optional_vars:
                self._expressions.assign(item.optional_vars, None, scope)
            if last_name(item.context_expr) == "suppress":
                suppressed.append(item.context_expr)
        if not suppressed:
            return self._block(body, scope)
        self._attempt(body, suppressed, scope)
        return True

    def _try(self, node: ast.Try | ast.TryStar, scope: Scope) -> None:
        caught = [handler.type for handler in node.handlers if handler.type]
        failed = self._attempt(node.body, caught, scope)
        if not failed:
            self._any_of([node.orelse], scope)
        for handler in node.handlers:
            if not failed and handler.type and _kinds_caught([handler.type]):
                self._dead.add(handler)
                continue
            scope.variables |= {handler.name: None} if handler.name else {}
            self._any_of([handler.body] if failed else [handler.body, []], scope)
        self._any_of([node.finalbody], scope)

    def _attempt(self, body: list[ast.stmt], caught: list[ast.expr], scope: Scope) -> bool:
        """Read a `try` body, and return whether it would raise one of the `caught` errors."""
        with self._uses.withheld() as findings:
            self._block(body, scope)
        kinds = _kinds_caught(caught)
        self._uses.findings += [finding for finding in findings if finding.kind not in kinds]
        return any(finding.kind in kinds for finding in findings)

    def _function(self, node: FunctionNode, scope: Scope) -> None:
        defaults = [*node.args.defaults, *filter(None, node.args.kw_defaults)]
        for expression in [*node.decorator_list, *defaults]:
            self._evaluate(expression, scope)
        scope.variables[node.name] = Function(scope.module, node, scope.lookup)
        # A method does not see its class's variables.
        is_method = scope.is_class_body
        inner = (scope.parent if is_method and scope.parent else scope).inner(scope.owner)
        inner.variables = {a.arg: None for a in ast.walk(node.args) if isinstance(a, ast.arg)}
        if is_method and scope.owner and "staticmethod" not in decorators(node):
            for first in parameters(node)[:1]:
                # `cls` as well: an instance has all the attributes of its class.
                inner.variables[first.arg] = Instance(scope.owner)
        if self._expressions.sure:
            self._bodies.append((node, inner))
        else:
            self._report_unchecked(node, scope)

    def _function_body(self, node: FunctionNode, scope: Scope) -> None:
        for given in parameters(node):
            if given.annotation and scope.parent:
                scope.variables[given.arg] = annotated(given.annotation, scope.parent.lookup)
        self._block(node.body, scope)

    def _class(self, node: ast.ClassDef, scope: Scope) -> None:
        for expression in [*node.decorator_list, *node.bases]:
            self._evaluate(expression, scope)
        cls = scope.variables[node.name] = Class(scope.module, node, scope.lookup)
        inner = scope.inner(cls)
        inner.is_class_body = True
        self._block(node.body, inner)
        for name, value in inner.variables.items():
            if isinstance(value, Answer):
                self._uses.classes.stored[cls, name] = value
        if self._expressions.sure:
            self._uses.classes.ours.append(cls)
        else:
            self._report_unchecked(node, scope)

    def _report_unchecked(self, node: FunctionNode | ast.ClassDef, scope: Scope) -> None:
        detail = "is not checked, because it is defined behind a guard that has no answer"
        symbol = f"{scope.module}:{node.name}"
        self._uses.report(node.lineno, Kind.UNCHECKED, symbol, detail, breaks=False)


def _may_leave(node: ast.If) -> bool:
    exits = ast.Return | ast.Raise | ast.Continue | ast.Break
    return any(isinstance(part, exits) for part in ast.walk(node))


def _kinds_caught(exceptions: Sequence[ast.expr]) -> set[Kind]:
    names = (last_name(part) for exception in exceptions for part in ast.walk(exception))
    return {kind for name in names for kind in _CAUGHT_KINDS.get(name, ())}
