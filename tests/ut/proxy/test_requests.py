"""What the proxy sends to each side and to the client, while nothing is broken."""

import asyncio
from collections import Counter

import pytest
from aiohttp import web

from backend_plugin.transfer.tickets import TICKET_KEY
from tests.support.proxy import asynchronous, cluster, event_stream, next_event, until

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
SHAPES_THE_PROMPT = {
    "model": "m",
    "prompt": 'héllo "\n',
    "messages": [{"role": "user", "content": [{"image_url": {"url": "data:image/png;base64,AA"}}]}],
    "tools": [{"type": "function", "function": {"parameters": {"z": 1e-7, "a": 2**70}}}],
    "tool_choice": "required",
    "chat_template_kwargs": {"enable_thinking": False},
    "cache_salt": "salt",
    "truncate_prompt_tokens": 100,
    "a_future_field": [1],
}
SHAPES_THE_ANSWER = {
    "max_tokens": 50,
    "max_completion_tokens": 50,
    "min_tokens": 5,
    "n": 3,
    "stream": True,
    "stream_options": {"include_usage": True},
    "logprobs": True,
    "top_logprobs": 4,
    "logprob_token_ids": [7],
    "structured_outputs": {"regex": "a+"},
    "return_token_ids": True,
}


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
@asynchronous
async def test_the_decoder_gets_the_request_and_the_prefiller_its_prompt(path):
    response_format = {"response_format": {"type": "json_object"}}
    body = SHAPES_THE_PROMPT | SHAPES_THE_ANSWER | response_format
    async with cluster() as c:
        await (await c.post(path, **body)).read()
        (ticket,), (decoded,), (prefilled,) = (
            c.decoder.tickets,
            c.decoder.requests,
            c.prefiller.requests,
        )
    params = {"kv_transfer_params": {TICKET_KEY: ticket}}
    assert decoded.path == prefilled.path == path
    assert decoded.body == body | params
    prompt = SHAPES_THE_PROMPT | (response_format if path == CHAT else {})
    assert prefilled.body == prompt | params | {"max_tokens": 1, "stream": False}
    # Templates print tools in the order given.
    assert list(prefilled.body["tools"][0]["function"]["parameters"]) == ["z", "a"]


@asynchronous
async def test_only_requests_that_a_prefiller_can_help_are_split():
    split = [
        {"prompt": [1, 2, 3]},
        {"prompt": ["one, [two]"]},
        {"prompt": [[1, 2, 3]]},
        {"prompt": '["a", "b"]'},
        {"n": 2},
        {"echo": True},
        {"echo": False, "logprobs": 1},
        {"prompt_logprobs": None, "use_beam_search": False, "truncate_prompt_tokens": None},
        {"kv_transfer_params": None, "vllm_xargs": None},
        {"path": CHAT, "logprobs": True},
    ]
    alone = [
        {"prompt": ["a", "b"]},
        {"prompt": [[1], [2]]},
        {"use_beam_search": True},
        {"use_beam_search": "true"},
        {"prompt_logprobs": 0},
        {"echo": True, "logprobs": 0},
        {"path": CHAT, "echo": True},
        {"truncate_prompt_tokens": -1},
        {"truncate_prompt_tokens": "-1"},
    ]
    async with cluster() as c:
        for fields in split:
            assert (await c.complete(**fields))["cache_from"] == c.prefiller.url, fields
        for fields in alone:
            await c.complete(**fields)
            assert "kv_transfer_params" not in c.decoder.requests[-1].body, fields
        assert len(c.decoder.tickets) == len(c.prefiller.requests) == len(split)


@asynchronous
async def test_events_are_relayed_as_they_come_under_an_open_ticket():
    async with cluster() as c:
        c.decoder.may_finish.clear()
        response = await c.post(stream=True)
        assert response.content_type == "text/event-stream"
        assert (await next_event(response))["cache_from"] == c.prefiller.url
        while (await c.states())[c.prefiller.url]["requests"]:
            pass
        assert (await c.states())[c.decoder.url]["requests"] == 1
        assert [pairing.closed for pairing in c.decoder.tickets.values()] == [False]
        c.decoder.may_finish.set()
        assert await response.content.read() == b'data: {"last": true}\n\ndata: [DONE]\n\n'


@pytest.mark.parametrize("size", [1, 2, 3, 7])
@asynchronous
async def test_a_stream_is_unchanged_however_it_is_cut(size):
    sent = "data: é\n\n: a\ndata: b\n\n\n\nno end".encode()

    async def in_pieces(request, body):
        response = await event_stream(request)
        for start in range(0, len(sent), size):
            await response.write(sent[start : start + size])
            await asyncio.sleep(0.001)
        return response

    async with cluster() as c:
        c.decoder.reply = in_pieces
        assert await (await c.post(stream=True)).read() == sent


