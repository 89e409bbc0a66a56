"""A decode rank: fetches its share of each request's cache, and copies it into its blocks."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from backend_plugin.core.log import logger
from backend_plugin.system.capture_lock import CAPTURE_LOCK
from backend_plugin.transfer.background import Background
from backend_plugin.transfer.channel import (
    REQUEST_ENDED,
    Address,
    Channel,
    Refusal,
    RequestEndedError,
    TransferError,
    connect,
)
from backend_plugin.transfer.exchange import (
    Heartbeat,
    Landed,
    Offer,
    Place,
    Prompt,
    Pull,
    Sent,
    Want,
    Written,
)
from backend_plugin.transfer.layout import (
    PIECE_BYTES,
    Describe,
    Description,
    RankLayout,
    Share,
    assign_shares,
    require_compatible,
)
from backend_plugin.transfer.mooncake import Transport
from backend_plugin.transfer.outcome import Outcome
from backend_plugin.transfer.rank_cache import BlockTables, CachedLayer
from backend_plugin.transfer.staging import Staging


@dataclass(frozen=True)
class Load:
    request_id: str
    prompt: Prompt
    producer: Address
    cached_tokens: int  # the decode instance's own prefix hit
    blocks: BlockTables


class Receiver:
    """The engine's thread calls the public methods. The rest run on the background thread."""

    def __init__(
        self,
        layout: RankLayout,
        layers: Mapping[str, CachedLayer],
        rank: int,
        ranks: int,
        transport: Transport,
        background: Background,
        fence: Callable[[], Callable[[], None]],
    ) -> None:
        self._layout, self._layers, self._rank, self._ranks = layout, layers, rank, ranks
        self._transport, self._background = transport, background
        self._fence = fence
        self._staging = Staging(transport)
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._outcomes: dict[str, Outcome] = {}  # of the running tasks
        self._finished: deque[Outcome] = deque()

    def start(self, load: Load) -> None:
        """Starts a load. The device must already have been told to zero the load's blocks."""
        self._background.soon(self._start, load, self._fence())

    def cancel(self, request_id: str, reason: str) -> None:
        self._background.soon(self._cancel, request_id, reason)

    def withdraw(self, request_id: str) -> None:
        """Ends a load whose request has ended, and tells the prefill ranks that it is no fault.

        Each connection stays open until it is next due to send, at most a heartbeat later.
        Closing it sooner could fail a write, which the prefill rank would count as a fault.
        """
        self._background.soon(self._withdraw, request_id)

    def take_finished(self) -> list[Outcome]:
        """Loads that have ended. Nothing touches their blocks any more."""
        return [self._finished.popleft() for _ in range(len(self._finished))]

    def _start(self, load: Load, fence: Callable[[], None]) -> None:
        outcome, start = Outcome(load.request_id), time.monotonic()

        def report(task: asyncio.Task[None]) -> None:
            del self._tasks[load.request_id], self._outcomes[load.request_id]
            outcome.seconds = time.monotonic() - start
            try:
                task.result()
            except (asyncio.CancelledError, Exception) as error:
                outcome.fail(_reason(error))
            self._finished.append(outcome)

        self._outcomes[load.request_id] = outcome
        task = self._tasks[load.request_id] = asyncio.create_task(self._load(load, fence, outcome))
        task.add_done_callback(report)

    def _cancel(self, request_id: str, reason: str) -> None:
        if task := self._tasks.get(request_id):
            task.cancel(reason)

    def _withdraw(self, request_id: str) -> None:
        if outcome := self._outcomes.get(request_id):
            outcome.fail(REQUEST_ENDED, cancelled=True)

    async def _load(self, load: Load, fence: Callable[[], None], outcome: Outcome) -> None:
        # The layout is fetched for each load, as the prefill instance may restart with another.
        async with connect(
            load.producer, self._background.token, self._background.timeout
        ) as asked:
            asked.send(Describe())
            description: Description = await asked.receive(Description)
        layouts = [layout for _, layout in description.ranks]
        require_compatible(self._layout, layouts)
        shares = assign_shares(self._layout, layouts, self._rank)
        fence()
        async with asyncio.TaskGroup() as pulls:
            for (address, _), its_shares in zip(description.ranks, shares, strict=True):
                pulls.create_task(self._pull(address, its_shares, load, outcome))

    async def _pull(
        self, address: Address, shares: Sequence[Share], load: Load, outcome: Outcome
    ) -> None:
        async with connect(address, self._background.token, self._background.timeout) as channel:
            try:
                await self._take_all(channel, shares, load, outcome)
            except RequestEndedError as error:
                # Raising would cancel the pulls from the other ranks, and those ranks would see a
                # closed connection instead of the reason.
                outcome.fail(str(error), cancelled=True)
                channel.send(Refusal(REQUEST_ENDED))

    async def _take_all(
        self, channel: Channel, shares: Sequence[Share], load: Load, outcome: Outcome
    ) -> None:
        missing = [self._missing_rows(share, load) for share in shares]
        wants = [Want(share, rows.start) for share, rows in zip(shares, missing, strict=True)]
        channel.send(Pull(load.prompt, self._ranks, self._transport.address, wants))
        while True:
            message: Offer | Heartbeat | Sent = await channel.receive(Offer | Heartbeat | Sent)
            if isinstance(message, Sent):
                break
            if outcome.cancelled:
                raise RequestEndedError
            if isinstance(message, Heartbeat):
                channel.send(message)
                continue
            index, count = message.want, message.rows
            if index >= len(missing) or count > len(missing[index]):
                raise TransferError(f"{channel.peer} offered rows that were not asked for")
            size = await self._take(channel, shares[index], missing[index][:count], load)
            outcome.bytes += size
            missing[index] = missing[index][count:]
        if any(missing):
            raise TransferError(f"{channel.peer} ended before it had sent everything")
        channel.send(Landed())

    def _missing_rows(self, share: Share, load: Load) -> range:
        layer = self._layers[share.layer]
        cached = load.cached_tokens // layer.shard.row_tokens if layer.shard.row_tokens else 0
        first = max(cached, layer.first_held_row(load.blocks))
        return range(first, layer.shard.rows(load.prompt.tokens))

    async def _take(self, channel: Channel, share: Share, rows: range, load: Load) -> int:
        layer = self._layers[share.layer]
        if (size := len(rows) * layer.row_bytes(share)) > PIECE_BYTES:
            raise TransferError(f"{channel.peer} offered {size} bytes; the limit is {PIECE_BYTES}")
        async with self._staging.borrow() as buffer:
            with buffer.in_flight():
                channel.send(Place(buffer.address))
                await channel.receive(Written)
            with CAPTURE_LOCK:
                pairs = layer.pair_rows(share, rows, load.blocks, load.prompt.tokens, buffer.bytes)
                for cached, staged in pairs:
                    cached.copy_(staged)
            # On an asynchronous device, the copies must finish before the buffer is reused.
            self._fence()()
        return size


def _reason(error: BaseException) -> str:
    if isinstance(error, BaseExceptionGroup):
        return _reason(error.exceptions[0])
    if not isinstance(error, TransferError | asyncio.CancelledError):
        logger.error("A KV transfer failed unexpectedly.", exc_info=error)
    return str(error) or type(error).__name__
