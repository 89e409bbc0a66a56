"""How a proxy tells a decoder which prefiller has a request's cache.

The pairing travels over the decoder's `kv_port`. An HTTP request carries only a ticket's random
id, so no client can name a host.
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
# A decoder sends a failure's reason before its HTTP answer, but by another route.
_REASON_SECONDS = 1.0

TicketId = Annotated[str, msgspec.Meta(min_length=1, max_length=64)]


def ticket_in(kv_transfer_params: object) -> str | None:
    """None unless the parameters are a ticket's id and nothing else."""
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
        """Wait until the decoder has blocks for the request, or has no use for a prefiller.

        A prefiller that starts only then never holds blocks for a decoder that is full.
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
        """A transfer that has not ended fails at once, by the decoder's load-failure policy."""
        self._failure = reason
        self._channel.close()


@asynccontextmanager
async def open_ticket(
    decoder: Address, producer: Address, token: str, timeout: float
) -> AsyncIterator[Ticket]:
    """Raises TransferError. Leaving the block closes the ticket.

    A task is cancelled when its client leaves. The decoder is told, so that it counts no failure.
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
