"""Small questions about syntax trees."""

import ast
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass

from backend_plugin.compat.drift.values import FunctionNode


@dataclass(frozen=True)
class Binding:
    statement: ast.stmt
    alias: ast.alias | None  # in an import
    typing_only: bool


def bindings(body: Sequence[ast.stmt], dead: Container[ast.AST] = ()) -> dict[str, list[Binding]]:
    """The names that the body of a module or class defines. A star import defines "*"."""
    found = defaultdict(list)
    for statement, typing_only in flatten(body, dead):
        if isinstance(statement, ast.Import | ast.ImportFrom):
            for alias in statement.names:
                name = alias.asname or alias.name.partition(".")[0]
                found[name].append(Binding(statement, alias, typing_only))
        elif isinstance(statement, FunctionNode | ast.ClassDef):
            found[statement.name].append(Binding(statement, None, typing_only))
        else:
            for target in assigned(statement):
                if isinstance(target, ast.Name):
                    found[target.id].append(Binding(statement, None, typing_only))
    return dict(found)


def flatten(
    body: Sequence[ast.AST], dead: Container[ast.AST] = (), typing_only: bool = False
) -> Iterator[tuple[ast.stmt, bool]]:
    """Each statement of one scope, and whether only a type checker sees it."""
    for node in body:
        if node in dead:
            continue
        if isinstance(node, ast.stmt):
            yield node, typing_only
        if not isinstance(node, FunctionNode | ast.ClassDef):
            for part in ("body", "handlers", "cases", "orelse", "finalbody"):
                hidden = typing_only or (part == "body" and is_type_checking(node))
                yield from flatten(getattr(node, part, ()), dead, hidden)


def assigned(statement: ast.stmt) -> Iterator[ast.expr]:
    """The names and attributes that a statement assigns or declares."""
    targets: list[ast.expr] = []
    if isinstance(statement, ast.Assign):
        targets = [*statement.targets]
    elif isinstance(statement, ast.AnnAssign | ast.For):
        targets = [statement.target]
    elif type(statement).__name__ == "TypeAlias":  # Python 3.12's `type` statement
        targets = [vars(statement)["name"]]
    while targets:
        target = targets.pop()
        if isinstance(target, ast.Tuple | ast.List):
            targets += target.elts
        else:
            yield target


def is_type_checking(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and last_name(node.test) == "TYPE_CHECKING"


def last_name(node: ast.AST | None) -> str:
    """The c of `c`, `a.b.c`, `a.c(x)` and `c[x]`."""
    match node:
        case ast.Name(name) | ast.Attribute(_, name):
            return name
        case ast.Call(inner) | ast.Subscript(inner):
            return last_name(inner)
    return ""


def decorators(node: FunctionNode | ast.ClassDef) -> set[str]:
    return set(map(last_name, node.decorator_list))


def flag(keywords: Sequence[ast.keyword], name: str, default: bool) -> bool:
    for keyword in keywords:
        if keyword.arg == name and isinstance(keyword.value, ast.Constant):
            return bool(keyword.value.value)
    return default


def parameters(node: FunctionNode) -> list[ast.arg]:
    """Without *args and **kwargs."""
    return [*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs]
