"""A prefiller rank: sends each layer's new rows while later layers compute."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress

from backend_plugin.system.capture_lock import CAPTURE_LOCK
from backend_plugin.transfer.background import Background
from backend_plugin.transfer.channel import (
    MAX_CONNECTIONS,
    REQUEST_ENDED,
    Address,
    Channel,
    RequestEndedError,
    TransferError,
)
from backend_plugin.transfer.exchange import (
    HEARTBEAT_SECONDS,
    Heartbeat,
    Landed,
    Offer,
    Place,
    Pull,
    Sent,
    Want,
    Written,
)
from backend_plugin.transfer.layout import PIECE_BYTES, Share
from backend_plugin.transfer.mooncake import Transport
from backend_plugin.transfer.outcome import Outcome
from backend_plugin.transfer.outgoing import Outgoing, Prefill
from backend_plugin.transfer.rank_cache import CachedLayer
from backend_plugin.transfer.staging import Buffer, Staging


class Sender:
    """The engine's thread calls the public methods."""

    def __init__(
        self,
        layers: Mapping[str, CachedLayer],
        host: str,
        transport: Transport,
        background: Background,
        layerwise: bool = True,
    ) -> None:
        self._layerwise = layerwise
        self._layers, self._transport, self._background = layers, transport, background
        self._staging = Staging(transport)
        # Also held while blocks are read, so that none is given away under a copy.
        self._lock = threading.Lock()
        self._by_ticket: dict[str, Outgoing] = {}
        self._expired: deque[str] = deque(maxlen=MAX_CONNECTIONS)  # tickets
        # Tickets that a decoder gave back before their request came. It may still come.
        self._withdrawn: deque[str] = deque(maxlen=MAX_CONNECTIONS)
        self._computing: list[tuple[Outgoing, int]] = []
        self.address = background.listen(host, 0, self._serve)

    def begin_step(self, prefills: Sequence[Prefill], abandoned: Collection[str]) -> None:
        """Call before the step writes to any block. `abandoned` are tickets."""
        news = {prefill.prompt.ticket: prefill for prefill in prefills}
        with self._lock:
            for ticket in abandoned:
                if dropped := self._by_ticket.pop(ticket, None):
                    dropped.follow(None)
                    dropped.outcome.fail(REQUEST_ENDED, cancelled=True)
                    self._background.soon(dropped.wake)
            for ticket in news:
                self._outgoing(ticket)
            for ticket, outgoing in self._by_ticket.items():
                if ticket in news or not (outgoing.prefill and outgoing.prefill.finished):
                    outgoing.follow(news.get(ticket))
            self._computing = [
                (self._by_ticket[ticket], new.end)
                for ticket, new in news.items()
                if new.end and (self._layerwise or new.end >= new.prompt.tokens)
            ]

    def abandon(self, request_ids: Collection[str]) -> None:
        """These requests fail in this step. Call it before the pass, so that no row is sent."""
        with self._lock:
            for outgoing in self._by_ticket.values():
                if outgoing.outcome.request_id in request_ids:
                    outgoing.outcome.fail(REQUEST_ENDED, cancelled=True)
                    self._background.soon(outgoing.wake)
            self._computing = [
                (outgoing, end)
                for outgoing, end in self._computing
                if outgoing.outcome.request_id not in request_ids
            ]

    def layers_done(self, names: Collection[str], fence: Callable[[], Callable[[], None]]) -> None:
        """The step has written these layers' caches for the last time."""
        if not self._computing:
            return
        wait = fence()
        with self._lock:
            for outgoing, end in self._computing:
                outgoing.computed.update(dict.fromkeys(names, end))
                outgoing.fence = wait
                self._background.soon(outgoing.wake)

    def end_step(self, fence: Callable[[], Callable[[], None]]) -> None:
        for outgoing, end in self._computing:
            if outgoing.prefill and end >= outgoing.prefill.prompt.tokens:
                outgoing.prefill_ended = time.monotonic()
        self.layers_done(self._layers, fence)
        self._computing = []

    def take_finished(self) -> list[Outcome]:
        """Finished requests whose blocks may be freed."""
        finished, timeout = [], self._background.timeout
        with self._lock:
            for ticket, outgoing in list(self._by_ticket.items()):
                outcome = outgoing.outcome
                if outgoing.pulls or not (outgoing.prefill and outgoing.prefill.finished):
                    continue
                if not outgoing.complete and time.monotonic() - outgoing.idle_since > timeout:
                    outcome.failure = outcome.failure or f"no decoder asked within {timeout:g} s"
                    self._expired.append(ticket)
                if outgoing.complete or outcome.failure:
                    finished.append(self._by_ticket.pop(ticket).outcome)
        return finished

    def _outgoing(self, ticket: str) -> Outgoing:
        """The caller holds the lock."""
        if ticket not in self._by_ticket:
            self._by_ticket[ticket] = Outgoing()
            if ticket in self._withdrawn:
                self._by_ticket[ticket].outcome.fail(REQUEST_ENDED, cancelled=True)
        return self._by_ticket[ticket]

    async def _serve(self, channel: Channel) -> None:
        channel.peer = "the decoder"
        pull: Pull = await channel.receive(Pull)
        for want in pull.wants:
            self._check(want, pull.prompt.tokens)
        news, ticket, failure = asyncio.Event(), pull.prompt.ticket, "the prefiller had an error"
        cancelled = False
        with self._lock:
            if ticket in self._expired:
                raise TransferError("the decoder asked too late, and the cache is gone")
            outgoing = self._outgoing(ticket)
            outgoing.pulls.add(news)
        try:
            await self._send_all(channel, pull, outgoing, news)
            channel.send(Sent())
            await channel.receive(Landed)
            failure = ""
        except TransferError as error:
            failure, cancelled = str(error), isinstance(error, RequestEndedError)
            raise
        finally:
            with self._lock:
                outgoing.end_pull(news, pull.decoder_ranks, failure, cancelled=cancelled)
                # Nobody else will remove a ticket whose request never came.
                unclaimed = not outgoing.pulls and not outgoing.outcome.request_id
                if unclaimed and self._by_ticket.get(ticket) is outgoing:
                    del self._by_ticket[ticket]
                    if cancelled:
                        self._withdrawn.append(ticket)

    def _check(self, want: Want, tokens: int) -> None:
        share, layer = want.share, self._layers.get(want.share.layer)
        if not (
            layer
            and share.section < len(layer.shard.sections)
            and layer.shard.sections[share.section].holds(share.first_head, share.heads)
            and layer.row_bytes(share) <= PIECE_BYTES
            and want.first_row <= layer.shard.rows(tokens)
        ):
            raise TransferError(f"this rank does not hold {want}")

    async def _send_all(
        self, channel: Channel, pull: Pull, outgoing: Outgoing, news: asyncio.Event
    ) -> None:
        unsent = {
            index: range(
                want.first_row, self._layers[want.share.layer].shard.rows(pull.prompt.tokens)
            )
            for index, want in enumerate(pull.wants)
        }
        while True:
            news.clear()
            if outgoing.outcome.cancelled:
                raise RequestEndedError
            if outgoing.outcome.failure:
                raise TransferError(outgoing.outcome.failure)
            if prefill := outgoing.prefill:
                if prefill.prompt.adapter != pull.prompt.adapter:
                    raise TransferError(
                        "the request's LoRA adapter has other weights here than on the decoder. "
                        "Load the same files on both"
                    )
                if prefill.prompt != pull.prompt:
                    raise TransferError(
                        f"the prompt's tokens differ: {prefill.prompt.tokens + 1} here and "
                        f"{pull.prompt.tokens + 1} on the decoder. Check both tokenizers and "
                        "chat templates"
                    )
                for index, rows in unsent.items():
                    unsent[index] = await self._send_ready(channel, pull, index, rows, outgoing)
                unsent = {index: rows for index, rows in unsent.items() if rows}
                if not unsent:
                    return
            with suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_SECONDS):
                    await news.wait()
            if time.monotonic() - channel.last_sent >= HEARTBEAT_SECONDS:
                channel.send(Heartbeat())
                await channel.receive(Heartbeat)

    async def _send_ready(
        self, channel: Channel, pull: Pull, index: int, rows: range, outgoing: Outgoing
    ) -> range:
        """Returns the rows that are left."""
        share = pull.wants[index].share
        layer = self._layers[share.layer]
        while rows and rows.start < outgoing.ready_rows(share.layer, layer.shard):
            async with self._staging.borrow() as buffer:
                if not (count := self._stage(share, rows, outgoing, buffer)):
                    break
                size = count * layer.row_bytes(share)
                channel.send(Offer(index, count))
                place: Place = await channel.receive(Place)
                with buffer.in_flight():
                    await self._write(pull.transport, buffer.address, place.address, size)
                channel.send(Written())
            outgoing.outcome.bytes += size
            rows = rows[count:]
        return rows

    async def _write(self, peer: Address, source: int, target: int, size: int) -> None:
        timeout = self._background.timeout
        writing = asyncio.to_thread(self._transport.write, peer, source, target, size, timeout)
        try:
            # The transport's own deadline does not cover its first contact with a peer.
            await asyncio.wait_for(writing, timeout + HEARTBEAT_SECONDS)
        except TimeoutError:
            raise TransferError(f"Mooncake could not reach {peer} in {timeout:g} s") from None

    def _stage(self, share: Share, rows: range, outgoing: Outgoing, buffer: Buffer) -> int:
        """Copy as many rows as are ready and fit. A preemption may have left none."""
        layer = self._layers[share.layer]
        with CAPTURE_LOCK, self._lock:
            ready = range(rows.start, outgoing.ready_rows(share.layer, layer.shard))
            ready = ready[: PIECE_BYTES // layer.row_bytes(share)]
            if ready and (prefill := outgoing.prefill):
                outgoing.fence()
                tokens = prefill.prompt.tokens
                for cached, staged in layer.pair_rows(
                    share, ready, prefill.blocks, tokens, buffer.bytes
                ):
                    staged.copy_(cached)
            return len(ready)
