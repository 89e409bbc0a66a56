"""What clients see: the routes, their limits and their errors."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from backend_plugin.core.log import logger
from backend_plugin.proxy.answer import END_OF_STREAM, Answer, Call, is_plain
from backend_plugin.proxy.completion import Completion
from backend_plugin.proxy.dispatch import Dispatcher
from backend_plugin.proxy.drain import Drain
from backend_plugin.proxy.errors import ProxyError
from backend_plugin.proxy.instances import Pool
from backend_plugin.proxy.options import ProxyOptions

_COMPLETIONS, _CHAT, _MODELS = "/v1/completions", "/v1/chat/completions", "/v1/models"
_JSON = "application/json"
_PASSED_HEADERS = (
    "Authorization",
    "X-Request-Id",
    "X-Session-ID",
    "X-Vllm-Priority",
    "traceparent",
    "tracestate",
)


class Routes:
    def __init__(self, dispatcher: Dispatcher, options: ProxyOptions) -> None:
        self._dispatcher, self._options = dispatcher, options
        self._drain = Drain(options.shutdown_timeout)

    def application(self) -> web.Application:
        app = web.Application(
            middlewares=[self._count, self._respond], client_max_size=self._options.max_body_bytes
        )
        app.router.add_post(_COMPLETIONS, self._complete)
        app.router.add_post(_CHAT, self._complete)
        app.router.add_get(_MODELS, self._models)
        app.router.add_get("/health", self._health)
        app.on_shutdown.append(lambda _: self._drain.run())  # runs after the port has closed
        return app

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        # A web page can post other types to a loopback port without the browser asking first.
        if request.content_type != _JSON:
            raise ProxyError(415, f"The Content-Type must be {_JSON}.")
        chat = request.path == _CHAT
        call = Call(_CHAT if chat else _COMPLETIONS, {**_headers(request), "Content-Type": _JSON})
        return await self._relay(request, call, Completion(await self._body(request), chat=chat))

    async def _models(self, request: web.Request) -> web.StreamResponse:
        return await self._relay(request, Call(_MODELS, _headers(request)), None)

    async def _health(self, request: web.Request) -> web.StreamResponse:
        prefillers, decoders = self._dispatcher.prefillers, self._dispatcher.decoders
        status = "unavailable" if not decoders.live else "ok" if prefillers.live else "decode_only"
        return web.json_response(
            {"status": status, "prefill": _states(prefillers), "decode": _states(decoders)},
            status=200 if decoders.live else 503,
        )

    async def _body(self, request: web.Request) -> bytes:
        limit, seconds = self._options.max_body_bytes, self._options.client_timeout
        try:
            if (request.content_length or 0) <= limit:
                with suppress(web.HTTPRequestEntityTooLarge):  # a body of no stated length
                    async with self._drain.interruptible(), asyncio.timeout(seconds):
                        return await request.read()
        except TimeoutError:
            raise ProxyError(
                408, f"The body took over {seconds:g} s, the proxy's --client-timeout."
            ) from None
        except (web.RequestPayloadError, HttpProcessingError) as error:
            raise ProxyError(400, f"The body cannot be read: {error}") from None
        raise ProxyError(413, f"The body is over {limit} bytes, the proxy's --max-body-bytes.")

    async def _relay(
        self, request: web.Request, call: Call, completion: Completion | None
    ) -> web.StreamResponse:
        async with AsyncExitStack() as stack:
            async with self._drain.interruptible():
                answer = await stack.enter_async_context(self._dispatcher.answer(call, completion))
            if answer.streamed:
                return await self._stream(request, answer)
            return web.Response(status=answer.status, headers=answer.headers, body=answer.first)

    async def _stream(self, request: web.Request, answer: Answer) -> web.StreamResponse:
        response = web.StreamResponse(status=answer.status, headers=answer.headers)
        events = answer.first
        with suppress(ConnectionError):  # the client has left
            await response.prepare(request)
            try:
                async with self._drain.interruptible():
                    while events:
                        async with self._writing(request):
                            await response.write(events)
                        events = await answer.next_events()
            except ProxyError as error:
                logger.warning("A stream was cut short. %s", error)
                async with self._writing(request):
                    await response.write(b"data: %b\n\n%b" % (error.to_json(), END_OF_STREAM))
        return response

    @web.middleware
    async def _count(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        with self._drain.request():
            return await handler(request)

    @web.middleware
    async def _respond(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Turns errors into OpenAI's format, and puts a deadline on the response's last write."""
        try:
            response = await handler(request)
        except ProxyError as error:
            response = _error_response(error)
        except web.HTTPClientError as error:
            served = f"POST {_COMPLETIONS}, POST {_CHAT}, GET {_MODELS} and GET /health"
            response = _error_response(ProxyError(error.status, f"The proxy serves {served}."))
        with suppress(ConnectionError):
            async with self._writing(request):
                await response.prepare(request)
                await response.write_eof()
        return response

    @asynccontextmanager
    async def _writing(self, request: web.Request) -> AsyncIterator[None]:
        """A client that stops reading is treated as one that has left."""
        try:
            async with asyncio.timeout(self._options.client_timeout):
                yield
        except TimeoutError:
            if request.transport:
                request.transport.abort()
            raise ConnectionResetError from None


def _headers(request: web.Request) -> dict[str, str]:
    passed = {name: request.headers[name] for name in _PASSED_HEADERS if name in request.headers}
    for name, value in passed.items():
        if not is_plain(value):
            raise ProxyError(400, f"The {name} header must be printable ASCII.")
    return passed


def _states(pool: Pool) -> list[dict[str, object]]:
    return [
        {"url": each.url, "live": each.live, "requests": each.load, "problem": each.problem}
        for each in pool.instances
    ]


def _error_response(error: ProxyError) -> web.Response:
    return web.Response(status=error.status, body=error.to_json(), content_type=_JSON)