@asynchronous
async def test_the_prefiller_starts_only_when_the_decoder_asks():
    async with cluster() as c:
        c.decoder.may_start.clear()
        request = asyncio.create_task(c.complete())
        await until(lambda: c.decoder.requests)
        c.decoder.prefill_needed = False
        c.decoder.may_start.set()
        assert (await request)["cache_from"] is None
    assert not c.prefiller.requests


@pytest.mark.parametrize("status", [400, 401, 500])
@asynchronous
async def test_a_decoder_that_answers_before_deciding_is_relayed(status):
    async def refuse(request, body):
        return web.json_response({"error": "no"}, status=status, headers={"X-Request-Id": "r"})

    async with cluster(decoders=2) as c:
        c.decoder.reply = refuse
        response = await c.post(stream=True)
        assert (response.status, await response.json()) == (status, {"error": "no"})
        assert response.headers["X-Request-Id"] == "r"
        assert await c.problem(c.decoder) is None
    assert not c.prefiller.requests
    assert not c.decoders[1].requests


@pytest.mark.parametrize("stream", [False, True])
@asynchronous
async def test_a_prefill_outlasts_a_client_that_has_its_whole_answer(stream):
    async with cluster() as c:
        c.prefiller.may_finish.clear()
        await (await c.post(stream=stream, headers={"Connection": "close"})).read()
        await until(lambda: all(pairing.closed for pairing in c.decoder.tickets.values()))
        assert (await c.states())[c.prefiller.url]["requests"] == 1
        c.prefiller.may_finish.set()
    assert c.prefiller.requests[0].outcome == "finished"


@pytest.mark.parametrize("moment", ["queued", "prefill", "decode"])
@pytest.mark.parametrize("stream", [False, True])
@asynchronous
async def test_a_disconnect_cancels_both_sides(moment, stream):
    async def read():
        async with await c.post(stream=stream) as response:
            await response.read()

    async with cluster() as c:
        c.decoder.may_finish.clear()
        c.prefiller.may_finish.clear()
        if moment != "decode":
            (c.decoder if moment == "queued" else c.prefiller).may_start.clear()
        request = asyncio.create_task(read())
        await until(lambda: (c.decoder if moment == "queued" else c.prefiller).requests)
        await c.health()
        request.cancel()
    outcomes = [seen.outcome for seen in c.decoder.requests + c.prefiller.requests]
    assert outcomes == ["aborted"] * (1 if moment == "queued" else 2)
    assert [pairing.withdrawn for pairing in c.decoder.tickets.values()] == [True]


@asynchronous
async def test_the_least_loaded_go_first_and_equals_take_turns():
    async with cluster(prefillers=2, decoders=2) as c:
        results = [await c.complete() for _ in range(2)]
        assert [each["decoder"] for each in results] == [each.url for each in c.decoders]
        assert [each["cache_from"] for each in results] == [each.url for each in c.prefillers]
        await c.until_idle()

        c.prefiller.may_start.clear()
        held = asyncio.create_task(c.complete())
        await until(lambda: len(c.prefiller.requests) == 2)
        for _ in range(3):
            idle = {"decoder": c.decoders[1].url, "cache_from": c.prefillers[1].url}
            assert await c.complete() == idle
            while (await c.states())[c.prefillers[1].url]["requests"]:
                pass
        c.prefiller.may_start.set()
        await held


@asynchronous
async def test_a_burst_is_spread_evenly_and_waits_for_no_connection():
    count = 120  # aiohttp's default pool holds 100
    async with cluster(prefillers=3, decoders=2, health_timeout=30) as c:
        for decoder in c.decoders:
            decoder.may_start.clear()
        burst = asyncio.gather(*(c.complete() for _ in range(count)))
        await until(lambda: sum(len(each.requests) for each in c.decoders) == count)
        for decoder in c.decoders:
            decoder.may_start.set()
        results = await burst
    assert Counter(each["decoder"] for each in results) == {each.url: 60 for each in c.decoders}
    assert Counter(each["cache_from"] for each in results) == {p.url: 40 for p in c.prefillers}


@asynchronous
async def test_authorization_is_passed_on_and_other_headers_are_not():
    passed = {"Authorization": "Bearer key", "X-Request-Id": "r1"}
    headers = passed | {"Cookie": "a=b", "X-data-parallel-rank": "1", "Host": "localhost"}
    async with cluster() as c:
        await c.complete(path=f"{COMPLETIONS}?a=b", headers=headers)
        models = await c.client.get("/v1/models", headers=headers)
        assert (await models.json())["decoder"] == c.decoder.url
    assert [seen.path for seen in c.decoder.requests] == [COMPLETIONS, "/v1/models"]
    for seen in c.decoder.requests + c.prefiller.requests:
        assert {name for name in headers if seen.headers.get(name) == headers[name]} == set(passed)
