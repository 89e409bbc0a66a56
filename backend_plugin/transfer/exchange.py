"""What one decoder rank and one prefiller rank say while a request's cache moves between them.

decoder: Pull
either, while the prefill has nothing new: prefiller: Heartbeat, decoder: Heartbeat
or, for each piece: prefiller: Offer, decoder: Place, prefiller (after writing): Written
prefiller: Sent, decoder: Landed

A decoder whose client has left waits for its turn, and says so in place of a Heartbeat or a Place.
"""

import hashlib
from array import array
from collections.abc import Iterable
from typing import Annotated

import msgspec

from backend_plugin.transfer.channel import Address, Message
from backend_plugin.transfer.layout import Count, Positive, Share
from backend_plugin.transfer.tickets import TicketId

HEARTBEAT_SECONDS = 0.5
# A model has a few sections in each of its layers, and a rank wants each in a few shares at most.
MAX_WANTS = 2**14


class Prompt(msgspec.Struct, frozen=True):
    """What is transferred: the cache of all but a prompt's last token.

    The decoder computes that one for its logits, and a recurrent state could not be wound back.
    """

    ticket: TicketId
    tokens: Positive
    digest: Annotated[str, msgspec.Meta(max_length=64)]

    @classmethod
    def of(cls, ticket: str, token_ids: Iterable[int]) -> "Prompt":
        packed = array("q", token_ids)
        return cls(ticket, len(packed) - 1, hashlib.sha256(packed).hexdigest())


class Want(msgspec.Struct, frozen=True, array_like=True):
    share: Share
    first_row: Count


class TransportAddress(Address, frozen=True):
    """Where a rank's Mooncake listens."""

    # Differs after a restart on the same port. Earlier versions neither send nor read it.
    incarnation: Annotated[str, msgspec.Meta(max_length=64)] = ""


class Pull(Message, frozen=True):
    prompt: Prompt
    decoder_ranks: Positive  # each of them pulls from every prefiller rank, if only nothing
    transport: TransportAddress
    wants: Annotated[list[Want], msgspec.Meta(max_length=MAX_WANTS)]


class Heartbeat(Message, frozen=True):
    pass


class Offer(Message, frozen=True):
    """The next rows of a want."""

    want: Count
    rows: Positive


class Place(Message, frozen=True):
    address: Annotated[int, msgspec.Meta(ge=1)]


class Written(Message, frozen=True):
    pass


class Sent(Message, frozen=True):
    pass


class Landed(Message, frozen=True):
    pass
