"""Turns a recording into a program that can run. csrc/replay/replay.h describes the encoding."""

import itertools
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from backend_plugin.devices.cpu.extension import Extension
from backend_plugin.devices.cpu.replay.native_ops import with_native_op
from backend_plugin.devices.cpu.replay.recorder import (
    OUR_NAMESPACE,
    Call,
    MetadataTensor,
    Recording,
    Temporary,
    leaves,
    map_leaves,
)

# In the order of DType, in csrc/common/dtype.h.
_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.int32, torch.int64, torch.int8)
_DTYPE_NUMBERS = {dtype: number for number, dtype in enumerate(_DTYPES)}

# Buffers by size. Programs that run one at a time can share them, since each copies its output.
BufferPool = dict[int, list[Tensor]]


class Program:
    """Each unbroken sequence of our ops is one call to C++. torch's ops are called from Python."""

    def __init__(
        self,
        recording: Recording,
        metadata: Sequence[Tensor],
        extension: Extension,
        pool: BufferPool | None = None,
    ) -> None:
        self._extension = extension
        self._buffers = _allocate(recording, {} if pool is None else pool)
        self._metadata = [_describe(tensor) for tensor in metadata]
        self._described: dict[Any, tuple[NDArray[np.int64], Tensor]] = {}
        self._inputs = [self._tensor(view) for view in recording.inputs]
        self._output = map_leaves(self._tensor, recording.output)
        self._calls: list[Callable[[], Any]] = []
        recorded = map(with_native_op, recording.calls)
        for namespace, calls in itertools.groupby(recorded, lambda call: call.op.namespace):
            if namespace == OUR_NAMESPACE:
                self._calls.append(extension.replay_function(self._encode(calls)))
            else:
                self._calls.extend(map(self._torch_call, calls))

    def run(self, inputs: Sequence[Tensor], metadata: Sequence[Tensor]) -> Any:
        for own, given in zip(self._inputs, inputs, strict=True):
            own.copy_(given)
        for description, tensor in zip(self._metadata, metadata, strict=True):
            description[:] = _description(tensor)
        for call in self._calls:
            call()
        return map_leaves(Tensor.clone, self._output)

    def _tensor(self, value: Any) -> Any:
        if not isinstance(value, Temporary):
            return value
        elements = self._buffers[value.buffer].view(value.dtype)
        return elements.as_strided(value.shape, value.strides, value.offset)

    def _torch_call(self, call: Call) -> Callable[[], Any]:
        kwargs = {name: map_leaves(self._tensor, value) for name, value in call.kwargs.items()}
        compute = partial(call.op, *map_leaves(self._tensor, call.args), **kwargs)
        if not any(call.results):
            return compute
        targets = [self._tensor(result) for result in call.results]

        def compute_and_copy() -> None:
            for target, result in zip(targets, leaves(compute()), strict=True):
                if target is not None:
                    target.copy_(result)

        return compute_and_copy

    def _encode(self, calls: Iterable[Call]) -> NDArray[np.int64]:
        words = []
        for call in calls:
            words.append(self._extension.op_numbers[call.op.overloadpacket.__name__])
            # torch leaves out trailing arguments that have their default.
            defaults = [left.default_value for left in call.op._schema.arguments[len(call.args) :]]
            words.extend(map(self._word, [*call.args, *defaults]))
        return np.array(words, np.int64)

    def _word(self, value: Any) -> int:
        if isinstance(value, MetadataTensor):
            return self._metadata[value.number].ctypes.data
        if isinstance(value, Temporary | Tensor):
            # Most layers use the same views of the same buffers, so each is described only once.
            key: Any = id(value)
            if isinstance(value, Temporary):
                key = value._replace(buffer=id(self._buffers[value.buffer]))
            if key not in self._described:
                tensor = self._tensor(value)
                self._described[key] = _describe(tensor), tensor
            return self._described[key][0].ctypes.data
        if isinstance(value, float):
            return struct.unpack("q", struct.pack("d", value))[0]
        return int(value or 0)


def _allocate(recording: Recording, pool: BufferPool) -> dict[int, Tensor]:
    """Gives each buffer its memory, taken from a buffer that is no longer used where possible.

    Successive layers then work in the same memory, which is still in the CPU's caches.
    """
    moments = [
        {view.buffer for view in recording.inputs},
        *(call.buffers for call in recording.calls),
        recording.output_buffers,
    ]
    last_use = {buffer: moment for moment, used in enumerate(moments) for buffer in used}
    memory: dict[int, Tensor] = {}
    unused = defaultdict(list, {size: buffers[::-1] for size, buffers in pool.items()})
    for moment, used in enumerate(moments):
        for buffer in used - memory.keys():
            # A power of two, so that programs for different numbers of tokens can share it.
            size = 1 << max(recording.buffer_bytes[buffer] - 1, 63).bit_length()
            if not unused[size]:
                unused[size].append(torch.zeros(size, dtype=torch.int8))
                pool.setdefault(size, []).append(unused[size][0])
            memory[buffer] = unused[size].pop()
        for buffer in used:
            if last_use[buffer] == moment:
                unused[len(memory[buffer])].append(memory[buffer])
    return memory


def _description(tensor: Tensor) -> tuple[int, ...]:
    dtype = _DTYPE_NUMBERS.get(tensor.dtype, len(_DTYPES))
    return (tensor.data_ptr(), dtype, tensor.dim(), *tensor.shape, *tensor.stride())


def _describe(tensor: Tensor) -> NDArray[np.int64]:
    return np.array(_description(tensor), np.int64)
