"""Bad requests and slow clients end at the proxy, and it contacts only its instances."""

import asyncio
import json

import pytest
from aiohttp import web

from tests.support.proxy import HOST, asynchronous, cluster, event_stream, stand_ins, until

JSON = {"Content-Type": "application/json"}


async def send_by_hand(c, rest):
    reader, writer = await asyncio.open_connection(HOST, c.address.port)
    c.stack.callback(writer.close)
    writer.write(b"POST /v1/completions HTTP/1.1\r\nHost: p\r\nContent-Type: application/json\r\n")
    writer.write(rest)
    return reader


@asynchronous
async def test_bad_bodies_reach_no_server():
    cases = {
        b"": "not a JSON object",
        b"[]": "not a JSON object",
        b'{"prompt": "a"': "not a JSON object",
        b'{"\xff": 1}': "not a JSON object",
        b'{"a": ' + b"[" * 100_000: "not a JSON object",
        b'{"vllm_xargs": 3}': "vllm_xargs is not a JSON object",
        b'{"kv_transfer_params": {"layerwise_ticket": "a"}}': "cannot set kv_transfer_params",
        b'{"kv\\u005ftransfer_params": {}}': "cannot set kv_transfer_params",
        b'{"vllm_xargs": {"kv_transfer_params": "a"}}': "cannot set kv_transfer_params",
        b'{"ec_transfer_params": {"a": 1}}': "cannot set ec_transfer_params",
    }
    async with cluster() as c:
        for body, message in cases.items():
            response = await c.client.post("/v1/chat/completions", data=body, headers=JSON)
            error = (await response.json())["error"]
            assert (response.status, error["code"], error["type"]) == (400, 400, "BadRequestError")
            assert message in error["message"]
    assert not any([c.decoder.requests, c.decoder.tickets, c.prefiller.requests])


@asynchronous
async def test_media_must_come_in_the_request():
    def chat(part):
        return {"path": "/v1/chat/completions", "messages": [{"role": "user", "content": [part]}]}

    async with cluster() as c:
        url = f"{c.prefiller.url}/picture"
        for part in ({"image_url": url}, {"image_url": {"url": url}}, {"video_url": {"url": url}}):
            assert "data: URLs" in await c.error(400, **chat(part))
        assert not c.decoder.requests
        for part in ({"image_url": {"url": "data:image/png;base64,AA=="}}, {"text": url}):
            assert (await c.complete(**chat(part)))["cache_from"] == c.prefiller.url


@asynchronous
async def test_a_full_decoder_gets_no_more(monkeypatch):
    async with cluster() as c:
        monkeypatch.setattr("backend_plugin.proxy.dispatch.MAX_REQUESTS", 0)
        assert "Try again later" in await c.error(429)
    assert not c.decoder.requests


@asynchronous
async def test_of_a_repeated_field_only_the_one_that_was_checked_goes_on():
    body = b'{"kv_transfer_params": {"a": 1}, "kv_transfer_params": null, "prompt_logprobs": 1}'
    async with cluster() as c:
        await c.client.post("/v1/completions", data=body, headers=JSON)
    assert c.decoder.requests[0].body == {"prompt_logprobs": 1}


@asynchronous
async def test_other_routes_types_and_headers_are_refused():
    async with cluster() as c:
        assert "The proxy serves" in await c.error(404, path="/reset_prefix_cache")
        assert "The proxy serves" in await c.error(405, path="/v1/models")
        assert "application/json" in await c.error(415, headers={"Content-Type": "text/plain"})
        assert "Authorization" in await c.error(400, headers={"Authorization": "Bearer é"})
    assert not c.decoder.requests


@asynchronous
async def test_the_body_limit_is_exact_and_does_not_wait_for_the_body():
    limit = 2 * 2**20  # past aiohttp's own
    prompt = "a" * (limit - len(json.dumps({"prompt": ""})))
    async with cluster(max_body_bytes=limit) as c:
        await c.complete(prompt=prompt)
        assert c.prefiller.requests[0].body["prompt"] == prompt
        assert "--max-body-bytes" in await c.error(413, prompt=prompt + "a")
        declared = b"Content-Length: 99999999999\r\n\r\n"
        unfinished = b"Transfer-Encoding: chunked\r\n\r\nffffff\r\n" + b" " * (limit + 1)
        for rest in (declared, unfinished):
            assert b" 413 " in await (await send_by_hand(c, rest)).readline()
    assert len(c.decoder.requests) == 1


@asynchronous
async def test_a_client_that_stops_sending_is_timed_out():
    async with stand_ins() as c:
        await c.start_proxy(client_timeout=0.3)
        in_headers = await send_by_hand(c, b"Content-Le")
        in_body = await send_by_hand(c, b"Content-Length: 9\r\n\r\n{")
        assert b" 408 " in await in_body.readline()
        assert await in_headers.read() == b""


@asynchronous
async def test_a_client_that_stops_reading_is_cut_off():
    async def flood(request, body):
        response = await event_stream(request)
        for _ in range(4096):  # far more than the sockets between can hold
            await response.write(b"data: %b\n\n" % (b"a" * 2**16))
        return response

    async with stand_ins() as c:
        await c.start_proxy(client_timeout=0.3)
        c.decoder.reply = flood
        await send_by_hand(c, b"Content-Length: 2\r\n\r\n{}")
        await until(lambda: c.decoder.requests and c.decoder.requests[0].outcome != "running")
        assert c.decoder.requests[0].outcome == "aborted"


@pytest.mark.parametrize("side", ["prefiller", "decoder"])
@asynchronous
async def test_redirects_are_not_followed(side):
    async def redirect(request, body):
        return web.Response(status=307, headers={"Location": "/elsewhere"})

    async with cluster() as c:
        server = getattr(c, side)
        server.reply = redirect
        if side == "decoder":
            assert "redirects" in await c.error(502)
        else:
            assert (await c.complete())["cache_from"] is None
    assert [seen.path for seen in server.requests] == ["/v1/completions"]


@asynchronous
async def test_proxy_variables_are_ignored(monkeypatch):
    async with stand_ins() as c:
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        for name in ("http_proxy", "HTTP_PROXY"):
            monkeypatch.setenv(name, f"http://{HOST}:{c.port()}")  # nothing listens there
        await c.start_proxy()
        assert (await c.complete())["cache_from"] == c.prefiller.url
