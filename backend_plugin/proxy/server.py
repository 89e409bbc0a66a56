"""Starts and stops the proxy."""

import asyncio
import resource
import signal
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import aiohttp
from aiohttp import web

from backend_plugin.core.errors import PluginError
from backend_plugin.core.log import best_effort, logger
from backend_plugin.proxy.dispatch import Dispatcher
from backend_plugin.proxy.health import HealthChecks
from backend_plugin.proxy.options import ProxyOptions
from backend_plugin.proxy.routes import Routes
from backend_plugin.transfer.channel import MAX_CONNECTIONS, Address
from backend_plugin.transfer.hosts import bare_host

# The time that interrupted requests get to write their errors. aiohttp waits this long twice.
_LAST_WRITE_SECONDS = 1
# vLLM closes an idle connection after 5 s. Ours expire well before that, so that no request is
# sent on a connection that vLLM is closing.
_KEEP_ALIVE_SECONDS = 1
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


async def serve_until_stopped(options: ProxyOptions, token: str) -> None:
    # A request holds up to four sockets, and the usual soft limit is 1024.
    with best_effort("raise the limit on open files"):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.prlimit(0, resource.RLIMIT_NOFILE, (most, most))
    loop, stopped = asyncio.get_running_loop(), asyncio.Event()
    for number in _STOP_SIGNALS:
        loop.add_signal_handler(number, stopped.set)
    async with serving(options, token) as address:
        logger.info("The proxy is listening on http://%s", address)
        await stopped.wait()
        logger.info("Stopping. Running requests have %g s to finish.", options.shutdown_timeout)
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)  # a second signal ends the process at once


@asynccontextmanager
async def serving(options: ProxyOptions, token: str) -> AsyncIterator[Address]:
    """Listens once every instance has had its first check, whatever the outcome."""
    async with AsyncExitStack() as stack:
        session = await stack.enter_async_context(_session(options))
        dispatcher = Dispatcher(session, options, token)
        stack.push_async_callback(dispatcher.close)

        checks = HealthChecks(session, options, token)
        instances = dispatcher.prefillers.instances + dispatcher.decoders.instances
        await asyncio.gather(*map(checks.check, instances))
        for instance in instances:
            stack.callback(asyncio.create_task(checks.watch(instance)).cancel)

        runner = web.AppRunner(
            Routes(dispatcher, options).application(),
            handler_cancellation=True,  # a client's disconnect cancels its handler
            auto_decompress=False,
            access_log=None,
            keepalive_timeout=options.client_timeout,
            shutdown_timeout=_LAST_WRITE_SECONDS,
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        host = bare_host(options.host)
        try:
            await web.TCPSite(runner, host, options.port, backlog=MAX_CONNECTIONS).start()
        except (OSError, UnicodeError) as error:
            raise PluginError(
                f"Cannot listen on {Address(host, options.port)}: {error}. Change --host or --port."
            ) from None
        yield Address(*runner.addresses[0][:2])


def _session(options: ProxyOptions) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS),
        timeout=aiohttp.ClientTimeout(connect=options.health_timeout),  # callers bound the rest
        cookie_jar=aiohttp.DummyCookieJar(),  # a real jar would be shared by all clients
        skip_auto_headers=["Accept-Encoding"],
        trust_env=False,  # no HTTP_PROXY, and no .netrc
    )
