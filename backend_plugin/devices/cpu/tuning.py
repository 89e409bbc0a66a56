"""A worker's memory settings, which would otherwise need numactl and a preloaded allocator."""

import ctypes
import os
import platform

_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237}  # system call numbers
_MPOL_DEFAULT, _MPOL_INTERLEAVE = 0, 3
_GET_MEMPOLICY = {"x86_64": 239, "aarch64": 236}
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
# Free memory at the top of the heap is returned to the system only beyond this much.
_KEPT_HEAP_BYTES = 2**30

_libc = ctypes.CDLL(None, use_errno=True)


def interleave_memory(nodes: list[int]) -> None:
    """Spread new pages over `nodes`, so that every memory controller feeds the threads.

    A policy that the user set, as with numactl, is left alone.
    """
    mode = ctypes.c_int()
    _system_call(_GET_MEMPOLICY, ctypes.byref(mode), None, 0, None, 0)
    if mode.value == _MPOL_DEFAULT:
        words = max(nodes) // 64 + 1
        mask = sum(1 << node for node in nodes).to_bytes(words * 8, "little")
        _system_call(_SET_MEMPOLICY, _MPOL_INTERLEAVE, mask, words * 64 + 1)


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


def _system_call(numbers: dict[str, int], *arguments: object) -> None:
    if platform.machine() not in numbers:
        raise OSError(f"the call's number on {platform.machine()} is unknown")
    widened = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    if _libc.syscall(ctypes.c_long(numbers[platform.machine()]), *widened) != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
