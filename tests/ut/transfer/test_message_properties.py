"""Whatever a peer sends gives a message or a TransferError, and the listener serves the next."""

import asyncio
from contextlib import suppress
from unittest import mock

import msgspec
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from backend_plugin.core.errors import PluginError
from backend_plugin.transfer.background import Background
from backend_plugin.transfer.channel import (
    MAX_MESSAGE_BYTES,
    Address,
    Channel,
    Hello,
    Refusal,
    TransferError,
    Welcome,
    connect,
)
from backend_plugin.transfer.desk import TicketDesk
from backend_plugin.transfer.exchange import (
    Heartbeat,
    Offer,
    Place,
    Prompt,
    Pull,
    TransportAddress,
    Want,
)
from backend_plugin.transfer.layout import Description, Share, assign_shares, require_compatible
from backend_plugin.transfer.options import TransferOptions
from backend_plugin.transfer.sender import Sender
from backend_plugin.transfer.tickets import TICKET_KEY, Decision, Failed, OpenTicket, ticket_in
from tests.support.damage import ODD_MESSAGEPACK, VALUES, damaged, with_each_oddity
from tests.support.server import free_port
from tests.support.transfer_ranks import HOST, empty_layers, rank_layout

ADDRESS = Address(HOST, 1)
DECODER = rank_layout(empty_layers("a", 2, 0, 1, 16), dtype="float32")
DESCRIPTION = Description(
    [(ADDRESS, rank_layout(empty_layers("a", 2, i, 2, 16), dtype="float32")) for i in range(2)]
)
PULL = Pull(
    Prompt.of("ticket", range(40)),
    1,
    TransportAddress(HOST, 1, "x"),
    [Want(Share("a", 0, 0, 2), 0)],
)
OPEN_TICKET = OpenTicket("ticket", ADDRESS)
MESSAGES = [
    Hello(1, "token"),
    Refusal("why"),
    OPEN_TICKET,
    Decision(True),
    Failed("why"),
    DESCRIPTION,
    PULL,
    Offer(0, 1),
    Place(4096),
]


def damaged_message(message):
    return damaged(msgspec.to_builtins(message), msgspec.msgpack, ODD_MESSAGEPACK)


def framed(body):
    return len(body).to_bytes(4, "big") + body


async def received(body, expected):
    """The message, or the TransferError."""
    reader = asyncio.StreamReader(limit=MAX_MESSAGE_BYTES)
    reader.feed_data(framed(body))
    try:
        return await Channel(reader, None, "the peer", 20).receive(expected)
    except TransferError as error:
        return error


async def assert_read_or_refused(bodies, expected):
    for body in bodies:
        result = await received(body, expected)
        if isinstance(result, TransferError):
            assert str(result).startswith(("the peer sent a malformed", "the peer refused"))
            assert len(str(result).encode()) < 10_000
        else:
            assert await received(msgspec.msgpack.encode(result), expected) == result


@pytest.mark.parametrize("message", MESSAGES, ids=lambda message: type(message).__name__)
def test_any_field_may_hold_anything(message):
    bodies = with_each_oddity(msgspec.to_builtins(message), msgspec.msgpack, ODD_MESSAGEPACK)
    asyncio.run(assert_read_or_refused(bodies, type(message)))


@settings(max_examples=300)
@given(st.one_of([st.tuples(st.just(type(one)), damaged_message(one)) for one in MESSAGES]))
def test_a_damaged_message_is_read_or_refused(case):
    expected, body = case
    asyncio.run(assert_read_or_refused([body], expected))


def second_rank_without_sections():
    document = msgspec.json.decode(msgspec.json.encode(DESCRIPTION))
    document["ranks"][1][1]["layers"]["a"][0] = []
    return msgspec.msgpack.encode(document)


