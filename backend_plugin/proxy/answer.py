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
# Of a whole answer, or of one event. The logprobs of a long prompt can take hundreds of MB.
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
    """What every instance is sent alike."""

    path: str
    headers: Mapping[str, str]


class Answer:
    """Its methods raise ProxyError."""

    status: int
    headers: dict[str, str]
    streamed: bool
    first: bytes  # the whole body, or a stream's first events
    ticket: Ticket | None = None  # of the transfer that the answer waits for

    def __init__(self, session: aiohttp.ClientSession, instance: Instance, timeout: float) -> None:
        self._session, self._instance, self._timeout = session, instance, timeout
        self._response: aiohttp.ClientResponse | None = None
        self._partial_event = bytearray()
        self.finished = self._has_finish_reason = False
        # The instance is shutting down or full, and has given nothing of an answer.
        self.unavailable = False
        self._has_events = False

    async def begin(self, call: Call, body: bytes | None) -> None:
        """Waits for `first`, as vLLM sends a stream's headers before it has done any work."""
        async with self._instance.waiting(self._timeout):
            self._response = response = await self._session.request(
                "GET" if body is None else "POST",
                self._instance.url + call.path,
                headers=call.headers,
                data=None if body is None else io.BytesIO(body),  # sent in pieces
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
        """Whole events only, so that an error event can always follow. Empty at the end."""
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
        # Older releases end a stream whose transfer failed without a word.
        elif _ERROR_EVENT in events or (END_OF_STREAM in events and not self._has_finish_reason):
            await self._blame_failed_transfer()
        # Clients hang up on reading the last event, without waiting for the body's end.
        self.finished = not end or events.endswith(END_OF_STREAM)
        return events

    def close(self) -> None:
        """vLLM aborts a request whose connection closes early."""
        if self._response:
            self._response.close()

    async def _blame_failed_transfer(self) -> None:
        if self.ticket and (reason := await self.ticket.failure()):
            raise ProxyError(502, f"The KV transfer failed: {reason}")
