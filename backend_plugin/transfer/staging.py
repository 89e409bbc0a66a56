"""Buffers in CPU memory for KV data in transit. A peer can read or write nothing else."""

import asyncio
import mmap
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import torch

from backend_plugin.transfer.layout import PIECE_BYTES
from backend_plugin.transfer.mooncake import Transport

MAX_BUFFERS = 64


class Buffer:
    def __init__(self) -> None:
        self.pages = mmap.mmap(-1, PIECE_BYTES, flags=mmap.MAP_PRIVATE)
        self.bytes = torch.frombuffer(self.pages, dtype=torch.uint8)
        self.address = self.bytes.data_ptr()
        self.settled = True

    @contextmanager
    def in_flight(self) -> Iterator[None]:
        """Surrounds a write. After an exception it may still happen, so the buffer is retired."""
        self.settled = False
        yield
        self.settled = True


# Mooncake's threads hold raw addresses and outlive the engine, so no buffer may be unmapped.
_NEVER_UNMAPPED: list[Buffer] = []


class Staging:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._room = asyncio.Semaphore(MAX_BUFFERS)
        self._free: list[Buffer] = []
        self._retired: deque[Buffer] = deque(maxlen=MAX_BUFFERS)

    @asynccontextmanager
    async def borrow(self) -> AsyncIterator[Buffer]:
        async with self._room:
            buffer = self._free.pop() if self._free else self._create()
            try:
                yield buffer
            finally:
                if buffer.settled:
                    self._free.append(buffer)
                else:
                    self._retire(buffer)

    def _create(self) -> Buffer:
        buffer = Buffer()
        self._transport.register(buffer.address, PIECE_BYTES)
        _NEVER_UNMAPPED.append(buffer)
        return buffer

    def _retire(self, buffer: Buffer) -> None:
        """Nothing can cancel a Mooncake write, so its addresses are never used again.

        Its pages go back to the system, as do those of earlier retired buffers, which a late write
        may have touched since.
        """
        self._transport.unregister(buffer.address)
        self._retired.append(buffer)
        for old in self._retired:
            old.pages.madvise(mmap.MADV_DONTNEED)
