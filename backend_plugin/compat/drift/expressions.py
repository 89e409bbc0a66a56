"""Works out what our expressions are, and reports each use of vLLM in them."""

import ast
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from backend_plugin.compat.drift.annotations import annotated
from backend_plugin.compat.drift.guards import Guards, both
from backend_plugin.compat.drift.scope import Scope
from backend_plugin.compat.drift.signatures import Arguments
from backend_plugin.compat.drift.syntax import decorators, last_name
from backend_plugin.compat.drift.uses import Uses
from backend_plugin.compat.drift.values import (
    MISSING,
    Answer,
    Class,
    External,
    Function,
    Helper,
    Instance,
    Items,
    Module,
    Row,
    Super,
    Table,
    Text,
    Value,
    either,
    element_of,
    is_vllm,
    only_text,
)

_SAME_ELEMENTS = {"frozenset", "iter", "list", "reversed", "set", "sorted", "tuple"}


class Expressions:
    def __init__(self, uses: Uses, guards: Guards) -> None:
        self._uses = uses
        self._guards = guards
        self._dead = uses.classes.dead
        self._inlined: set[Function] = set()
        self.literals: dict[ast.Constant, str] = {}  # each string in live code, with its file
        self.sure = True  # False while reading code that the candidate might not run

    def evaluate(self, node: ast.AST, scope: Scope) -> Value | None:
        match node:
            case ast.Name(name):
                return scope.lookup(name)
            case ast.Constant(str()):
                if self.sure:
                    self.literals.setdefault(node, self._uses.file)
                return Text((node,))
            case ast.Attribute(owner, name):
                return self._attribute(node.lineno, self.evaluate(owner, scope), name, scope)
            case ast.Call():
                return self._call(node, scope)
            case ast.NamedExpr(target, source):
                self.assign(target, value := self.evaluate(source, scope), scope)
                return value
            case ast.UnaryOp(ast.Not(), operand):
                value = self.evaluate(operand, scope)
                if isinstance(value, Answer):
                    return value if value.holds is None else Answer(not value.holds)
                return None
            case ast.BoolOp(operator, operands):
                return self._short_circuit(operands, isinstance(operator, ast.Or), scope)
            case ast.IfExp(test, body, otherwise):
                return self._conditional(self.evaluate(test, scope), body, otherwise, scope)
            case ast.BinOp(left, ast.BitAnd(), right):
                return both(self.evaluate(left, scope), self.evaluate(right, scope))
            case ast.Tuple(parts) | ast.List(parts) | ast.Set(parts):
                values = tuple(self.evaluate(part, scope) for part in parts)
                fixed = not any(isinstance(part, ast.Starred) for part in parts)
                if fixed and isinstance(node, ast.Tuple):
                    return Row(values)
                return Items(either(values))
            case ast.Dict():
                return self._table(node, scope)
            case ast.Subscript(container, index):
                self.evaluate(index, scope)
                return _item(self.evaluate(container, scope), index)
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp() | ast.DictComp():
                return self._comprehension(node, scope.inner())
            case ast.Lambda(arguments, body):
                inner = scope.inner()
                inner.variables = {a.arg: None for a in ast.walk(arguments) if type(a) is ast.arg}
                self.evaluate(body, inner)
                return None
            case ast.JoinedStr(parts):
                children: list[ast.AST] = [p for p in parts if not isinstance(p, ast.Constant)]
            case _:
                children = list(ast.iter_child_nodes(node))
        for child in children:
            self.evaluate(child, scope)
        return None

    def assign(self, target: ast.expr, value: Value | None, scope: Scope) -> None:
        match target:
            case ast.Name(name):
                scope.variables[name] = value
            case ast.Tuple(targets) | ast.List(targets):
                parts = value.parts if isinstance(value, Row) else ()
                if len(parts) != len(targets):
                    parts = (value.element if isinstance(value, Items) else None,) * len(targets)
                for part_target, part in zip(targets, parts, strict=True):
                    self.assign(part_target, part, scope)
            case ast.Starred(rest):
                self.assign(rest, None, scope)
            case ast.Attribute(ast.Name("self"), name) if scope.owner:
                stored = self._uses.classes.stored
                stored[scope.owner, name] = either([value, stored.get((scope.owner, name), value)])
            case ast.Attribute(owner, name):
                self._uses.store(target.lineno, self.evaluate(owner, scope), name)
            case ast.Subscript(container):
                self.evaluate(target, scope)
                _forget_keys(container, scope)

    @contextmanager
    def under(self, condition: Value | None) -> Iterator[None]:
        """Read code that `condition` guards.

        If a gate or probe cannot be answered, the findings are notices and not breaks, because the
        code may be meant for another release.
        """
        unanswered, was_sure = condition == Answer(None), self.sure
        self.sure = was_sure and not unanswered
        with self._uses.harmless() if unanswered else nullcontext():
            yield
        self.sure = was_sure

    def _attribute(self, line: int, owner: Value | None, name: str, scope: Scope) -> Value | None:
        if isinstance(owner, Helper):
            # A property would ask the installed vLLM.
            computed = isinstance(getattr(type(owner.target), name, None), property)
            return Answer(None) if computed else Helper(getattr(owner.target, name, None))
        if isinstance(owner, Module) and not is_vllm(owner.name):
            return scope.lookup(f"{owner.name}:{name}")
        return self._uses.attribute(line, owner, name)

    def _short_circuit(self, operands: list[ast.expr], stop: bool, scope: Scope) -> Value | None:
        value = self.evaluate(operands[0], scope)
        if len(operands) == 1:
            return value
        if value == Answer(stop):
            self._dead.update(operands[1:])
            return value
        with self.under(value):
            rest = self._short_circuit(operands[1:], stop, scope)
        if value == Answer(not stop) or rest == Answer(stop):
            return rest
        if Answer(None) in (value, rest):
            return Answer(None)
        # `blocks or ()` has the type of `blocks`.
        return value if stop and rest in (Row(()), Items(None), Table(None, None, ())) else None

    def _conditional(
        self, test: Value | None, body: ast.expr, otherwise: ast.expr, scope: Scope
    ) -> Value | None:
        if isinstance(test, Answer) and test.holds is not None:
            self._dead.add(otherwise if test.holds else body)
            return self.evaluate(body if test.holds else otherwise, scope)
        with self.under(test):
            found = either([self.evaluate(body, scope), self.evaluate(otherwise, scope)])
        return None if test == Answer(None) and isinstance(found, Text) else found

    def _table(self, node: ast.Dict, scope: Scope) -> Table:
        keys = [self.evaluate(key, scope) for key in node.keys if key]
        values = [self.evaluate(value, scope) for value in node.values]
        names = tuple(name for name in map(only_text, keys) if name is not None)
        if None in node.keys:
            return Table(None, None)
        return Table(either(keys), either(values), names if len(names) == len(keys) else None)

    def _comprehension(
        self, node: ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp, scope: Scope
    ) -> Value | None:
        answers = []
        for clause in node.generators:
            self.assign(clause.target, element_of(self.evaluate(clause.iter, scope)), scope)
            answers += [self.evaluate(condition, scope) for condition in clause.ifs]
        never_runs = self._uses.withheld() if Answer(False) in answers else nullcontext()
        with never_runs, self.under(Answer(None) if Answer(None) in answers else None):
            if isinstance(node, ast.DictComp):
                self.evaluate(node.key, scope)
                return Table(None, self.evaluate(node.value, scope))
            element = self.evaluate(node.elt, scope)
        # A filter may have removed some of the strings.
        return Items(None if answers and isinstance(element, Text) else element)

    def _call(self, node: ast.Call, scope: Scope) -> Value | None:
        callee: Value | None
        if isinstance(node.func, ast.Attribute):
            owner = self.evaluate(node.func.value, scope)
            callee = self._attribute(node.lineno, owner, node.func.attr, scope)
            _forget_keys(node.func.value, scope)
        else:
            owner, callee = None, self.evaluate(node.func, scope)
        given = [self.evaluate(argument, scope) for argument in node.args]
        named = [self.evaluate(keyword.value, scope) for keyword in node.keywords]
        arguments = _arguments(node, named)
        if isinstance(owner, Table):
            return _table_method(owner, last_name(node.func))
        match callee:
            case Helper(function):
                return self._guards.call(node.lineno, function, given + named, arguments)
            case External(name):
                return self._builtin(node.lineno, name, given, scope)
        self._uses.call(node.lineno, callee, arguments)
        if isinstance(callee, Class):
            return Instance(callee)
        return self._result(callee, scope) if isinstance(callee, Function) else None

    def _result(self, function: Function, scope: Scope) -> Value | None:
        node = function.node
        if isinstance(node, ast.AsyncFunctionDef) or "contextmanager" in decorators(node):
            return None
        ours = not is_vllm(function.module) and function not in self._inlined
        match node.body[ast.get_docstring(node) is not None :]:
            # A function of ours that only returns a guard's answer is evaluated in place.
            case [ast.Return(ast.expr() as result)] if ours and last_name(node.returns) == "bool":
                inner = Scope(function.module, scope.module_member)
                for name in (part.id for part in ast.walk(result) if isinstance(part, ast.Name)):
                    inner.variables[name] = function.lookup(name)
                inner.variables |= {a.arg: None for a in ast.walk(node.args) if type(a) is ast.arg}
                self._inlined.add(function)
                # Its findings are reported when its own body is read.
                with self._uses.withheld(), self.under(Answer(None)):
                    answer = self.evaluate(result, inner)
                self._inlined.remove(function)
                return answer
        return annotated(node.returns, function.lookup)

    def _builtin(
        self, line: int, name: str, given: list[Value | None], scope: Scope
    ) -> Value | None:
        uses = self._uses
        match name, given:
            case "getattr", [owner, Text() as names]:
                return either([self._attribute(line, owner, n, scope) for n in names.options])
            case "getattr", [owner, Text() as names, _]:
                found = either([uses.optional_attribute(line, owner, n) for n in names.options])
                # With the attribute absent, a test of the result picks the default's branch.
                return Answer(None) if found is MISSING else found
            case "hasattr", [Module() | Class() | Instance() | Super() as owner, Text() as names]:
                return either(Answer(uses.has_attribute(line, owner, n)) for n in names.options)
            case "super", [] if scope.owner:
                return Super(scope.owner)
            case "typing.cast", [Class() as cls, _]:
                return Instance(cls)
            case "enumerate", [items, *_]:
                return Items(Row((None, element_of(items))))
            case "zip", _:
                return Items(Row(tuple(map(element_of, given))))
            case _, [items] if name in _SAME_ELEMENTS:
                return Items(element_of(items))
        return None


