"""Instances that are misconfigured, fail, die, freeze and come back."""

import asyncio
import json

import pytest
from aiohttp import web

from tests.support.proxy import (
    CHECK_OFTEN,
    HOST,
    NOTICE_FREEZES,
    asynchronous,
    cluster,
    event_stream,
    next_event,
    stand_ins,
    until,
)


async def more_checks(server, count):
    target = server.checks + count
    await until(lambda: server.checks >= target)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda port: {"gauges": []}, "without --disable-log-stats"),
        (lambda port: {"role": "kv_producer"}, "kv_role is kv_producer, not kv_consumer"),
        (lambda port: {"gauges": [("kv_consumer", HOST, 0)]}, "is not an address"),
        (lambda port: {"gauges": [("kv_consumer", h, port) for h in (HOST, "")]}, "2 engines"),
        (lambda port: {"token": "another"}, "BACKEND_PLUGIN_TRANSFER_TOKEN differs"),
        (lambda port: {"health_status": 503}, "/health answered with status 503"),
    ],
)
@asynchronous
async def test_an_unusable_instance_is_explained_once(fault, reason, plugin_warnings):
    async with stand_ins() as c:
        await c.decoder.kill()
        vars(c.decoder).update(fault(c.decoder.kv_port))
        await c.decoder.start()
        await c.start_proxy(**CHECK_OFTEN)
        await more_checks(c.decoder, 4)
        health = await c.health()
        assert (health["code"], health["status"]) == (503, "unavailable")
        assert reason in await c.problem(c.decoder)
        assert "No decoder is live" in await c.error(503)
        assert (await c.client.get("/v1/models")).status == 503
        (warning,) = plugin_warnings
        assert c.decoder.url in warning
        assert reason in warning


@asynchronous
async def test_a_wildcard_kv_ip_means_the_host_in_the_url():
    async with stand_ins() as c:
        c.prefiller.gauges = [("kv_producer", "0.0.0.0", c.prefiller.kv_port)]
        await c.start_proxy()
        assert (await c.complete())["cache_from"] == c.prefiller.url


@pytest.mark.parametrize("engine", [True, False], ids=["whole", "http only"])
@pytest.mark.parametrize("side", ["prefillers", "decoders"])
@asynchronous
async def test_a_request_drops_a_dead_instance_and_tries_another(side, engine):
    async with cluster(prefillers=2, decoders=2) as c:
        dead, survivor = getattr(c, side)
        await dead.kill(engine=engine)
        await asyncio.sleep(0.05)  # for the proxy to see its idle connection close
        result = await next_event(await c.post(stream=True))
        assert result["cache_from"]
        assert survivor.url in result.values()
        assert "connect" in await c.problem(dead)


async def shutting_down(request, body):
    error = {"error": {"message": "shutting down", "code": 503}}
    if not body.get("stream"):
        return web.json_response(error, status=503)
    response = await event_stream(request)
    await response.write(f"data: {json.dumps(error)}\n\ndata: [DONE]\n\n".encode())
    return response


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("side", ["prefillers", "decoders"])
@asynchronous
async def test_a_request_gets_past_an_instance_that_is_shutting_down(side, stream):
    async def answer():
        response = await c.post(stream=stream)
        return await (next_event(response) if stream else response.json())

    async with cluster(prefillers=2, decoders=2) as c:
        stopping, survivor = getattr(c, side)
        stopping.reply = shutting_down
        assert survivor.url in (await answer()).values()
        assert stopping.requests
        survivor.reply = shutting_down
        if side == "decoders":
            assert (await answer())["error"]["message"] == "shutting down"
        else:
            assert (await answer())["cache_from"] is None


@asynchronous
async def test_a_request_tries_three_decoders_at_most():
    async def hang_up(request, body):
        request.transport.abort()
        return web.Response()

    async with cluster(decoders=5) as c:
        for decoder in c.decoders:
            decoder.reply = hang_up
        assert "the connection broke" in await c.error(502)
        assert [len(each.requests) for each in c.decoders] == [1, 1, 1, 0, 0]
        # One client's request cannot take instances from the others.
        assert all(state["live"] for state in (await c.states()).values())


@asynchronous
async def test_without_a_prefiller_a_decoder_serves_alone(plugin_warnings):
    async with cluster() as c:
        await c.prefiller.kill()
        for _ in range(3):
            assert await c.complete() == {"decoder": c.decoder.url, "cache_from": None}
        health = await c.health()
        assert (health["code"], health["status"]) == (200, "decode_only")
    assert not c.decoder.tickets
    assert sum("No prefiller" in message for message in plugin_warnings) == 1


@asynchronous
async def test_the_request_that_finds_the_last_decoder_dead_is_told_so():
    async with cluster() as c:
        await c.decoder.kill()
        message = await c.error(503)
        assert message.startswith(f"No decoder is live. The decoder at {c.decoder.url} failed")


@pytest.mark.parametrize("side", ["prefiller", "decoder"])
@asynchronous
async def test_a_restarted_instance_rejoins_with_its_new_kv_port(side):
    async with cluster(**CHECK_OFTEN) as c:
        server = getattr(c, side)
        await server.kill()
        await c.until_live(server, False)
        server.kv_port = c.port()
        await server.start()
        await c.until_live(server)
        assert (await c.complete())["cache_from"] == c.prefiller.url
        assert (await c.health())["status"] == "ok"


