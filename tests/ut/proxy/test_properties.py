"""Whatever a client or an engine sends, the client gets an answer or an error in OpenAI's form."""

import asyncio
import json
import logging
from contextlib import AsyncExitStack

import msgspec
import pytest
from aiohttp import web
from hypothesis import example, given, settings
from hypothesis import strategies as st

from backend_plugin.proxy.completion import MAX_STRUCTURE_MARKS, Completion
from backend_plugin.proxy.errors import ProxyError
from backend_plugin.proxy.health import _control_address, _UnusableError
from backend_plugin.proxy.instances import CONSUMER, Instance
from backend_plugin.transfer.channel import Address
from backend_plugin.transfer.tickets import PORT_METRIC, TICKET_KEY
from tests.support.damage import ODD_JSON, damaged, spliced, with_each_oddity
from tests.support.proxy import PATIENCE, asynchronous, cluster, event_stream

BODY = {
    "prompt": [[1, 2]],
    "messages": [{"role": "user", "content": [{"image_url": {"url": "data:,"}}]}],
    "echo": False,
    "truncate_prompt_tokens": 9,
    "vllm_xargs": {"a": 1},
    "kv_transfer_params": None,
}
BODIES = damaged(BODY, msgspec.json, ODD_JSON)
TICKET = {TICKET_KEY: "ticket"}


def assert_passed_on_or_refused(body):
    try:
        completion = Completion(body, chat=True)
    except ProxyError as error:
        refusal = json.loads(error.to_json())["error"]
    else:
        assert completion.can_disaggregate in (True, False)
        for sent in (completion.for_decoder(TICKET), completion.for_prefiller(TICKET)):
            fields = msgspec.json.decode(sent, type=dict[str, msgspec.Raw])
            assert json.loads(bytes(fields["kv_transfer_params"])) == TICKET
        return
    assert refusal["code"] == 400
    assert len(refusal["message"]) < 1000


def test_any_field_may_hold_anything():
    for body in with_each_oddity(BODY, msgspec.json, ODD_JSON):
        assert_passed_on_or_refused(body)


@settings(max_examples=300)
@given(BODIES)
def test_a_damaged_body_is_passed_on_or_refused(body):
    assert_passed_on_or_refused(body)


def test_a_body_of_too_many_objects_is_refused_unread():
    with pytest.raises(ProxyError, match=f"more than {MAX_STRUCTURE_MARKS} lists"):
        Completion(b'{"messages": [' + b"[]," * MAX_STRUCTURE_MARKS, chat=True)


@pytest.fixture(scope="module")
def run():
    """Runs `scenario(cluster)` at one proxy. It must log no exception, and then serve as ever."""
    faults, handler = [], logging.Handler(logging.ERROR)
    handler.emit = lambda record: faults.append(handler.format(record))

    async def check(scenario):
        await scenario(c)
        c.prefiller.reply = c.decoder.reply = None
        assert (await c.complete())["cache_from"] == c.prefiller.url
        await c.until_idle()

    def run_checked(scenario):
        faults.clear()
        runner.run(asyncio.wait_for(check(scenario), PATIENCE))
        assert not faults

    with asyncio.Runner() as runner:
        stack = AsyncExitStack()
        c = runner.run(stack.enter_async_context(cluster()))
        logging.getLogger().addHandler(handler)
        yield run_checked
        logging.getLogger().removeHandler(handler)
        runner.run(stack.aclose())


@settings(max_examples=60)
@given(BODIES)
def test_a_client_cannot_upset_the_proxy(run, body):
    async def accept(request, _):
        return web.json_response({"accepted": True})

    async def scenario(c):
        c.decoder.reply, headers = accept, {"Content-Type": "application/json"}
        async with c.client.post("/v1/completions", data=body, headers=headers) as response:
            answer = await response.json()
        assert answer == {"accepted": True} or answer["error"]["code"] == response.status == 400

    run(scenario)


def http(status=b"200 OK", headers=b"Content-Type: application/json", body=b"{}"):
    head = b"HTTP/1.1 %b\r\nConnection: close\r\n%b\r\n" % (status, headers)
    return head + b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)


STREAM = b"Content-Type: text/event-stream"
EVENTS = b'data: {"choices":[{"finish_reason":"stop"}]}\n\ndata: [DONE]\n\n'
ANSWERS = st.one_of(
    spliced(http()),
    spliced(http(headers=STREAM, body=EVENTS)),
    st.builds(http, status=st.integers(0, 999).map(b"%03d X".__mod__)),
    st.builds(http, headers=st.binary(max_size=8).map(b"X-Request-Id: ".__add__)),
    st.builds(http, headers=st.just(STREAM), body=st.sampled_from(ODD_JSON) | spliced(EVENTS)),
)


@pytest.mark.parametrize("side", ["prefiller", "decoder"])
@settings(max_examples=60)
@given(answer=ANSWERS)
@example(answer=b"")
@example(answer=b"\xff\xfe\r\n\r\n")
@example(answer=http(status=b"101 Switching Protocols"))
@example(answer=http(status=b"204 No Content"))
@example(answer=http(status=b"999 \xff"))
@example(answer=http(headers=b"Content-Type: \xff\x7f"))
@example(answer=http(headers=b"Content-Encoding: gzip"))
@example(answer=http(headers=STREAM).replace(b"\r\n0\r\n", b"\r\n\xff\r\n"))
def test_an_engine_cannot_upset_the_proxy(run, side, answer):
    async def reply(request, body):
        if side == "prefiller":  # its cache is sound, whatever it then says
            await usual(request, body)
        request.transport.write(answer)
        request.transport.close()
        await asyncio.Future()  # cancelled as the connection closes

    async def scenario(c):
        nonlocal usual
        usual, getattr(c, side).reply = c.prefiller._prefill, reply
        async with await c.post() as response:
            body = await response.read()
        if side == "prefiller":
            assert json.loads(body)["decoder"] == c.decoder.url
        elif b"HTTP/1.1 %d" % response.status not in answer:
            assert json.loads(body)["error"]["code"] == response.status == 502

    usual = None
    run(scenario)


@pytest.mark.parametrize("stream", [False, True])
@asynchronous
async def test_an_answer_without_end_is_cut_off(stream, monkeypatch):
    async def flood(request, body):
        if not stream:
            return web.Response(body=b"a" * 2000)
        response = await event_stream(request)
        await response.write(b"a" * 2000)
        return response

    monkeypatch.setattr("backend_plugin.proxy.answer.MAX_ANSWER_BYTES", 1000)
    async with cluster() as c:
        c.decoder.reply = flood
        assert "more than 1000 bytes" in await c.error(502)


def gauge(host, port):
    return f'{PORT_METRIC}{{host="{host}",role="kv_consumer"}} {port}\n'.encode()


@settings(max_examples=200)
@given(st.one_of([spliced(gauge("::1", port)) for port in ("8202.0", "NaN", "1e400", "9" * 5000)]))
def test_any_metrics_give_an_address_or_a_reason(page):
    assert (control := control_in(page)) is None or 0 < control.port < 2**16


@pytest.mark.parametrize(
    ("label", "host"), [("::1", "::1"), ("[::1]", "::1"), ("::", "fd00::7"), ("[::]", "fd00::7")]
)
def test_an_ipv6_host_in_the_metrics(label, host):
    assert control_in(gauge(label, 8202.0)) == Address(host, 8202)


def control_in(page):
    """Where a health check would greet the engine that shows this page. Nothing is contacted."""
    instance = Instance(CONSUMER, "http://[fd00::7]:8102")
    try:
        return _control_address(instance, page.decode(errors="replace"))
    except _UnusableError:
        return None
