"""Places a recording's buffers in one run of memory, whose size follows the pass's tokens."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from backend_plugin.devices.cpu.replay.recorder import Count, PerToken, Recording

_CACHE_LINE_BYTES = 64


class Layout(NamedTuple):
    offsets: dict[int, PerToken]  # in bytes, by buffer
    size: PerToken


def as_line(count: Count) -> PerToken:
    return count if isinstance(count, PerToken) else PerToken(count, 0)


def count_at(count: Count, tokens: int) -> int:
    return count.base + count.slope * tokens if isinstance(count, PerToken) else count


def lay_out(recording: Recording) -> Layout:
    """A buffer takes the place of one of its size that is no longer used, where possible.

    Successive layers then work in the same memory, which is still in the CPU's caches.
    """
    moments = [
        {view.buffer for view in recording.inputs},
        *(call.buffers for call in recording.calls),
        recording.output_buffers,
    ]
    last_use = {buffer: moment for moment, used in enumerate(moments) for buffer in used}
    sizes = [
        PerToken(*(part + -part % _CACHE_LINE_BYTES for part in as_line(size)))
        for size in recording.buffer_bytes
    ]
    offsets: dict[int, PerToken] = {}
    unused, end = defaultdict[PerToken, list[PerToken]](list), PerToken(0, 0)
    for moment, used in enumerate(moments):
        for buffer in used - offsets.keys():
            if not unused[size := sizes[buffer]]:
                unused[size].append(end)
                end = PerToken(end.base + size.base, end.slope + size.slope)
            offsets[buffer] = unused[size].pop()
        for buffer in used:
            if last_use[buffer] == moment:
                unused[sizes[buffer]].append(offsets[buffer])
    return Layout(offsets, end)


class Workspace:
    """Memory for programs that run one at a time. Each copies its output, so they can share it."""

    def __init__(self) -> None:
        self._memory = torch.empty(0, dtype=torch.int8)

    def at_least(self, size: int) -> Tensor:
        if size > len(self._memory):
            # Programs keep the memory that they were given. Doubling bounds the total of that.
            self._memory = torch.empty(1 << (size - 1).bit_length(), dtype=torch.int8)
        return self._memory
