"""Looks attributes up in classes, vLLM's and ours, along their inheritance order."""

import ast
from collections.abc import Iterator
from dataclasses import replace

from backend_plugin.compat.drift.annotations import annotated, named
from backend_plugin.compat.drift.modules import Modules, defined, is_overload
from backend_plugin.compat.drift.syntax import (
    Binding,
    assigned,
    bindings,
    decorators,
    flatten,
    last_name,
    parameters,
)
from backend_plugin.compat.drift.values import (
    MISSING,
    Class,
    External,
    Function,
    FunctionNode,
    Instance,
    Value,
    either,
    is_vllm,
)

PROPERTIES = {"property", "cached_property"}
RECORD_DECORATORS = {"dataclass", "config"}  # vLLM's `config` makes a dataclass
RECORD_BASES = {"NamedTuple", "Struct"}
EMPTY_BASES = {"ABC", "Generic", "Protocol", "object"}

_ENUM = {"name", "value"}
# The attributes that well-known bases from outside vLLM provide. A class with any other outside
# base might have any attribute, so nothing is reported for it.
_INHERITED: dict[str, set[str]] = {
    **{name: set() for name in EMPTY_BASES},
    "Struct": set(),
    "NamedTuple": {"_asdict", "_fields", "_field_defaults", "_make", "_replace", "count", "index"},
    "Enum": _ENUM,
    "IntEnum": _ENUM | set(dir(int)),
    "StrEnum": _ENUM | set(dir(str)),
    "str": set(dir(str)),
    "Module": {
        "_buffers", "_modules", "_parameters", "add_module", "apply", "bfloat16", "buffers",
        "children", "compile", "cpu", "eval", "float", "forward", "get_buffer", "get_parameter",
        "get_submodule", "half", "load_state_dict", "modules", "named_buffers", "named_children",
        "named_modules", "named_parameters", "parameters", "register_buffer",
        "register_forward_hook", "register_forward_pre_hook", "register_module",
        "register_parameter", "requires_grad_", "set_submodule", "state_dict", "to", "to_empty",
        "train", "training", "type",
    },
}  # fmt: skip


