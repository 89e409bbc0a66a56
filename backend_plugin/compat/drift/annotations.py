"""Turns type annotations into values, where they name exactly one class."""

import ast

from backend_plugin.compat.drift.syntax import last_name
from backend_plugin.compat.drift.values import (
    Class,
    External,
    Instance,
    Items,
    Lookup,
    Module,
    Row,
    Table,
    Value,
)

_WRAPPERS = {"Annotated", "ClassVar", "Final", "Optional", "SkipValidation"}
_COLLECTIONS = {"Collection", "Iterable", "Iterator", "Sequence", "frozenset", "list", "set"}
_MAPPINGS = {"Mapping", "MutableMapping", "defaultdict", "dict"}


def named(node: ast.expr, lookup: Lookup) -> Value | None:
    """What a plain or dotted name refers to. A Lookup takes "module:name" for a module's member."""
    match node:
        case ast.Name(name):
            return lookup(name)
        case ast.Subscript(generic) if isinstance(
            found := named(generic, lookup), Class | External
        ):
            return found
        case ast.Attribute(outer, name):
            match named(outer, lookup):
                case Module(module):
                    return lookup(f"{module}:{name}")
                case External(package):
                    return External(f"{package}.{name}")
    return None


def annotated(node: ast.expr | None, lookup: Lookup) -> Value | None:
    """What a variable with this annotation holds, when it is not None."""
    match node:
        case None:
            return None
        case ast.Constant(str(text)):
            try:
                return annotated(ast.parse(text.strip(), mode="eval").body, lookup)
            except SyntaxError:
                return None
        case ast.BinOp(left, ast.BitOr(), ast.Constant(None)):
            return annotated(left, lookup)
        case ast.Subscript(generic, inner) if not isinstance(named(generic, lookup), Class):
            arguments = inner.elts if isinstance(inner, ast.Tuple) else [inner]
            return _generic(last_name(generic), arguments, lookup) if arguments else None
    found = named(node, lookup)
    return Instance(found) if isinstance(found, Class) else None


def _generic(name: str, arguments: list[ast.expr], lookup: Lookup) -> Value | None:
    if name in _WRAPPERS:
        return annotated(arguments[0], lookup)
    if name in _COLLECTIONS or (name == "tuple" and ast.unparse(arguments[-1]) == "..."):
        return Items(annotated(arguments[0], lookup))
    if name in _MAPPINGS:
        return Table(annotated(arguments[0], lookup), annotated(arguments[-1], lookup))
    if name == "tuple":
        return Row(tuple(annotated(argument, lookup) for argument in arguments))
    return None
