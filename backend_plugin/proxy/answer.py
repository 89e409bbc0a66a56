"""One HTTP request to an instance, and its answer."""

import io
import re
from collections.abc import Mapping
from dataclasses import dataclass

import aiohttp

from backend_plugin.proxy.errors import ProxyError
from backend_plugin.proxy.instances import Instance, InstanceError
from backend_plugin.transfer.tickets import Ticket

END_OF_STREAM = b"data: [DONE]\n\n"
_END_OF_EVENT = b"\n\n"
_ERROR_EVENT = b'data: {"error"'  # generated text cannot match: its quotes are escaped
_UNAVAILABLE_EVENT = re.compile(rb'data: \{"error"[^\n]*"code": ?503\b')
_FINISH_REASON = b'"finish_reason":"'
_RELAYED_HEADERS = ("Content-Type", "Retry-After", "WWW-Authenticate", "X-Request-Id")
# The limit on an unstreamed answer, and on one event of a stream. It is this high because the
# logprobs of a long prompt can take hundreds of MB.
MAX_ANSWER_BYTES = 2**30


def is_plain(header: str) -> bool:
    return header.isascii() and header.isprintable()


async def read_body(response: aiohttp.ClientResponse, instance: Instance, limit: int) -> bytes:
    body = bytearray()
    while data := await response.content.readany():
        body += data
        _require_within(limit, body, instance)
    return bytes(body)


def _require_within(limit: int, received: bytearray, instance: Instance) -> None:
    if len(received) > limit:
        raise InstanceError(instance, f"it sent more than {limit} bytes in one piece")


@dataclass(frozen=True)
class Call:
    """The parts of a request that are the same for the prefill and the decode instance."""

    path: str
    headers: Mapping[str, str]


class Answer:
    """An instance's response, read as it arrives. A failure is raised as a ProxyError."""

    status: int
    headers: dict[str, str]
    streamed: bool
    first: bytes  # the whole body, or a stream's first events
    ticket: Ticket | None = None  # set when the answer depends on a KV transfer

    def __init__(self, session: aiohttp.ClientSession, instance: Instance, timeout: float) -> None:
        self._session, self._instance, self._timeout = session, instance, timeout
        self._response: aiohttp.ClientResponse | None = None
        self._partial_event = bytearray()
        self.finished = self._has_finish_reason = False
        # True if the instance answered 503 before any token, so that another one may be tried.
        self.unavailable = False
        self._has_events = False

    async def begin(self, call: Call, body: bytes | None) -> None:
        """Sends the request, and waits for the body or a stream's first events.

        The headers alone prove nothing, because vLLM sends a stream's before it does any work.
        """
        async with self._instance.waiting(self._timeout):
            self._response = response = await self._session.request(
                "GET" if body is None else "POST",
                self._instance.url + call.path,
                headers=call.headers,
                data=None if body is None else io.BytesIO(body),  # aiohttp sends it in chunks
                allow_redirects=False,
            )
            if 300 <= response.status < 400:
                raise InstanceError(self._instance, "it redirects, and the proxy does not follow")
            if not 200 <= response.status < 600:
                raise InstanceError(self._instance, f"it answered with status {response.status}")
            self.status = response.status
            self.headers = {
                name: response.headers[name]
                for name in _RELAYED_HEADERS
                if name in response.headers and is_plain(response.headers[name])
            }
            self.streamed = response.content_type == "text/event-stream"
            if not self.streamed:
                self.first = await read_body(response, self._instance, MAX_ANSWER_BYTES)
                self.finished, self.unavailable = True, self.status == 503
        if self.streamed:
            self.first = await self.next_events()
        elif self.status >= 500 and not self.unavailable:
            await self._blame_failed_transfer()

    async def next_events(self) -> bytes:
        """The stream's next events, or nothing at its end.

        Only whole events are returned, so that the proxy can always add an error event after them.
        """
        assert self._response
        pending, end = self._partial_event, 0
        async with self._instance.waiting(self._timeout):
            while not end and (data := await self._response.content.readany()):
                searched = max(len(pending) - 1, 0)
                pending += data
                _require_within(MAX_ANSWER_BYTES, pending, self._instance)
                if (found := pending.rfind(_END_OF_EVENT, searched)) >= 0:
                    end = found + len(_END_OF_EVENT)
        events = bytes(pending[: end or None])
        del pending[: len(events)]
        self._has_finish_reason |= _FINISH_REASON in events
        is_first, self._has_events = not self._has_events, True
        if is_first and _UNAVAILABLE_EVENT.match(events):
            self.unavailable = True
        # After a failed transfer, older vLLM releases end the stream with no error event.
        elif _ERROR_EVENT in events or (END_OF_STREAM in events and not self._has_finish_reason):
            await self._blame_failed_transfer()
        # Clients hang up on reading the last event, without waiting for the body's end.
        self.finished = not end or events.endswith(END_OF_STREAM)
        return events

    def close(self) -> None:
        """Closes the connection, which makes vLLM abort the request if it is still running."""
        if self._response:
            self._response.close()

    async def _blame_failed_transfer(self) -> None:
        if self.ticket and (reason := await self.ticket.failure()):
            raise ProxyError(502, f"The KV transfer failed: {reason}")