class Classes:
    def __init__(self, modules: Modules) -> None:
        self.modules = modules
        self.ours: list[Class] = []
        self.dead: set[ast.AST] = set()  # our code that the candidate would not run
        self.stored: dict[tuple[Class, str], Value | None] = {}  # what our methods set on self
        self._orders: dict[Class, list[Class]] = {}
        self._subclasses: dict[Class, list[Class]] = {}
        self._bodies: dict[Class, dict[str, list[Binding]]] = {}
        self._on_self: dict[Class, dict[str, list[tuple[FunctionNode, ast.stmt]]]] = {}

    def body(self, cls: Class) -> dict[str, list[Binding]]:
        if cls not in self._bodies:
            self._bodies[cls] = bindings(cls.node.body, self.dead)
        return self._bodies[cls]

    def order(self, cls: Class) -> list[Class]:
        """The method resolution order, of the classes whose source we have."""
        if cls not in self._orders:
            self._orders[cls] = [cls]
            bases = [base for base in _bases(cls) if isinstance(base, Class)]
            ancestors = [ancestor for base in bases for ancestor in self.order(base)]
            # A shared ancestor comes after all that derive from it.
            self._orders[cls] = [cls, *reversed(dict.fromkeys(reversed(ancestors)))]
        return self._orders[cls]

    def foreign_bases(self, cls: Class) -> set[str]:
        """The names of its other ancestors, with "?" for one that cannot be resolved."""
        return {
            base.name.rpartition(".")[2] if isinstance(base, External) else "?"
            for ancestor in self.order(cls)
            for base in _bases(ancestor)
            if not isinstance(base, Class)
        }

    def is_record(self, cls: Class) -> bool:
        """Whether it is a dataclass or the like, whose annotations are fields."""
        return bool(
            decorators(cls.node) & RECORD_DECORATORS or self.foreign_bases(cls) & RECORD_BASES
        )

    def fields(self, cls: Class) -> dict[str, tuple[Class, ast.AnnAssign]]:
        return {
            name: (owner, binding.statement)
            for owner in filter(self.is_record, reversed(self.order(cls)))
            for name, own in self.body(owner).items()
            for binding in own
            if isinstance(binding.statement, ast.AnnAssign)
            and last_name(binding.statement.annotation) != "ClassVar"
        }

    def member(self, cls: Class, name: str, on_instance: bool, skip: int = 0) -> Value | None:
        """`skip` leaves out that many classes at the start of the order, as super() does."""
        order = self.order(cls)[skip:]
        for owner in order:
            own = self.body(owner).get(name, [])
            # An annotation without a value defines nothing on the class, unless it is a field.
            if own and (on_instance or self.is_record(owner) or not all(map(_is_bare, own))):
                return self._declared(owner, name, own, on_instance)
        for owner in order if on_instance else ():
            if name in self._set_on_self(owner):
                return self._assigned_value(owner, name)
        dynamic = on_instance and any("__getattr__" in self.body(owner) for owner in order)
        inherited = any(name in _INHERITED.get(base, {name}) for base in self.foreign_bases(cls))
        return None if dynamic or inherited or name.startswith("__") else MISSING

    def subclasses(self, cls: Class) -> Iterator[Class]:
        yield from (own for own in self.ours if own != cls and cls in self.order(own))
        if is_vllm(cls.module):
            if cls not in self._subclasses:
                self._subclasses[cls] = list(self._subclasses_in_vllm(cls))
            yield from self._subclasses[cls]

    def _subclasses_in_vllm(self, cls: Class) -> Iterator[Class]:
        derives = r"^class \w+\([^)]*\bWORD\b"
        for module in self.modules.sources.search(cls.node.name, derives, cls.module):
            for node in self.modules.sources.tree(module).body:
                if isinstance(node, ast.ClassDef) and cls.node.name in map(last_name, node.bases):
                    found = self.modules.member(module, node.name)
                    if isinstance(found, Class) and cls in self.order(found)[1:]:
                        yield found
                        yield from self._subclasses_in_vllm(found)

    def _declared(
        self, owner: Class, name: str, own: list[Binding], on_instance: bool
    ) -> Value | None:
        if (owner, name) in self.stored and not any(map(_is_bare, own)):
            return self.stored[owner, name]
        values: list[Value | None] = []
        for statement in (binding.statement for binding in own):
            if isinstance(statement, FunctionNode) and decorators(statement) & PROPERTIES:
                return annotated(statement.returns, owner.lookup) if on_instance else None
            if isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Name):
                alias = statement.value.id
                if alias != name and (original := self.body(owner).get(alias)):
                    earlier = [b for b in original if b.statement.lineno < statement.lineno]
                    values.append(self._declared(owner, alias, earlier, on_instance))
                    continue
            if not is_overload(statement):
                values.append(defined(statement, owner.module, owner.lookup))
        found = either(values)
        if isinstance(found, Function) and found.owner is None:
            kinds = decorators(found.node)
            bound = "classmethod" in kinds or (on_instance and "staticmethod" not in kinds)
            return replace(found, owner=owner, bound=bound)
        return found

    def _set_on_self(self, cls: Class) -> dict[str, list[tuple[FunctionNode, ast.stmt]]]:
        if cls not in self._on_self:
            found = self._on_self[cls] = {}
            for method, _ in flatten(cls.node.body):
                if isinstance(method, FunctionNode):
                    for statement, _ in flatten(method.body):
                        for name in _attributes_set(statement):
                            found.setdefault(name, []).append((method, statement))
        return self._on_self[cls]

    def _assigned_value(self, owner: Class, name: str) -> Value | None:
        values: list[Value | None] = []
        for method, statement in self._set_on_self(owner)[name]:
            match statement:
                case ast.AnnAssign(_, annotation) if found := annotated(annotation, owner.lookup):
                    return found
                case ast.Assign([ast.Attribute()], ast.Constant(None)):
                    pass
                case ast.Assign([ast.Attribute()], ast.Name() | ast.Attribute() as source):
                    values.append(self._from_parameter(source, method, owner))
                case _:
                    values.append(defined(statement, owner.module, owner.lookup))
        return self.stored.get((owner, name)) or either(values)

    def _from_parameter(self, node: ast.expr, method: FunctionNode, owner: Class) -> Value | None:
        """Follows `self.cache_config = vllm_config.cache_config`."""
        if isinstance(node, ast.Name):
            matching = (given for given in parameters(method) if given.arg == node.id)
            return either(annotated(given.annotation, owner.lookup) for given in matching)
        if isinstance(node, ast.Attribute):
            outer = self._from_parameter(node.value, method, owner)
            if isinstance(outer, Instance) and node.attr in self.fields(outer.cls):
                return self.member(outer.cls, node.attr, on_instance=True)
        return None


def _bases(cls: Class) -> list[Value | None]:
    return [named(base, cls.lookup) for base in cls.node.bases]


def _is_bare(binding: Binding) -> bool:
    return isinstance(binding.statement, ast.AnnAssign) and binding.statement.value is None


def _attributes_set(statement: ast.stmt) -> Iterator[str]:
    for target in assigned(statement):
        if isinstance(target, ast.Attribute) and last_name(target.value) == "self":
            yield target.attr
    match statement:
        case ast.Expr(ast.Call(callee, arguments)) if last_name(callee) in (
            "register_buffer", "register_parameter", "add_module", "setattr", "__setattr__",
        ):  # fmt: skip
            yield from (str(name.value) for name in arguments[:2] if isinstance(name, ast.Constant))
