"""The messages between one decode rank and one prefill rank while a request's KV cache moves.

1. The decode rank sends Pull, which lists what it wants.
2. For each piece, the prefill rank sends Offer, the decode rank answers with Place, and the prefill
   rank writes the bytes through Mooncake and sends Written.
3. While the prefill rank has nothing to offer, it sends Heartbeat, which the decode rank echoes.
4. The prefill rank ends with Sent, and the decode rank confirms with Landed.

If the client leaves, the decode rank sends a Refusal in place of its next Heartbeat or Place.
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
# The most slices of the cache that a decode rank may ask for. A real model needs a few per layer.
MAX_WANTS = 2**14


class Prompt(msgspec.Struct, frozen=True):
    """What is transferred: the cache of all but a prompt's last token.

    The decode instance must compute the last token itself to get its logits. The prefill instance
    stops before that token, because a recurrent state that included it could not be wound back.
    """

    ticket: TicketId
    tokens: Positive
    digest: Annotated[str, msgspec.Meta(max_length=64)]
    adapter: Annotated[str, msgspec.Meta(max_length=64)] = ""  # the digest of its LoRA adapter

    @classmethod
    def of(cls, ticket: str, token_ids: Iterable[int], adapter: str = "") -> "Prompt":
        packed = array("q", token_ids)
        # Earlier versions of the plugin do not read `adapter`, so it is part of the digest too.
        digest = hashlib.sha256(packed.tobytes() + adapter.encode()).hexdigest()
        return cls(ticket, len(packed) - 1, digest, adapter)


class Want(msgspec.Struct, frozen=True, array_like=True):
    """A share that a decode rank asks for, without the leading rows that it does not need."""

    share: Share
    first_row: Count


class TransportAddress(Address, frozen=True):
    """Where a rank's Mooncake listens."""

    # A random id that tells a restarted process from the earlier one on the same port. Earlier
    # versions of the plugin neither send nor read it.
    incarnation: Annotated[str, msgspec.Meta(max_length=64)] = ""


class Pull(Message, frozen=True):
    prompt: Prompt
    decoder_ranks: Positive  # each pulls from every prefill rank, even if it wants nothing
    transport: TransportAddress
    wants: Annotated[list[Want], msgspec.Meta(max_length=MAX_WANTS)]


class Heartbeat(Message, frozen=True):
    pass


class Offer(Message, frozen=True):
    """The next `rows` rows of the want at index `want` are ready to be written."""

    want: Count
    rows: Positive


class Place(Message, frozen=True):
    """The address of the staging buffer into which the offered rows must be written."""

    address: Annotated[int, msgspec.Meta(ge=1)]


class Written(Message, frozen=True):
    pass


class Sent(Message, frozen=True):
    pass


class Landed(Message, frozen=True):
    pass
