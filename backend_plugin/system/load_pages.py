"""Advice to the kernel that makes loading a checkpoint faster, and its peak of memory lower."""

import ctypes
import mmap
from collections.abc import Iterable, Iterator
from pathlib import Path

from torch import Tensor

from backend_plugin.core.log import best_effort

_BYTES_BETWEEN_RELEASES = 64 * 2**20


def prefer_huge_pages(parameters: Iterable[Tensor]) -> None:
    """Call this before the parameters are filled.

    Faulting in small pages would take longer than reading the checkpoint.
    """
    with best_effort("load the weights into huge pages"):
        for parameter in parameters:
            if parameter.is_cpu:
                start, lead = parameter.data_ptr(), -parameter.data_ptr() % mmap.PAGESIZE
                _advise(start + lead, start + parameter.nbytes, mmap.MADV_HUGEPAGE)


def without_mapped_pages(weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Keeps a mapped checkpoint from staying in the process's memory beside the loaded weights.

    It yields copies of the tensors, because a write to a mapped page would be lost when the page
    is dropped.
    """
    touched = 0
    for name, weight in weights:
        copy = weight.clone()
        touched += weight.nbytes
        if touched >= _BYTES_BETWEEN_RELEASES:
            touched = 0
            with best_effort("release the checkpoint's pages"):
                _release_file_at(weight.data_ptr())
        yield name, copy


def return_freed_memory() -> None:
    """glibc keeps a freed tensor's pages if the tensor lay in its heap, as small ones do."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _release_file_at(address: int) -> None:
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, _, _, _, inode = line.split(maxsplit=5)[:5]
        start, end = (int(bound, 16) for bound in span.split(b"-"))
        if start <= address < end and int(inode):
            _advise(start, end, mmap.MADV_DONTNEED)


def _advise(start: int, end: int, advice: int) -> None:
    if end > start:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), advice)
