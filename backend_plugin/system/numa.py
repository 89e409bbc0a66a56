"""Keeps a process's memory on some NUMA nodes, or spreads it over them, as numactl would."""

import ctypes
import os
import platform
from collections.abc import Collection, Sequence
from dataclasses import dataclass

_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237}  # system call numbers
_GET_MEMPOLICY = {"x86_64": 239, "aarch64": 236}
_MPOL_DEFAULT, _MPOL_BIND, _MPOL_INTERLEAVE = 0, 2, 3

_libc = ctypes.CDLL(None, use_errno=True)


@dataclass(frozen=True)
class NumaBinding:
    """What --numa-bind asks for. Each list has an entry for each rank on the machine."""

    nodes: Sequence[int] | None = None
    cpus: Sequence[str] | None = None


def bind_memory(nodes: Collection[int]) -> None:
    """Take new pages only from `nodes`, even if that means dropping some of the page cache.

    By default Linux turns to another node as soon as the page cache has filled the nearest one.
    """
    _set_policy(_MPOL_BIND, nodes)


def interleave_memory(nodes: Collection[int]) -> None:
    """Spread new pages over `nodes`, so that every memory controller feeds the threads.

    A policy that is already set, as by numactl, is left alone.
    """
    mode = ctypes.c_int()
    _system_call(_GET_MEMPOLICY, ctypes.byref(mode), None, 0, None, 0)
    if mode.value == _MPOL_DEFAULT:
        _set_policy(_MPOL_INTERLEAVE, nodes)


def _set_policy(mode: int, nodes: Collection[int]) -> None:
    """It applies to this thread, and to those that it starts from now on."""
    words = max(nodes) // 64 + 1
    mask = sum(1 << node for node in nodes).to_bytes(words * 8, "little")
    _system_call(_SET_MEMPOLICY, mode, mask, words * 64 + 1)


def _system_call(numbers: dict[str, int], *arguments: object) -> None:
    if platform.machine() not in numbers:
        raise OSError(f"the call's number on {platform.machine()} is unknown")
    widened = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    if _libc.syscall(ctypes.c_long(numbers[platform.machine()]), *widened) != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
