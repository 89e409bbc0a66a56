"""Encodes calls to our ops for C++. csrc/replay/replay.h describes the encoding."""

import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from backend_plugin.devices.cpu.extension import Extension
from backend_plugin.devices.cpu.replay.recorder import Call, Count, MetadataTensor, Temporary
from backend_plugin.devices.cpu.replay.workspace import Layout, as_line

# In the order of DType, in csrc/common/dtype.h.
_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.int32, torch.int64, torch.int8)
_DTYPE_NUMBERS = {dtype: number for number, dtype in enumerate(_DTYPES)}

# A word is the sum of a constant, a multiple of the tokens, and perhaps the address of the
# workspace or that of the words themselves. These are its four coefficients.
_Word = tuple[int, int, int, int]


class EncodedCalls:
    """Runs of calls, with the descriptions of their tensors, in one array of words.

    It is cheap to point them at another number of tokens or another workspace.
    """

    def __init__(
        self,
        runs: Sequence[Sequence[Call]],
        layout: Layout,
        metadata: Sequence[Tensor],
        extension: Extension,
    ) -> None:
        self._runs, self._layout = runs, layout  # the calls keep their weights alive
        self._metadata = [np.array(_description(tensor), np.int64) for tensor in metadata]
        self._pending: list[_Word] = []
        self._described: dict[Any, int] = {}
        spans = [self._append([*self._encode(run, extension)]) for run in runs]
        self._coefficients = np.array(self._pending, np.int64).reshape(-1, 4).T.copy()
        del self._pending, self._described
        self._words = np.empty_like(self._coefficients[0])
        self._coefficients[0] += self._coefficients[3] * self._words.ctypes.data
        self._bound: tuple[int, int] | None = None
        self.functions: list[Callable[[], None]] = [
            extension.replay_function(self._words[span]) for span in spans
        ]

    def bind(self, tokens: int, workspace: Tensor, metadata: Sequence[Tensor]) -> None:
        if self._bound != (wanted := (tokens, workspace.data_ptr())):
            bases, slopes, in_workspace, _ = self._coefficients
            self._words[:], self._bound = bases + slopes * tokens + in_workspace * wanted[1], wanted
        for description, tensor in zip(self._metadata, metadata, strict=True):
            description[:] = _description(tensor)

    def _append(self, words: Sequence[_Word]) -> slice:
        self._pending += words
        return slice(len(self._pending) - len(words), len(self._pending))

    def _encode(self, calls: Sequence[Call], extension: Extension) -> Iterable[_Word]:
        for call in calls:
            yield _plain(extension.op_numbers[call.op.overloadpacket.__name__])
            # torch leaves out trailing arguments that have their default.
            defaults = [left.default_value for left in call.op._schema.arguments[len(call.args) :]]
            yield from map(self._word, [*call.args, *defaults])

    def _word(self, value: Any) -> _Word:
        if isinstance(value, MetadataTensor):
            return _plain(self._metadata[value.number].ctypes.data)
        if isinstance(value, Temporary | Tensor):
            # Most layers use the same views of the same memory, so each is described only once.
            key = id(value) if isinstance(value, Tensor) else self._place_of(value)
            if key not in self._described:
                self._described[key] = self._append(self._describe(value)).start
            return self._described[key] * np.int64().itemsize, 0, 0, 1
        if isinstance(value, float):
            return _plain(struct.unpack("q", struct.pack("d", value))[0])
        return _plain(value or 0)

    def _place_of(self, view: Temporary) -> tuple[Any, ...]:
        return self._layout.offsets[view.buffer], *view[1:]

    def _describe(self, tensor: Temporary | Tensor) -> list[_Word]:
        if isinstance(tensor, Tensor):
            return [*map(_plain, _description(tensor))]
        start, offset = self._layout.offsets[tensor.buffer], as_line(tensor.offset)
        size = tensor.dtype.itemsize
        address = start.base + offset.base * size, start.slope + offset.slope * size, 1, 0
        rest = _dtype_number(tensor.dtype), len(tensor.shape), *tensor.shape, *tensor.strides
        return [address, *map(_plain, rest)]


def _plain(count: Count) -> _Word:
    return *as_line(count), 0, 0


def _dtype_number(dtype: torch.dtype) -> int:
    return _DTYPE_NUMBERS.get(dtype, len(_DTYPES))


def _description(tensor: Tensor) -> tuple[int, ...]:
    dtype = _dtype_number(tensor.dtype)
    return (tensor.data_ptr(), dtype, tensor.dim(), *tensor.shape, *tensor.stride())
