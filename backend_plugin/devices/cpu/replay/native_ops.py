"""Swaps recorded torch ops for ours that give the same bits.

A torch op between two of ours costs a return to Python, and a new entry into the thread pool.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from backend_plugin.core.device import FLOATING_DTYPES
from backend_plugin.devices.cpu.replay.recorder import Call, Temporary

_aten, _ours = torch.ops.aten, torch.ops.backend_plugin
_MAX_RANK = 8  # kMaxRank
# These only say where the result lies, which its `Temporary` says too.
_PLACEMENT = {"device", "dtype", "layout", "memory_format", "non_blocking", "pin_memory"}


class Arithmetic(IntEnum):
    """As in csrc/arithmetic/kind.h."""

    FIRST = 0
    SECOND = 1
    ADD = 2
    SUBTRACT = 3
    MULTIPLY = 4
    DIVIDE = 5
    MAXIMUM = 6


# One of our ops and its arguments, or None if it cannot stand in.
_Native = tuple[Any, list[Any]] | None
# Takes the output and then the torch op's arguments.
_Translation = Callable[..., Sequence[_Native]]


def with_native_op(call: Call) -> Call | list[Call]:
    """Returns the call itself if none of our ops can stand in for it."""
    translate = _TRANSLATIONS.get(call.op)
    if translate is None or not _PLACEMENT.issuperset(call.kwargs):
        return call
    natives = translate(call.results[0] or call.args[0], *call.args)
    calls = [Call(one[0], one[1], {}, [], call.buffers) for one in natives if one]
    return calls if len(calls) == len(natives) else call


def _elementwise(out: Any, x: Any, y: Any, kind: Arithmetic) -> _Native:
    if not (_holds_floats(out) and _holds_floats(x) and 0 < len(out.shape) <= _MAX_RANK):
        return None
    if type(y) in (int, float):
        # torch rounds a number to the tensor's dtype before it adds, but not before it multiplies.
        if kind in (Arithmetic.ADD, Arithmetic.SUBTRACT):
            y = torch.tensor(y, dtype=torch.float64).to(x.dtype).item()
        return _ours.elementwise.default, [out, x, None, float(y), int(kind)]
    # A tensor without dimensions may be rounded to the other's dtype first.
    if _holds_floats(y) and (x.dtype == y.dtype or (x.shape and y.shape)):
        return _ours.elementwise.default, [out, x, y, 0.0, int(kind)]
    return None


def _holds_floats(value: Any) -> bool:
    return isinstance(value, Temporary | Tensor) and value.dtype in FLOATING_DTYPES


def _binary(kind: Arithmetic) -> _Translation:
    return lambda out, x, y: [_elementwise(out, x, y, kind)]


def _with_number(kind: Arithmetic, number: float) -> _Translation:
    return lambda out, x: [_elementwise(out, x, number, kind)]


def _copy(out: Any, source: Any) -> _Native:
    return _elementwise(out, source, 0.0, Arithmetic.FIRST)


def _fill(number: float) -> _Translation:
    return lambda out, _: [_elementwise(out, out, number, Arithmetic.SECOND)]


def _square(out: Temporary, x: Any, exponent: Any) -> Sequence[_Native]:
    return [_elementwise(out, x, x, Arithmetic.MULTIPLY) if exponent == 2 else None]


def _cat(out: Temporary, parts: Sequence[Any], dim: int = 0) -> Sequence[_Native]:
    dim, offset, copies = dim % len(out.shape), out.offset, []
    for part in parts:
        if len(part.shape) != len(out.shape):
            return [None]
        copies.append(_copy(out._replace(offset=offset, shape=tuple(part.shape)), part))
        offset += part.shape[dim] * out.strides[dim]
    return copies


def _stack(out: Any, parts: Sequence[Any], dim: int = 0) -> Sequence[_Native]:
    shape, strides = list(out.shape), list(out.strides)
    del shape[dim]
    stride, first = strides.pop(dim), out._replace(shape=tuple(shape))
    return [
        _copy(first._replace(offset=out.offset + index * stride, strides=tuple(strides)), part)
        for index, part in enumerate(parts)
    ]


def _embedding(out: Temporary, table: Any, indices: Any, *_: Any) -> Sequence[_Native]:
    """Its other arguments only affect gradients. A batch of one sequence counts as a list."""
    if not (isinstance(table, Tensor) and _holds_floats(table) and table.stride(1) == 1):
        return [None]
    if not isinstance(indices, Temporary) or indices.dtype != torch.int64:
        return [None]
    if indices.strides[-1:] != (1,) or any(size != 1 for size in indices.shape[:-1]):
        return [None]
    rows = out._replace(shape=out.shape[-2:], strides=out.strides[-2:])
    flat = indices._replace(shape=indices.shape[-1:], strides=(1,))
    return [(_ours.gather_rows.default, [rows, table, flat])]


_TRANSLATIONS: dict[Any, _Translation] = {
    **dict.fromkeys((_aten.add.Tensor, _aten.add_.Tensor), _binary(Arithmetic.ADD)),
    **dict.fromkeys((_aten.sub.Tensor, _aten.sub_.Tensor), _binary(Arithmetic.SUBTRACT)),
    **dict.fromkeys((_aten.mul.Tensor, _aten.mul_.Tensor), _binary(Arithmetic.MULTIPLY)),
    **dict.fromkeys((_aten.div.Tensor, _aten.div_.Tensor), _binary(Arithmetic.DIVIDE)),
    _aten._to_copy.default: lambda out, x: [_copy(out, x)],
    # A literal is recorded as a clone, and `Outline` needs to see it as one.
    _aten.clone.default: lambda out, x: [_copy(out, x) if isinstance(x, Temporary) else None],
    _aten.copy_.default: lambda out, _, source, *rest: [_copy(out, source)],
    _aten.neg.default: _with_number(Arithmetic.MULTIPLY, -1),
    _aten.relu.default: _with_number(Arithmetic.MAXIMUM, 0),
    _aten.pow.Tensor_Scalar: _square,
    _aten.zeros_like.default: _fill(0),
    _aten.ones_like.default: _fill(1),
    _aten.cat.default: _cat,
    _aten.stack.default: _stack,
    _aten.embedding.default: _embedding,
}