@settings(max_examples=200)
@given(damaged_message(DESCRIPTION))
@example(msgspec.msgpack.encode(DESCRIPTION))
@example(second_rank_without_sections())
def test_any_description_gives_each_head_once_or_is_refused(body):
    description = asyncio.run(received(body, Description))
    if isinstance(description, TransferError):
        return
    layouts = [layout for _, layout in description.ranks]
    with suppress(TransferError):
        require_compatible(DECODER, layouts)
        shares = [share for rank in assign_shares(DECODER, layouts, 0) for share in rank]
        heads = [share.first_head + i for share in shares for i in range(share.heads)]
        assert sorted(heads) == [0, 1]


@pytest.fixture(scope="module")
def listeners():
    """Where a real ticket desk and a real sender take each message. No prefill ever comes."""
    background, desk = Background("", 20), Address(HOST, free_port())
    TicketDesk(desk, background, lifetime=20)
    sender = Sender(empty_layers("a", 2, 0, 1, 16), HOST, None, background)
    with mock.patch("backend_plugin.transfer.sender.HEARTBEAT_SECONDS", 0.001):
        yield {OpenTicket: desk, Pull: sender.address}
    background.close()


async def answer_to(body, address):
    async with connect(address, "", 20) as channel:
        channel._writer.write(framed(body))
        try:
            return type(await channel.receive(Welcome | Heartbeat)).__name__
        except TransferError as error:
            return str(error).removeprefix(f"{address} ")


@pytest.mark.parametrize(("message", "answer"), [(OPEN_TICKET, "Welcome"), (PULL, "Heartbeat")])
@settings(max_examples=100)
@given(data=st.data())
def test_a_listener_answers_anything_and_lives_on(listeners, message, answer, data):
    address = listeners[type(message)]
    said = asyncio.run(answer_to(data.draw(damaged_message(message)), address))
    assert said == answer or said.startswith("refused: "), said


@pytest.mark.parametrize("host", ["", "a\0b", "a b", "a\n", "a" * 256])
def test_a_host_that_no_resolver_could_take_is_malformed(host):
    body = msgspec.msgpack.encode(OpenTicket("ticket", Address(host, 1)))
    assert "malformed" in str(asyncio.run(received(body, OpenTicket)))


def test_a_pull_is_understood_with_or_without_the_incarnation():
    """Earlier versions have a plain Address there."""
    older = msgspec.structs.replace(PULL, transport=ADDRESS)
    pull = asyncio.run(received(msgspec.msgpack.encode(older), Pull))
    assert pull.transport == TransportAddress(HOST, 1, "")
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(PULL.transport), type=Address) == ADDRESS


ANYTHING = VALUES | st.sampled_from(["\ud800", {"\ud800": "a"}, 10**400, "a\0"])


@settings(max_examples=100)
@given(ANYTHING | st.fixed_dictionaries({TICKET_KEY: ANYTHING}))
@example({TICKET_KEY: "\ud800"})
def test_any_transfer_parameters_are_a_ticket_that_can_be_sent_or_none(params):
    if (ticket := ticket_in(params)) is not None:
        body = msgspec.msgpack.encode(OpenTicket(ticket, ADDRESS))
        assert asyncio.run(received(body, OpenTicket)).ticket == params[TICKET_KEY]


@settings(max_examples=200)
@given(
    st.dictionaries(
        st.sampled_from([*TransferOptions.__struct_fields__, "\ud800"]), ANYTHING, max_size=2
    )
)
@example({"timeout": "5"})
@example({"timeout": "nan"})
@example({"timeout": 10**400})
def test_any_options_are_usable_or_refused(extra):
    try:
        options, refusal = TransferOptions.parse(extra), None
    except PluginError as error:
        options, refusal = TransferOptions(), str(error)
    assert refusal is None or refusal.startswith("kv_connector_extra_config: ")
    assert 2 <= options.timeout <= 86400


def test_a_quoted_number_is_an_option():
    assert TransferOptions.parse({"timeout": "5"}).timeout == 5
