"""Exchanges tensors between the ranks of one machine, through memory that they share."""

import fcntl
import mmap
import os
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from backend_plugin.core.device import FLOATING_DTYPES

# What each rank may write in a round. A larger tensor takes several rounds, and each round's part
# stays in the last-level cache between its writer and its readers.
_SHARE_BYTES = 2**20
_HEADER_BYTES = 128 * 2**10  # enough for the statuses of 1,024 ranks


class SharedSegment:
    """A `Collectives`. csrc/collective/group.h describes the protocol."""

    def __init__(self, descriptor: int, rank: int, ranks: int, timeout_seconds: float) -> None:
        self._file, self._ranks = os.fdopen(descriptor, "r+b"), ranks
        self._segment = torch.frombuffer(mmap.mmap(descriptor, 0), dtype=torch.int8)
        # The kernel drops the lock when this process ends, which is how the others find that out.
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, rank)
        self._member = torch.tensor([rank, ranks, descriptor, int(1e3 * timeout_seconds)])

    def all_reduce(self, x: Tensor) -> Tensor | None:
        if x.dtype not in FLOATING_DTYPES or not x.dim():
            return None
        out = x.new_empty(x.shape)
        torch.ops.backend_plugin.all_reduce.default(
            out, x.contiguous(), self._segment, self._member
        )
        return out

    def all_gather(self, x: Tensor, dim: int) -> Tensor | None:
        if x.dtype not in (*FLOATING_DTYPES, torch.int32, torch.int64, torch.int8):
            return None
        dim, shape = dim % x.dim(), list(x.shape)
        shape[dim] *= self._ranks
        out = x.new_empty(shape)
        torch.ops.backend_plugin.all_gather.default(
            out, x.contiguous(), dim, self._segment, self._member
        )
        return out


def share_segment(
    rank: int, gather: Callable[[Any], list[Any]], timeout_seconds: float
) -> SharedSegment | None:
    """None, on every rank, unless all of them can open the first one's memory.

    The memory has no name in /dev/shm, so it needs no room there and cannot be left behind.
    """
    ranks, descriptor, offer, segment = len(gather(None)), None, None, None
    with suppress(OSError):
        if rank == 0:
            name = f"backend-plugin-{secrets.token_hex(8)}"
            descriptor = os.memfd_create(name)
            os.ftruncate(descriptor, _HEADER_BYTES + 2 * ranks * _SHARE_BYTES)
            offer = f"/proc/{os.getpid()}/fd/{descriptor}", name
    offer = gather(offer)[0]
    with suppress(OSError):
        # On another machine or in another container, that path is missing or is some other file.
        if rank > 0 and offer and offer[1] in os.readlink(offer[0]):
            descriptor = os.open(offer[0], os.O_RDWR)
        if offer and descriptor is not None:
            segment = SharedSegment(descriptor, rank, ranks, timeout_seconds)
    return segment if all(gather(segment is not None)) else None
