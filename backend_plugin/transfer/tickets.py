"""Tickets, by which the proxy tells a decode instance where to fetch a request's KV cache.

A ticket pairs a random id with the address of a prefill instance. The proxy opens it over the
decode instance's `kv_port`. HTTP requests carry only the id, so no client can supply an address.
"""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Annotated

import msgspec

from backend_plugin.transfer.channel import (
    REQUEST_ENDED,
    Address,
    Channel,
    Message,
    Refusal,
    TransferError,
    Welcome,
    connect,
)

# A gauge on each server's /metrics. Its value is the `kv_port`; its labels include `role`
# (kv_producer or kv_consumer) and `host`.
PORT_METRIC = "vllm:layerwise_kv_port"
# The key of `kv_transfer_params` that holds a ticket's id.
TICKET_KEY = "layerwise_ticket"
# How long the proxy waits for the reason of a failed transfer. The decode instance sends it before
# its HTTP answer, but over another connection, so it may arrive later.
_REASON_SECONDS = 1.0

TicketId = Annotated[str, msgspec.Meta(min_length=1, max_length=64)]


def ticket_in(kv_transfer_params: object) -> str | None:
    """The ticket's id, or None unless the parameters hold that id and nothing else."""
    try:
        params = msgspec.convert(kv_transfer_params, dict[str, TicketId])
        msgspec.msgpack.encode(params)  # JSON can spell a lone surrogate, which cannot be sent
    except (msgspec.ValidationError, UnicodeError):
        return None
    return params.get(TICKET_KEY) if len(params) == 1 else None


class OpenTicket(Message, frozen=True):
    ticket: TicketId
    producer: Address


class Decision(Message, frozen=True):
    prefill_needed: bool


class Failed(Message, frozen=True):
    reason: str


class Ticket:
    def __init__(self, ticket: str, channel: Channel) -> None:
        self.kv_transfer_params = {TICKET_KEY: ticket}  # for both sides' HTTP requests
        self._channel = channel
        self._transferring = False
        self._failure: str | None = None

    async def prefill_needed(self, timeout: float) -> bool:
        """Waits until the decode instance has blocks for the request, or needs no transfer.

        The prefill starts only then, so it never holds blocks for a decode instance that is full.
        """
        decision: Decision = await self._channel.receive(Decision, timeout)
        self._transferring = decision.prefill_needed
        return decision.prefill_needed

    async def failure(self) -> str | None:
        """Why the transfer failed, if it did. vLLM's own error gives the client no cause."""
        if self._transferring and self._failure is None:
            with suppress(TransferError):
                failed: Failed = await self._channel.receive(Failed, _REASON_SECONDS)
                self._failure = failed.reason
        return self._failure

    def give_up(self, reason: str) -> None:
        """Fails an unfinished transfer at once. kv_load_failure_policy decides what follows."""
        self._failure = reason
        self._channel.close()


@asynccontextmanager
async def open_ticket(
    decoder: Address, producer: Address, token: str, timeout: float
) -> AsyncIterator[Ticket]:
    """Keeps a ticket open for the length of the block, or raises TransferError.

    When a client leaves, its task is cancelled. The decode instance is then told why the ticket
    closed, so that it does not count a failed transfer.
    """
    async with connect(decoder, token, timeout) as channel:
        ticket = secrets.token_hex(16)
        channel.send(OpenTicket(ticket, producer))
        await channel.receive(Welcome)
        try:
            yield Ticket(ticket, channel)
        except asyncio.CancelledError:
            channel.send(Refusal(REQUEST_ENDED))
            raise
