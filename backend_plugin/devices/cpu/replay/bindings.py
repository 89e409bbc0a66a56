"""What may differ between two passes that share a recording, and what must not.

| What a pass is given | In a replay |
|---|---|
| A tensor among the inputs | Copied in. Its dtype and other sizes than tokens are in the key |
| A plain value among the inputs, such as a flag | Part of the key |
| Any other input | The pass is not replayed |
| A tensor in the attention metadata | Read in place. A model that reads its shape is not replayed |
| Any other field of the metadata | A model that reads it is not replayed |
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import Enum
from functools import cache
from typing import Any

from torch import Tensor

_PLAIN_TYPES = (type(None), bool, int, float, str, Enum)


def recording_key(inputs: Mapping[str, Any], tokens: int | None = None) -> Hashable | None:
    """Passes with equal keys call the same ops. None if an input can be neither bound nor keyed.

    If the pass's `tokens` are given, the key is the same for any other number of them.
    """
    key: list[Hashable] = []
    for name, value in inputs.items():
        if isinstance(value, Tensor):
            key.append((name, resized(value.shape, tokens, -1), value.dtype))
        elif _is_plain(value):
            key.append((name, repr(value)))  # 1, 1.0 and True are equal, but may act differently
        else:
            return None
    return tuple(key)


def resized(shape: Sequence[int], tokens: int | None, other: int) -> tuple[int, ...]:
    """The shape of an input in a pass of `other` tokens. Its first size of `tokens` changes."""
    sizes = list(shape)
    if tokens in sizes:
        sizes[sizes.index(tokens)] = other
    return tuple(sizes)


def input_tensors(inputs: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: value for name, value in inputs.items() if isinstance(value, Tensor)}


def metadata_tensors(metadata: Sequence[Any]) -> list[Tensor]:
    return [part for group in metadata for part in vars(group).values() if isinstance(part, Tensor)]


@contextmanager
def watching_unbound_fields(metadata: Sequence[Any]) -> Iterator[list[str]]:
    """Yields a list that fills with the names of those fields, not tensors, that are read."""
    watched: list[tuple[Any, Any]] = [
        (group, type(group))
        for group in metadata
        if not all(isinstance(value, Tensor) for value in vars(group).values())
    ]
    read = list[str]()
    for group, original in watched:
        vars(group)[_READ] = read
        object.__setattr__(group, "__class__", _watching_class(original))  # it may be frozen
    try:
        yield read
    finally:
        for group, original in watched:
            object.__setattr__(group, "__class__", original)
            del vars(group)[_READ]


_READ = "_unbound_fields_read"


@cache
def _watching_class(original: Any) -> type:
    def get_attribute(self: Any, name: str) -> Any:
        fields = object.__getattribute__(self, "__dict__")
        if name in fields and not isinstance(fields[name], Tensor):
            fields[_READ].append(name)
        return object.__getattribute__(self, name)

    return type(original.__name__, (original,), {"__getattribute__": get_attribute})


def _is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return isinstance(value, _PLAIN_TYPES)
