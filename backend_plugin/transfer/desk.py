"""Where a decode instance keeps the proxy's tickets until their requests arrive.

Tickets are opened on the background thread, and claimed on the scheduler's.
"""

from dataclasses import dataclass

from backend_plugin.transfer.background import Background
from backend_plugin.transfer.channel import (
    Address,
    Channel,
    RequestEndedError,
    TransferError,
    Welcome,
)
from backend_plugin.transfer.tickets import Decision, Failed, OpenTicket


@dataclass
class HeldTicket:
    id: str
    producer: Address
    channel: Channel
    background: Background
    closed: str | None = None  # the reason, once the ticket has closed
    settled: bool = False  # its transfer has ended, in success or failure
    withdrawn: bool = False  # its client has left, which is no fault

    def decide(self, prefill_needed: bool) -> None:
        self.background.soon(self.channel.send, Decision(prefill_needed))

    def settle(self, failure: str | None) -> None:
        self.settled = True
        if failure:
            self.background.soon(self.channel.send, Failed(failure))


class TicketDesk:
    def __init__(self, address: Address, background: Background, lifetime: float) -> None:
        self._background, self._lifetime = background, lifetime
        self._unclaimed: dict[str, HeldTicket] = {}
        background.listen(address.host, address.port, self._serve)

    def claim(self, ticket: str) -> HeldTicket | None:
        """Only the first request to name a ticket gets it."""
        return self._unclaimed.pop(ticket, None)

    async def _serve(self, channel: Channel) -> None:
        channel.peer = "the proxy"
        opened: OpenTicket = await channel.receive(OpenTicket)
        ticket = HeldTicket(opened.ticket, opened.producer, channel, self._background)
        if self._unclaimed.setdefault(ticket.id, ticket) is not ticket:
            raise TransferError("that ticket is already open")
        channel.send(Welcome())
        try:
            closed = await channel.wait_closed(self._lifetime)
        except RequestEndedError:
            ticket.withdrawn = True
            return
        finally:
            self._unclaimed.pop(ticket.id, None)
        ticket.closed = (
            "the proxy gave up on the prefiller"
            if closed
            else f"the cache did not arrive within request_timeout, {self._lifetime:g} s"
        )
        # The proxy must be told now, because this channel closes before the load is seen to fail.
        if not (closed or ticket.settled):
            channel.send(Failed(ticket.closed))
