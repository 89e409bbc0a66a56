"""Keeps a mapped checkpoint from staying in the process's memory beside the loaded weights."""

import ctypes
import mmap
from collections.abc import Iterable, Iterator
from pathlib import Path

from torch import Tensor

from backend_plugin.core.log import optional_step

_BYTES_BETWEEN_RELEASES = 64 * 2**20


def without_mapped_pages(weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Yields copies, so that nothing ever writes to the pages. They stay in the page cache."""
    touched = 0
    for name, weight in weights:
        copy = weight.clone()
        touched += weight.nbytes
        if touched >= _BYTES_BETWEEN_RELEASES:
            touched = 0
            with optional_step("release the checkpoint's pages"):
                _release_file_at(weight.data_ptr())
        yield name, copy


def _release_file_at(address: int) -> None:
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, _, _, _, inode = line.split(maxsplit=5)[:5]
        start, end = (int(bound, 16) for bound in span.split(b"-"))
        if start <= address < end and int(inode):
            size = ctypes.c_size_t(end - start)
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), size, mmap.MADV_DONTNEED)