def _arguments(node: ast.Call, keyword_values: list[Value | None]) -> Arguments:
    starred = sum(isinstance(argument, ast.Starred) for argument in node.args)
    names, more_keywords = [], False
    for keyword, value in zip(node.keywords, keyword_values, strict=True):
        if keyword.arg is not None:
            names.append(keyword.arg)
        elif isinstance(value, Table) and value.all_keys is not None:
            names += value.all_keys
        else:
            more_keywords = True
    return Arguments(len(node.args) - starred, names, bool(starred), more_keywords)


def _item(container: Value | None, index: ast.expr) -> Value | None:
    match container, index:
        case Items(), ast.Slice():
            return container
        case Row(parts), ast.Constant(int(position)) if position < len(parts):
            return parts[position]
        # Which of several strings a key picks is unknown.
        case ((Items(item) | Table(_, item)), _) if not isinstance(item, Text):
            return item
    return None


def _table_method(table: Table, method: str) -> Value | None:
    if method in ("get", "pop"):
        return table.value if isinstance(table.value, Instance) else None
    return {
        "items": Items(Row((table.key, table.value))),
        "keys": Items(table.key),
        "values": Items(table.value),
    }.get(method)


def _forget_keys(node: ast.expr, scope: Scope) -> None:
    """A dict that may have changed no longer tells which keywords `**` passes."""
    if isinstance(node, ast.Name) and isinstance(table := scope.variables.get(node.id), Table):
        scope.variables[node.id] = Table(table.key, table.value)
