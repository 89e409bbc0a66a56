"""A worker's settings of malloc, which would otherwise need a preloaded allocator."""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
# Free memory at the top of the heap is returned to the system only beyond this much.
_KEPT_HEAP_BYTES = 2**30

_libc = ctypes.CDLL(None)


def release_freed_memory() -> None:
    """Return to the system what malloc now holds unused, such as the buffers of loading."""
    _require_glibc()
    _libc.malloc_trim(0)


def keep_freed_memory() -> None:
    """Have malloc keep freed memory for reuse, which raises the process's resident memory.

    By default glibc returns each large tensor's pages to the system, and the next forward pass
    pays for faulting them in again. glibc has no call that restores its defaults.
    """
    _require_glibc()
    _libc.mallopt(_M_MMAP_MAX, 0)
    _libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_HEAP_BYTES)


def _require_glibc() -> None:
    if not hasattr(_libc, "mallopt") or not hasattr(_libc, "malloc_trim"):
        raise OSError("this C library is not glibc")