@pytest.mark.parametrize("fault", ["refusal", "death", "server", "engine"])
@asynchronous
async def test_a_failed_prefill_closes_the_ticket_and_the_decoder_answers(fault, plugin_warnings):
    async def refuse(request, body):
        return web.json_response({"error": "prompt too long"}, status=400)

    frozen = fault in ("server", "engine")
    async with cluster(**NOTICE_FREEZES if frozen else {}) as c:
        c.prefiller.may_start.clear()
        request = asyncio.create_task(c.complete())
        await until(lambda: c.prefiller.requests)
        if frozen:
            await c.prefiller.freeze(fault)
        elif fault == "death":
            await c.prefiller.kill()
        else:
            c.prefiller.reply = refuse
            c.prefiller.may_start.set()
        assert await request == {"decoder": c.decoder.url, "cache_from": None}
    assert [seen.outcome for seen in c.decoder.requests] == ["finished"]
    assert [pairing.withdrawn for pairing in c.decoder.tickets.values()] == [False]
    reason = {"refusal": "prompt too long", "death": "broke"}.get(fault, "stopped answering")
    assert any("prefill was given up" in each and reason in each for each in plugin_warnings)


@pytest.mark.parametrize("stream", [False, True])
@asynchronous
async def test_a_decoder_that_dies_before_its_first_token_is_replaced(stream):
    async with cluster(prefillers=2, decoders=2) as c:
        c.prefiller.may_start.clear()
        request = asyncio.create_task(c.post(stream=stream))
        await until(lambda: c.prefiller.requests)
        await c.decoder.kill()
        response = await request
        result = await (next_event(response) if stream else response.json())
        assert result == {"decoder": c.decoders[1].url, "cache_from": c.prefillers[1].url}
    assert c.prefiller.requests[0].outcome == "aborted"


@pytest.mark.parametrize(
    ("fault", "options", "code", "reason"),
    [
        ("death", {}, 502, "the connection broke"),
        ("server", NOTICE_FREEZES, 502, "/health did not answer"),
        ("engine", NOTICE_FREEZES, 502, "was silent"),
        ("stall", {"request_timeout": 1}, 504, "--request-timeout"),
    ],
)
@asynchronous
async def test_requests_on_a_failing_decoder_end_in_clear_errors(fault, options, code, reason):
    async with cluster(**options) as c:
        c.decoder.may_finish.clear()
        stream = await c.post(stream=True)
        assert (await next_event(stream))["cache_from"] == c.prefiller.url
        whole = asyncio.create_task(c.post())
        await until(lambda: len(c.prefiller.requests) == 2)
        if fault == "death":
            await c.decoder.kill()
        elif fault != "stall":
            await c.decoder.freeze(fault)

        error = (await next_event(stream))["error"]  # and not the half event before it
        assert error["code"] == code
        assert reason in error["message"]
        assert await stream.content.read() == b"data: [DONE]\n\n"
        response = await whole
        assert response.status == (503 if options is NOTICE_FREEZES else code)
        assert reason in (await response.json())["error"]["message"]

        if options is NOTICE_FREEZES:
            await c.decoder.thaw()
            await c.until_live(c.decoder)
            assert (await c.complete())["cache_from"] == c.prefiller.url


@pytest.mark.parametrize("side", ["prefillers", "decoders"])
@asynchronous
async def test_a_new_request_gets_past_a_frozen_engine(side):
    async with cluster(prefillers=2, decoders=2, health_timeout=0.5) as c:
        frozen, survivor = getattr(c, side)
        await frozen.freeze("engine")
        assert survivor.url in (await c.complete()).values()
        assert "was silent" in await c.problem(frozen)


@asynchronous
async def test_one_missed_check_only_puts_an_instance_last():
    async with cluster(decoders=2, **CHECK_OFTEN, health_timeout=30) as c:
        c.decoder.health_status = 503
        await more_checks(c.decoder, 1)
        c.decoder.may_check.clear()  # the next check hangs
        await more_checks(c.decoders[1], 2)
        assert await c.problem(c.decoder) is None
        assert {(await c.complete())["decoder"] for _ in range(3)} == {c.decoders[1].url}


@asynchronous
async def test_a_stream_that_still_flows_outlives_its_dropped_decoder():
    dropped = asyncio.Event()

    async def trickle(request, body):
        response = await event_stream(request)
        while not dropped.is_set():
            await response.write(b"data: {}\n\n")
            await asyncio.sleep(0.01)
        await response.write(b"data: [DONE]\n\n")
        return response

    async with cluster(health_interval=0.3) as c:
        c.decoder.reply = trickle
        response = await c.post(stream=True)
        c.decoder.health_status = 503
        await c.until_live(c.decoder, False)
        await more_checks(c.decoder, 1)
        dropped.set()
        assert set((await response.read()).split(b"\n\n")) == {b"data: {}", b"data: [DONE]", b""}
