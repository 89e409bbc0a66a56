"""Lets running requests finish while the proxy stops, and ends the rest with an error."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

from backend_plugin.proxy.errors import ProxyError


class Drain:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._running = 0
        self._idle = asyncio.Event()
        self._waits: set[asyncio.Timeout] = set()
        self._is_over = False

    @contextmanager
    def request(self) -> Iterator[None]:
        self._running += 1
        self._idle.clear()
        try:
            yield
        finally:
            self._running -= 1
            if not self._running:
                self._idle.set()

    @asynccontextmanager
    async def interruptible(self) -> AsyncIterator[None]:
        """Interrupts its block with a ProxyError at the shutdown timeout. It must not be nested."""
        wait = asyncio.timeout(0 if self._is_over else None)
        try:
            async with wait:
                self._waits.add(wait)
                yield
        except TimeoutError:
            if not wait.expired():
                raise
            raise ProxyError(
                503,
                f"The proxy is shutting down, and the request did not finish in {self._seconds:g} "
                "s, its --shutdown-timeout.",
            ) from None
        finally:
            self._waits.discard(wait)

    async def run(self) -> None:
        """Waits for the running requests until the shutdown timeout, then interrupts the rest."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self._seconds):
                while self._running:
                    await self._idle.wait()
        self._is_over = True
        for wait in self._waits:
            wait.reschedule(0)
