"""Takes the page faults of fresh KV cache memory on several threads at once.

Otherwise a forward pass takes them one layer at a time, while the other threads wait. In a virtual
machine, where the hypervisor must find the pages too, that can cost a tenth of a prefill.
"""

import ctypes
import mmap
from collections.abc import Sequence
from contextlib import suppress
from threading import Thread

from torch import Tensor

# Linux before 5.14 refuses this advice. The forward pass then takes the faults itself.
_MADV_POPULATE_WRITE = 23
# More threads would take longer to start than they save.
_MOST_THREADS = 8

# ctypes releases the GIL during a call, which `mmap.madvise` does not.
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def make_resident(tensors: Sequence[Tensor], threads: int) -> None:
    """Fault in the tensors' pages. It writes nothing, so a KV transfer may be filling them."""
    spans = iter([_pages_of(tensor) for tensor in tensors if tensor.numel()])

    def populate() -> None:
        for start, size in spans:
            _madvise(start, size, _MADV_POPULATE_WRITE)

    helpers = []
    # Starting a thread fails under a limit on tasks, and in some Pythons after the main thread has
    # ended. The calling thread then does the work alone.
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
