"""Allocates packed weights in 2 MB pages, because streaming 4 KB pages stalls on TLB misses."""

import math
import mmap

import torch
from torch import Tensor

from backend_plugin.core.log import best_effort

# A tensor of more than a quarter of this gets a mapping of its own.
_REGION_BYTES = 64 * 2**20
_CACHE_LINE_BYTES = 64


class HugePages:
    """Many weights are smaller than a huge page, so tensors share large mappings, called regions.

    A region lasts as long as any of its tensors. Its unused end is never touched, and so takes no
    memory.
    """

    def __init__(self) -> None:
        self._region: mmap.mmap | None = None
        self._used = 0

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        count = math.prod(shape)
        size = count * dtype.itemsize
        if count == 0:
            return torch.empty(shape, dtype=dtype)
        if size > _REGION_BYTES // 4:
            return torch.frombuffer(_map(size), dtype=dtype).view(shape)
        if self._region is None or self._used + size > _REGION_BYTES:
            self._region, self._used = _map(_REGION_BYTES), 0
        tensor = torch.frombuffer(self._region, dtype=dtype, count=count, offset=self._used)
        self._used += size + -size % _CACHE_LINE_BYTES
        return tensor.view(shape)


def _map(size: int) -> mmap.mmap:
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with best_effort("put the weights in huge pages"):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages
