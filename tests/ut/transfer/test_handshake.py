"""What two sides check before any byte moves. These use loopback sockets, and no Mooncake."""

import asyncio
import pickle
import sys
from unittest import mock

import msgspec
import pytest

from backend_plugin.core.errors import PluginError
from backend_plugin.transfer import channel
from backend_plugin.transfer.background import Background
from backend_plugin.transfer.channel import Address, Hello, TransferError, connect, listen
from backend_plugin.transfer.desk import TicketDesk
from backend_plugin.transfer.layout import (
    Describe,
    LayerShard,
    RankLayout,
    Section,
    assign_shares,
    require_compatible,
)
from backend_plugin.transfer.mooncake import import_mooncake
from backend_plugin.transfer.options import TransferOptions
from backend_plugin.transfer.tickets import open_ticket, ticket_in
from tests.support.server import free_port


def layout(model="a", dtype="bfloat16", mark=1, heads=4, block_size=16, name="layer", ranks=1):
    shard = LayerShard((Section.of_rank(heads, 64, 0, ranks),), 16, block_size, slides=True)
    return RankLayout(model, {"dtype": dtype}, {"qkv": mark}, {name: shard})


@pytest.mark.parametrize(
    ("decoder", "message"),
    [
        (layout(dtype="float32"), "dtype is bfloat16 on the prefiller and float32 on the decoder"),
        (
            layout("b", mark=2),
            "prefiller runs a and the decoder b, and their weights differ in qkv",
        ),
        (layout(heads=2), "4 heads of 64 bytes on the prefiller and 2 heads of 64 bytes on the"),
        (layout(name="draft layer"), "the prefiller has no draft layer"),
        (layout(block_size=64), "the block sizes are 16 and 64"),
    ],
)
def test_a_mismatch_names_both_values(decoder, message):
    with pytest.raises(TransferError, match=message):
        require_compatible(decoder, [layout()])


def test_the_same_weights_under_another_path_are_the_same_model():
    require_compatible(layout("/models/a"), [layout("org/a", block_size=32)])
    assert assign_shares(layout("/models/a"), [layout("org/a")], 0)[0][0].heads == 4


def test_a_head_that_no_rank_holds_is_never_skipped():
    with pytest.raises(TransferError, match="holds head 2 of layer"):
        assign_shares(layout(), [layout(ranks=2)], 0)


def talk(client):
    async def serve(peer):
        await peer.receive(Describe)

    async def run():
        async with await listen("127.0.0.1", 0, "secret", 0.5, serve) as server:
            return await client(Address(*server.sockets[0].getsockname()))

    return asyncio.run(run())


def test_a_wrong_token_is_refused():
    async def client(address):
        async with connect(address, "guess", 5):
            pass

    with pytest.raises(TransferError, match="BACKEND_PLUGIN_TRANSFER_TOKEN differs"):
        talk(client)


def framed(body):
    return len(body).to_bytes(4, "big") + body


GREETING = framed(msgspec.msgpack.encode(Hello(channel.PROTOCOL_VERSION, "secret")))


@pytest.mark.parametrize(
    ("sent", "answer"),
    [
        (framed(msgspec.msgpack.encode(Hello(99, "secret"))), "version 99, and this side 1"),
        (b"GET / HTTP/1.1\r\n\r\n", "the limit is 4096"),
        (GREETING + (2**30).to_bytes(4, "big"), f"the limit is {channel.MAX_MESSAGE_BYTES}"),
        (GREETING + framed(pickle.dumps(Describe())), "malformed"),
        (GREETING + framed(msgspec.msgpack.encode({"type": "Describe", "more": 1})), "malformed"),
        (GREETING + GREETING, "malformed"),
        (GREETING, "was silent for 0.5 s"),
    ],
)
def test_a_bad_message_ends_the_connection_with_the_reason(sent, answer):
    async def client(address):
        reader, writer = await asyncio.open_connection(address.host, address.port)
        writer.write(sent)
        try:
            return await asyncio.wait_for(reader.read(), 10)
        finally:
            writer.close()

    assert answer.encode() in talk(client)


@pytest.mark.parametrize(
    "params",
    [None, "x", {}, {"layerwise_ticket": 1}, {"layerwise_ticket": "x" * 65}, {"host": "x"},
     {"layerwise_ticket": "x", "host": "y"}],
)  # fmt: skip
def test_only_a_ticket_passes_as_transfer_parameters(params):
    assert ticket_in(params) is None
    assert ticket_in({"layerwise_ticket": "x"}) == "x"


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"prefill": {"tp_size": 2}}, "unknown field `prefill`"),
        ({"timeout": 0}, "timeout"),
        ({"mooncake_protocol": "udp"}, "mooncake_protocol"),
        ({"mooncake_protocol": "efa"}, "'efa'.*mooncake_protocol"),
        ({"device_name": "mlx5_0"}, "needs the protocol"),
    ],
)
def test_bad_options_are_refused(extra, message):
    with pytest.raises(PluginError, match=message):
        TransferOptions.parse(extra)


def test_a_missing_mooncake_names_the_extra_and_the_libraries():
    absent = mock.patch.dict(sys.modules, {"mooncake.engine": None})
    with absent, pytest.raises(PluginError, match=r"\[mooncake\].*libibverbs1"):
        import_mooncake()


def test_an_expired_ticket_tells_the_proxy_why():
    background, address = Background("", 20), Address("127.0.0.1", free_port())
    desk = TicketDesk(address, background, lifetime=1)

    async def wait():
        async with open_ticket(address, address, "", 20) as ticket:
            desk.claim(ticket_in(ticket.kv_transfer_params)).decide(prefill_needed=True)
            assert await ticket.prefill_needed(20)
            await asyncio.sleep(1.5)
            return await ticket.failure()

    try:
        assert "within request_timeout" in asyncio.run(wait())
    finally:
        background.close()
