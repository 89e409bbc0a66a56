"""The real proxy, in front of stand-in servers that speak the real channel and fail on demand."""

import argparse
import asyncio
import functools
import json
import os
import socket
import sys
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
from aiohttp import web
from prometheus_client import CollectorRegistry, Gauge, generate_latest

from backend_plugin.cli.proxy import add_arguments
from backend_plugin.proxy.options import ProxyOptions
from backend_plugin.proxy.server import serving
from backend_plugin.transfer.channel import Address, RequestEndedError, Welcome, listen
from backend_plugin.transfer.tickets import PORT_METRIC, TICKET_KEY, Decision, OpenTicket

HOST = "127.0.0.1"
TOKEN = "shared secret"
PATIENCE = 30  # seconds; only a failing test waits this long
CHECK_OFTEN = {"health_interval": 0.02}
# Short enough to wait out three times, and long enough for a healthy server on a busy machine.
NOTICE_FREEZES = {**CHECK_OFTEN, "health_timeout": 0.5}


def asynchronous(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        errors = []
        with asyncio.Runner() as runner:
            runner.get_loop().set_exception_handler(lambda _, context: errors.append(context))
            runner.run(asyncio.wait_for(test(*args, **kwargs), PATIENCE))
        assert not errors

    return run


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


@contextmanager
def reserved_port():
    """Refuses connections while no server of ours listens on it, and is given to nobody else."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((HOST, 0))
        yield holder.getsockname()[1]


class Gate(asyncio.Event):
    """Open until cleared."""

    def __init__(self):
        super().__init__()
        self.set()


@dataclass
class Seen:
    path: str
    headers: dict
    body: dict
    outcome: str = "running"  # then "finished" or "aborted"


@dataclass
class Pairing:
    producer: Address
    channel: object
    # The prefiller's URL once its cache has landed, or None if the ticket closes first.
    cache_from: asyncio.Future = field(default_factory=asyncio.Future)
    closed: bool = False
    withdrawn: bool = False  # the proxy said that its client had left


class StandIn:
    def __init__(self, role, port, kv_port, decoders=()):
        self.port, self.kv_port, self.url = port, kv_port, f"http://{HOST}:{port}"
        self.role, self.decoders, self.token = role, decoders, TOKEN
        self.gauges = None  # (role, host, port) rows in place of the true one
        self.health_status, self.checks = 200, 0
        self.requests, self.tickets = [], {}
        self.prefill_needed = True
        self.reply = None  # an async handler in place of the usual one
        self.may_check, self.may_start, self.may_finish = Gate(), Gate(), Gate()
        self._silent = []

    async def start(self):
        app = web.Application(client_max_size=2**26)
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_route("*", "/{path:.*}", self._serve)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=1)
        await self._runner.setup()
        self.control = await listen(HOST, self.kv_port, self.token, PATIENCE, self._hold_ticket)
        await web.TCPSite(self._runner, HOST, self.port, backlog=1024).start()

    async def kill(self, *, engine=True):
        if engine:
            self.control.close()
            for end in (*self._silent, *(pairing.channel for pairing in self.tickets.values())):
                end.close()
        if self._runner.server:
            await self.stop_listening()
            self.break_connections()
            await self._runner.cleanup()

    async def stop_listening(self):
        for site in self._runner.sites:
            await site.stop()

    def break_connections(self):
        for connection in self._runner.server.connections:
            if connection.transport:
                connection.transport.abort()

    async def freeze(self, part):
        """The `server` answers nothing. With the `engine` frozen, /health still answers."""
        self.may_start.clear()
        self.may_finish.clear()
        if part == "server":
            self.may_check.clear()
        else:
            self.control.close()
            self.control = await asyncio.start_server(
                lambda _, writer: self._silent.append(writer), HOST, self.kv_port
            )

    async def thaw(self):
        self.control.close()
        self.control = await listen(HOST, self.kv_port, self.token, PATIENCE, self._hold_ticket)
        for gate in (self.may_check, self.may_start, self.may_finish):
            gate.set()

    async def _hold_ticket(self, channel):
        opened = await channel.receive(OpenTicket)
        pairing = self.tickets[opened.ticket] = Pairing(opened.producer, channel)
        channel.send(Welcome())
        try:
            await channel.receive(Welcome)  # nothing comes but the end
        except RequestEndedError:
            pairing.withdrawn = True
        finally:
            pairing.closed = True
            if not pairing.cache_from.done():
                pairing.cache_from.set_result(None)

    async def _health(self, request):
        await self.may_check.wait()
        self.checks += 1
        return web.Response(status=self.health_status)

    async def _metrics(self, request):
        registry = CollectorRegistry()
        Gauge(f"{PORT_METRIC}_other", "", registry=registry).set(1)
        gauge = Gauge(PORT_METRIC, "", ["model_name", "role", "host"], registry=registry)
        rows = [(self.role, HOST, self.kv_port)] if self.gauges is None else self.gauges
        for role, host, port in rows:
            gauge.labels('a "model", role="none"', role, host).set(port)
        return web.Response(body=generate_latest(registry))

    async def _serve(self, request):
        try:
            body = await request.json() if request.body_exists else {}
        except (ValueError, RecursionError):  # the proxy leaves most values for vLLM to judge
            return web.json_response({"error": {"code": 400}}, status=400)
        self.requests.append(seen := Seen(request.path_qs, request.headers.copy(), body))
        usual = self._prefill if self.role == "kv_producer" else self._decode
        try:
            await self.may_start.wait()
            response = await (self.reply or usual)(request, body)
        except (asyncio.CancelledError, ConnectionError):
            seen.outcome = "aborted"
            raise asyncio.CancelledError from None
        seen.outcome = "finished"
        return response

    async def _prefill(self, request, body):
        for decoder in self.decoders:
            pairing = decoder.tickets.get(body["kv_transfer_params"][TICKET_KEY])
            if pairing and not pairing.closed and pairing.producer == Address(HOST, self.kv_port):
                pairing.cache_from.set_result(self.url)
        await self.may_finish.wait()
        return web.json_response({"discarded": True})

    async def _decode(self, request, body):
        if body.get("stream"):
            response = await event_stream(request)  # before any work, as vLLM does
        result = {"decoder": self.url, "cache_from": None}
        if "kv_transfer_params" in body:
            pairing = self.tickets[body["kv_transfer_params"][TICKET_KEY]]
            pairing.channel.send(Decision(self.prefill_needed))
            if self.prefill_needed:
                result["cache_from"] = await asyncio.shield(pairing.cache_from)
        if not body.get("stream"):
            await self.may_finish.wait()
            return web.json_response(result)
        # Half of the second event goes with the first.
        await response.write(f'data: {json.dumps(result)}\n\ndata: {{"la'.encode())
        await self.may_finish.wait()
        await response.write(b'st": true}\n\ndata: [DONE]\n\n')
        return response


async def event_stream(request):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
    await response.prepare(request)
    return response


async def next_event(response):
    data = (await response.content.readuntil(b"\n\n")).removeprefix(b"data: ").strip()
    return "[DONE]" if data == b"[DONE]" else json.loads(data)


class Cluster:
    def __init__(self, stack):
        self.stack, self.prefillers, self.decoders = stack, [], []

    @property
    def prefiller(self):
        return self.prefillers[0]

    @property
    def decoder(self):
        return self.decoders[0]

    @property
    def flags(self):
        return [
            *(f"--prefill={each.url}" for each in self.prefillers),
            *(f"--decode={each.url}" for each in self.decoders),
        ]

    def port(self):
        return self.stack.enter_context(reserved_port())

    async def start_proxy(self, **options):
        """Unless asked, it checks health only once, so that requests are what meet a fault."""
        add_arguments(parser := argparse.ArgumentParser())
        defaults = vars(parser.parse_args([*self.flags, "--port=0", "--health-interval=999"]))
        proxy = serving(ProxyOptions(**defaults | options), TOKEN)
        self.address = await self.stack.enter_async_context(proxy)
        await self.connect()

    async def connect(self):
        self.client = await self.stack.enter_async_context(
            aiohttp.ClientSession(f"http://{self.address}", connector=aiohttp.TCPConnector(limit=0))
        )

    async def post(self, path="/v1/completions", headers=None, **fields):
        return await self.client.post(path, json={"prompt": "Hi", **fields}, headers=headers)

    async def complete(self, status=200, **fields):
        async with await self.post(**fields) as response:
            assert response.status == status, await response.text()
            return await response.json()

    async def error(self, status, **fields):
        error = (await self.complete(status, **fields))["error"]
        assert error["code"] == status
        return error["message"]

    async def health(self):
        async with self.client.get("/health") as response:
            return {"code": response.status, **await response.json()}

    async def states(self):
        health = await self.health()
        return {state["url"]: state for state in health["prefill"] + health["decode"]}

    async def problem(self, server):
        return (await self.states())[server.url]["problem"]

    async def until_live(self, server, live=True):
        while (await self.states())[server.url]["live"] != live:
            await asyncio.sleep(0.01)

    async def until_idle(self):
        """Nothing has leaked: no load is counted, no ticket is open and no request is running."""
        while any(state["requests"] for state in (await self.states()).values()):
            await asyncio.sleep(0.01)
        servers = self.prefillers + self.decoders
        await until(lambda: all(each.closed for s in servers for each in s.tickets.values()))
        await until(lambda: all(each.outcome != "running" for s in servers for each in s.requests))


@asynccontextmanager
async def stand_ins(prefillers=1, decoders=1):
    async with AsyncExitStack() as stack:
        group = Cluster(stack)
        for role in ["kv_producer"] * prefillers + ["kv_consumer"] * decoders:
            server = StandIn(role, group.port(), group.port(), group.decoders)
            (group.prefillers if role == "kv_producer" else group.decoders).append(server)
            await server.start()
            stack.push_async_callback(server.kill)
        yield group


@asynccontextmanager
async def cluster(prefillers=1, decoders=1, **options):
    async with stand_ins(prefillers, decoders) as group:
        await group.start_proxy(**options)
        yield group
        await group.until_idle()


async def _stand_in_for_vllm_serve(arguments):
    """Notes how it was started in the directory that is given as the model."""
    _, model, _, port, _, config = arguments
    role, kv_port = (json.loads(config)[key] for key in ("kv_role", "kv_port"))
    facts = {"arguments": arguments, "pid": os.getpid(), "cpus": sorted(os.sched_getaffinity(0))}
    Path(model, f"{role}.json").write_text(json.dumps(facts))
    server = StandIn(role, int(port), kv_port)
    server.prefill_needed = False
    await server.start()
    await asyncio.sleep(2 * PATIENCE)


if __name__ == "__main__":
    asyncio.run(_stand_in_for_vllm_serve(sys.argv[1:]))
