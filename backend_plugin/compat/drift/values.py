"""What an expression is known to be. None stands for "unknown", about which nothing is reported."""

import ast
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

FunctionNode: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef


class Value:
    pass


Lookup: TypeAlias = Callable[[str], Value | None]

# What a look-up returns when it is sure that the name does not exist.
MISSING = Value()


def is_vllm(module: str) -> bool:
    return module.partition(".")[0] == "vllm"


@dataclass(frozen=True)
class Module(Value):
    name: str


@dataclass(frozen=True)
class External(Value):
    """A name from Python itself or from a third package."""

    name: str


@dataclass(frozen=True)
class Class(Value):
    module: str
    node: ast.ClassDef
    lookup: Lookup = field(compare=False)  # the names around its definition

    @property
    def path(self) -> str:
        return f"{self.module}:{self.node.name}"


@dataclass(frozen=True)
class Function(Value):
    module: str
    node: FunctionNode
    lookup: Lookup = field(compare=False)
    owner: Class | None = None
    bound: bool = False  # its first parameter is already given

    @property
    def path(self) -> str:
        if self.owner:
            return f"{self.owner.path}.{self.node.name}"
        return f"{self.module}:{self.node.name}"


@dataclass(frozen=True)
class Instance(Value):
    """An object of this class or of a subclass."""

    cls: Class


@dataclass(frozen=True)
class Super(Value):
    """What `super()` returns in a method of this class."""

    cls: Class


@dataclass(frozen=True)
class Items(Value):
    """A list, set or iterator."""

    element: Value | None


@dataclass(frozen=True)
class Row(Value):
    """A tuple of known length."""

    parts: tuple[Value | None, ...]


@dataclass(frozen=True)
class Table(Value):
    """A dict. `all_keys` is set where they are known string literals."""

    key: Value | None
    value: Value | None
    all_keys: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Text(Value):
    """One of these string literals."""

    literals: tuple[ast.Constant, ...]

    @property
    def options(self) -> list[str]:
        return [str(literal.value) for literal in self.literals]


@dataclass(frozen=True)
class Answer(Value):
    """What a gate or probe would answer for the candidate, or None if that is unknown."""

    holds: bool | None


@dataclass(frozen=True)
class Helper(Value):
    """One of our own probes or gates. `target` is the real object, not its source."""

    target: Any


def either(values: Iterable[Value | None]) -> Value | None:
    """What is known of something that may be any of `values`."""
    options = list(values)
    if options and all(option == options[0] for option in options):
        return options[0]
    texts = [option for option in options if isinstance(option, Text)]
    if options and len(texts) == len(options):
        return Text(tuple(literal for text in texts for literal in text.literals))
    return Answer(None) if any(isinstance(option, Answer) for option in options) else None


def element_of(value: Value | None) -> Value | None:
    match value:
        case Items(element) | Table(element):
            return element
        case Row(parts):
            return either(parts)
    return None


def only_text(value: Value | None) -> str | None:
    return value.options[0] if isinstance(value, Text) and len(value.literals) == 1 else None
