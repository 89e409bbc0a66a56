"""Control connections: length-prefixed MessagePack, checked against a schema.

A connection opens with a `Hello`, whose form no protocol version may change.
"""

import asyncio
import hmac
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Annotated, Any, TypeVar

import msgspec

from backend_plugin.core.log import logger

PROTOCOL_VERSION = 1
MAX_MESSAGE_BYTES = 4 * 2**20
MAX_CONNECTIONS = 4096
_MAX_HELLO_BYTES = 4096
_LENGTH_BYTES = 4
_MAX_REASON_LETTERS = 2000  # a peer's text is cut to this in logs and answers
# The reason in a Refusal that reports no fault. Peers compare it, so it must never change.
REQUEST_ENDED = "its request ended before the prefill did"

T = TypeVar("T")


class TransferError(Exception):
    """One request's transfer has failed. The engine keeps serving."""


class RequestEndedError(TransferError):
    """Nobody wants the cache any more, as when a client has disconnected."""

    def __init__(self, message: str = REQUEST_ENDED) -> None:
        super().__init__(message)


class Address(msgspec.Struct, frozen=True):
    # C libraries would cut a name short at a NUL.
    host: Annotated[str, msgspec.Meta(max_length=255, pattern=r"\A[^\x00-\x20]+\Z")]
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)]

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Message(msgspec.Struct, tag=True, frozen=True, forbid_unknown_fields=True):
    pass


class Hello(Message, frozen=True):
    protocol: int
    token: str


class Welcome(Message, frozen=True):
    pass


class Refusal(Message, frozen=True):
    """An error, which may take the place of any other message. It ends the connection."""

    reason: str


class Channel:
    """One control connection. A wait ends after `timeout` seconds, unless given another limit."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, peer: str, timeout: float
    ) -> None:
        self._reader, self._writer = reader, writer
        self.peer, self.timeout = peer, timeout
        self.last_sent = time.monotonic()

    def send(self, message: Message) -> None:
        """Queues a message. It needs no back-pressure, as only a few are ever unanswered."""
        body = msgspec.msgpack.encode(message)
        self.last_sent = time.monotonic()
        if not self._writer.is_closing():
            self._writer.write(len(body).to_bytes(_LENGTH_BYTES, "big") + body)

    async def receive(
        self, expected: type[T] | Any, timeout: float | None = None, limit: int = MAX_MESSAGE_BYTES
    ) -> T:
        """`expected` is a message type, or a union of them."""
        seconds = timeout or self.timeout
        try:
            async with asyncio.timeout(seconds):
                size = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES), "big")
                if size > limit:
                    raise TransferError(f"{self.peer} sent {size} bytes; the limit is {limit}")
                body = await self._reader.readexactly(size)
            message = msgspec.msgpack.decode(body, type=expected | Refusal)
        except TimeoutError:
            raise TransferError(f"{self.peer} was silent for {seconds:g} s") from None
        except (asyncio.IncompleteReadError, OSError):
            raise TransferError(f"{self.peer} closed the connection") from None
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            fault = str(error)[:_MAX_REASON_LETTERS]
            raise TransferError(f"{self.peer} sent a malformed message: {fault}") from None
        if isinstance(message, Refusal):
            kind = RequestEndedError if message.reason == REQUEST_ENDED else TransferError
            raise kind(f"{self.peer} refused: {message.reason[:_MAX_REASON_LETTERS]}")
        return message

    async def wait_closed(self, timeout: float) -> bool:
        """Whether the peer hung up in time. Raises RequestEndedError if it gave that reason."""
        try:
            async with asyncio.timeout(timeout):
                await self.receive(Refusal, 2 * timeout)
        except TimeoutError:
            return False
        except RequestEndedError:
            raise
        except TransferError:
            pass
        return True

    def close(self) -> None:
        self._writer.close()


@asynccontextmanager
async def connect(address: Address, token: str, timeout: float) -> AsyncIterator[Channel]:
    try:
        async with asyncio.timeout(timeout):
            streams = await asyncio.open_connection(address.host, address.port)
    except (OSError, UnicodeError) as error:
        reason = str(error) or f"no answer in {timeout:g} s"
        raise TransferError(f"cannot connect to {address}: {reason}") from None
    channel = Channel(*streams, str(address), timeout)
    try:
        channel.send(Hello(PROTOCOL_VERSION, token))
        await channel.receive(Welcome)
        yield channel
    finally:
        channel.close()


async def listen(
    host: str, port: int, token: str, timeout: float, serve: Callable[[Channel], Awaitable[None]]
) -> asyncio.Server:
    """`serve` gets each connection that passes the greeting. Its TransferError goes to the peer."""
    open_channels: set[Channel] = set()

    async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        channel = Channel(reader, writer, "the peer", timeout)
        open_channels.add(channel)
        try:
            if len(open_channels) > MAX_CONNECTIONS:
                raise TransferError(f"more than {MAX_CONNECTIONS} connections are open")
            _check_greeting(await channel.receive(Hello, limit=_MAX_HELLO_BYTES), token)
            channel.send(Welcome())
            # The loop is closing. Python 3.11 would log a cancelled handler as an error.
            with suppress(asyncio.CancelledError):
                await serve(channel)
        except RequestEndedError:
            channel.send(Refusal(REQUEST_ENDED))
        except TransferError as error:
            channel.send(Refusal(str(error)))
        except Exception:
            logger.exception("A KV transfer connection failed.")
        finally:
            open_channels.remove(channel)
            channel.close()

    return await asyncio.start_server(accept, host, port, backlog=MAX_CONNECTIONS)


def _check_greeting(hello: Hello, token: str) -> None:
    if not hmac.compare_digest(hello.token.encode(), token.encode()):
        raise TransferError("BACKEND_PLUGIN_TRANSFER_TOKEN differs between the two sides")
    if hello.protocol != PROTOCOL_VERSION:
        raise TransferError(
            f"the caller speaks protocol version {hello.protocol}, and this side {PROTOCOL_VERSION}"
        )
