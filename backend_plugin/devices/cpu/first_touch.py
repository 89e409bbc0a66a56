"""Takes the page faults of fresh memory on several threads at once.

Left to a step, they come one layer at a time, while the other threads wait. In a virtual machine,
where the host must find the pages too, that can be a tenth of a prefill.
"""

import ctypes
import mmap
from collections.abc import Sequence
from contextlib import suppress
from threading import Thread

from torch import Tensor

_MADV_POPULATE_WRITE = 23  # Linux refuses it before 5.14, and the step then takes the faults
_MOST_THREADS = 8  # more would cost more to start than they save

_madvise = ctypes.CDLL(None).madvise  # unlike mmap's, it lets other threads run
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def make_resident(tensors: Sequence[Tensor], threads: int) -> None:
    """Nothing is written, so a transfer may be filling the same pages."""
    spans = iter([_pages_of(tensor) for tensor in tensors if tensor.numel()])

    def populate() -> None:
        for start, size in spans:
            _madvise(start, size, _MADV_POPULATE_WRITE)

    helpers = []
    # No thread starts under a limit on tasks, or in some Pythons once the main one has ended.
    with suppress(RuntimeError):
        for _ in range(min(threads, _MOST_THREADS) - 1):
            helper = Thread(target=populate)
            helper.start()
            helpers.append(helper)
    populate()
    for helper in helpers:
        helper.join()


def _pages_of(tensor: Tensor) -> tuple[int, int]:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    elements = 1 + sum((size - 1) * stride for size, stride in steps)
    lead = tensor.data_ptr() % mmap.PAGESIZE
    return tensor.data_ptr() - lead, lead + elements * tensor.itemsize
