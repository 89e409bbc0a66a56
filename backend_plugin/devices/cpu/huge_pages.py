"""Memory for packed weights, in 2 MB pages: streaming through small ones waits on the TLB."""

import math
import mmap

import torch
from torch import Tensor

from backend_plugin.core.log import optional_step

_REGION_BYTES = 64 * 2**20
_CACHE_LINE_BYTES = 64


class HugePages:
    """Tensors share regions, since many are smaller than a page. A region lasts as long as any of
    its tensors, and its unused end takes no memory."""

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
    with optional_step("put the weights in huge pages"):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages
