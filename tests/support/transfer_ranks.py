"""Senders and receivers over small caches of known contents, joined by real Mooncake."""

import time
from contextlib import ExitStack
from functools import cache

import torch

from backend_plugin.transfer.background import Background
from backend_plugin.transfer.exchange import Prompt
from backend_plugin.transfer.layout import Describe, Description, LayerShard, RankLayout, Section
from backend_plugin.transfer.mooncake import MooncakeTransport
from backend_plugin.transfer.options import TransferOptions
from backend_plugin.transfer.outgoing import Prefill
from backend_plugin.transfer.rank_cache import CachedLayer
from backend_plugin.transfer.receiver import Load, Receiver
from backend_plugin.transfer.sender import Sender

HOST, TILE, BLOCKS, EMPTY = "127.0.0.1", 16, 12, -1.0


def no_fence():
    return lambda: None


@cache
def transport_of(side):
    return MooncakeTransport(HOST, TransferOptions())


def rank_layout(layers, **facts):
    return RankLayout("model", facts, {}, {name: layer.shard for name, layer in layers.items()})


def empty_layers(names, heads, rank, ranks, block_size, width=8):
    """Attention layers in one group, each with a cache of [blocks, tiles, heads, width]."""
    section = Section.of_rank(heads, width * 4, rank, ranks)
    shard = LayerShard((section,), TILE, block_size, False)
    shape = (BLOCKS, block_size // TILE, section.heads, width)
    return {name: CachedLayer(shard, 0, [torch.full(shape, EMPTY)]) for name in names}


def true_rows(name, layer, rows):
    """Every element of every layer, row and head has a value of its own."""
    section, width = layer.shard.sections[0], layer.views[0].shape[3]
    values = torch.arange(rows * section.total_heads * width) + ord(name) / 256
    return values.view(rows, -1, width).narrow(1, section.first_head, section.heads)


def held_rows(layer, table):
    return layer.views[0][table].flatten(0, 1)


class Pair(ExitStack):
    """A prefiller and a decoder, each a list of (layers, sender or receiver) by rank."""

    def __init__(self, prefiller_layers, decoder_layers, tokens, timeout=20):
        super().__init__()
        self.prompt = Prompt.of("ticket", range(tokens + 1))
        self.source, self.target = [9, 2, 5, 4, 7], [3, 8, 1, 6, 10, 11, 2]
        there, here = Background("", timeout), Background("", timeout)
        self.callback(there.close)
        self.callback(here.close)
        self.senders = [
            Sender(layers, HOST, transport_of("prefiller"), there) for layers in prefiller_layers
        ]
        ranks = len(decoder_layers)
        self.receivers = [
            Receiver(
                rank_layout(layers), layers, rank, ranks, transport_of("decoder"), here, no_fence
            )
            for rank, layers in enumerate(decoder_layers)
        ]
        self._prefiller_layers = prefiller_layers
        pairs = zip(self.senders, prefiller_layers, strict=True)
        description = Description([(one.address, rank_layout(layers)) for one, layers in pairs])

        async def describe(channel):
            await channel.receive(Describe)
            channel.send(description)

        self._producer = there.listen(HOST, 0, describe)

    def load(self, cached_tokens=0, prompt=None):
        load = Load("d", prompt or self.prompt, self._producer, cached_tokens, [self.target])
        for receiver in self.receivers:
            receiver.start(load)

    def begin(self, end, preemptions=0):
        """Start a step, with the whole prompt's cache in place."""
        for sender, layers in zip(self.senders, self._prefiller_layers, strict=True):
            sender.begin_step([Prefill("p", self.prompt, [self.source], preemptions, end)], ())
            for name, layer in layers.items():
                (view,) = layer.views
                rows = true_rows(name, layer, len(self.source) * view.shape[1])
                view[self.source] = rows.unflatten(0, (len(self.source), -1))

    def finish(self, preemptions=0):
        for sender in self.senders:
            sender.end_step(no_fence)
            sender.begin_step(
                [Prefill("p", self.prompt, [self.source], preemptions, finished=True)], ()
            )


def outcomes(sides):
    found, deadline = {}, time.monotonic() + 60
    while len(found) < len(sides):
        assert time.monotonic() < deadline, "a transfer did not end"
        found |= {side: outcome for side in sides for outcome in side.take_finished()}
        time.sleep(0.002)
    return [found[side] for side in sides]
