"""Signatures read from source, and whether a call or an override fits one."""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from backend_plugin.compat.drift.classes import (
    EMPTY_BASES,
    RECORD_BASES,
    RECORD_DECORATORS,
    Classes,
)
from backend_plugin.compat.drift.syntax import decorators, flag, last_name
from backend_plugin.compat.drift.values import Class, Function, Value

# Any other decorator may change what a call has to pass.
_KEEP_SIGNATURE = RECORD_DECORATORS | {
    "abstractmethod", "cache", "classmethod", "compile", "contextmanager", "deprecated", "final",
    "inference_mode", "instrument", "lru_cache", "no_grad", "override", "register", "staticmethod",
}  # fmt: skip


@dataclass(frozen=True)
class Parameter:
    name: str
    required: bool
    by_position: bool = True
    by_name: bool = True


@dataclass(frozen=True)
class Arguments:
    positional: int
    keywords: Sequence[str]
    more_positional: bool = False  # a * of unknown length
    more_keywords: bool = False


@dataclass(frozen=True)
class Signature:
    path: str
    parameters: tuple[Parameter, ...]
    extra_positional: str | None = None  # the name of *args
    extra_keywords: str | None = None
    reliable: bool = True

    @property
    def positional(self) -> list[Parameter]:
        return [parameter for parameter in self.parameters if parameter.by_position]

    @property
    def names(self) -> tuple[str, ...]:
        """As `inspect.signature` lists them."""
        keyword_only = [p.name for p in self.parameters if not p.by_position]
        names = [*(p.name for p in self.positional), self.extra_positional, *keyword_only]
        return tuple(filter(None, [*names, self.extra_keywords]))

    def takes_keyword(self, name: str) -> bool:
        return bool(self.extra_keywords) or any(
            parameter.name == name and parameter.by_name for parameter in self.parameters
        )

    def call_problems(self, call: Arguments) -> Iterator[str]:
        if call.positional > len(self.positional) and not self.extra_positional:
            yield f"we pass {call.positional} positional arguments"
        filled = {parameter.name for parameter in self.positional[: call.positional]}
        for name in call.keywords:
            if not self.takes_keyword(name):
                yield f"we pass {name}"
            elif name in filled:
                yield f"we pass {name} twice"
        for parameter in self.parameters:
            perhaps = call.more_keywords or (call.more_positional and parameter.by_position)
            if (
                parameter.required
                and not perhaps
                and parameter.name not in {*filled, *call.keywords}
            ):
                yield f"we leave out {parameter.name}"

    def override_problems(self, ours: "Signature") -> Iterator[str]:
        """Why `ours` cannot take every call that this one can. `renamed` covers names."""
        places = {parameter.name: index for index, parameter in enumerate(ours.positional)}
        for index, parameter in enumerate(self.positional):
            has_place = index < len(places) or ours.extra_positional
            left_to_keywords = not parameter.required and ours.takes_keyword(parameter.name)
            if places.get(parameter.name, index) != index:
                yield f"ours takes {parameter.name} in another position"
            elif not has_place and not left_to_keywords:
                yield f"ours lacks {parameter.name}"
        for parameter in self.parameters:
            if not parameter.by_position and not ours.takes_keyword(parameter.name):
                yield f"ours lacks {parameter.name}"
        if self.extra_positional or self.extra_keywords:
            return
        declared = {parameter.name: parameter for parameter in self.parameters}
        for index, parameter in enumerate(ours.parameters):
            theirs = declared.get(parameter.name)
            if theirs is None and parameter.by_position and index < len(self.positional):
                theirs = self.positional[index]
            if parameter.required and not (theirs and theirs.required):
                yield f"ours requires {parameter.name}"

    def renamed(self, ours: "Signature") -> list[str]:
        """The parameters that `ours` takes in the same position under another name."""
        pairs = zip(self.positional, ours.positional, strict=False)
        return [theirs.name for theirs, own in pairs if theirs.by_name and theirs.name != own.name]

    def __str__(self) -> str:
        return f"({', '.join(self.names)})"


def signature_of(value: Value | None, classes: Classes) -> Signature | None:
    if isinstance(value, Function):
        return _of_function(value)
    return _of_class(value, classes) if isinstance(value, Class) else None


def _of_function(function: Function, reliable: bool = True) -> Signature:
    given = function.node.args
    positional = [*given.posonlyargs, *given.args]
    required = len(positional) - len(given.defaults)
    found = [
        Parameter(argument.arg, index < required, by_name=index >= len(given.posonlyargs))
        for index, argument in enumerate(positional)
    ][function.bound :]
    found += [
        Parameter(argument.arg, default is None, by_position=False)
        for argument, default in zip(given.kwonlyargs, given.kw_defaults, strict=True)
    ]
    return Signature(
        function.path,
        tuple(found),
        given.vararg.arg if given.vararg else None,
        given.kwarg.arg if given.kwarg else None,
        reliable and decorators(function.node) <= _KEEP_SIGNATURE,
    )


def _of_class(cls: Class, classes: Classes) -> Signature | None:
    foreign = classes.foreign_bases(cls) - EMPTY_BASES - RECORD_BASES
    reliable = "?" not in foreign
    for owner in classes.order(cls):
        reliable &= decorators(owner.node) <= _KEEP_SIGNATURE
        if "__init__" in classes.body(owner):
            method = classes.member(owner, "__init__", on_instance=True)
            return _of_function(method, reliable) if isinstance(method, Function) else None
        if classes.is_record(owner):
            return Signature(owner.path, tuple(_fields(owner, classes)), reliable=reliable)
    if foreign or any("__new__" in classes.body(owner) for owner in classes.order(cls)):
        return None
    return Signature(cls.path, (), reliable=reliable)


def _fields(cls: Class, classes: Classes) -> Iterator[Parameter]:
    after_marker: set[Class] = set()
    for name, (owner, field) in classes.fields(cls).items():
        if last_name(field.annotation) == "KW_ONLY":
            after_marker.add(owner)
            continue
        options = list(owner.node.keywords)
        for decorator in owner.node.decorator_list:
            options += decorator.keywords if isinstance(decorator, ast.Call) else []
        keyword_only = flag(options, "kw_only", owner in after_marker)
        required = field.value is None
        if isinstance(field.value, ast.Call) and last_name(field.value).lower() == "field":
            if not flag(field.value.keywords, "init", True):
                continue
            given = {keyword.arg for keyword in field.value.keywords}
            required = not field.value.args and not given & {"default", "default_factory"}
            keyword_only = flag(field.value.keywords, "kw_only", keyword_only)
        yield Parameter(name, required, by_position=not keyword_only)
