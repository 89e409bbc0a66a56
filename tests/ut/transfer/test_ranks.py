"""Bytes move between ranks through real Mooncake, in the laboratory's private network."""

import ctypes
import threading
import time
from itertools import permutations, product
from unittest import mock

import pytest
import torch

from backend_plugin.system.capture_lock import CAPTURE_LOCK
from backend_plugin.transfer.channel import TransferError
from backend_plugin.transfer.exchange import Prompt
from backend_plugin.transfer.layout import PIECE_BYTES
from backend_plugin.transfer.outcome import Outcome
from backend_plugin.transfer.rank_cache import CachedLayer
from tests.support.lab import laboratory
from tests.support.server import wait_until
from tests.support.transfer_ranks import (
    EMPTY,
    TILE,
    Pair,
    empty_layers,
    held_rows,
    no_fence,
    outcomes,
    transport_of,
    true_rows,
)

TOKENS, ROWS = 100, 7


@pytest.fixture(scope="module")
def lab():
    with laboratory() as call:
        yield call


def rows_held(layer, pair):
    return int((held_rows(layer, pair.target) != EMPTY).flatten(1).all(1).sum())


def assert_landed(layers, pair, first_row=0):
    for name, layer in layers.items():
        rows = held_rows(layer, pair.target)[first_row:ROWS]
        assert torch.equal(rows, true_rows(name, layer, ROWS)[first_row:]), name
        assert (layer.views[0] != EMPTY).sum() == rows.numel(), "something else was written"


def simple_pair(timeout=20, width=8):
    source, target = (empty_layers("ab", 2, 0, 1, size, width) for size in (32, 16))
    return Pair([source], [target], TOKENS, timeout), source, target


def reshard():
    for sending, receiving, heads in product((1, 2, 4, 8), (1, 2, 4, 8), (1, 2, 4)):
        stages = ("a", "b") if sending < 4 else ("ab",)
        sources = [empty_layers(s, heads, r, sending, 32) for s in stages for r in range(sending)]
        targets = [empty_layers("ab", heads, rank, receiving, 16) for rank in range(receiving)]
        with Pair(sources, targets, TOKENS) as pair:
            pair.load(cached_tokens=2 * TILE)
            pair.begin(TOKENS)
            pair.finish()
            for layers, outcome in zip(targets, outcomes(pair.receivers), strict=True):
                assert outcome.failure is None, outcome
                assert_landed(layers, pair, first_row=2)
                once = sum((ROWS - 2) * layer.views[0][0, 0].nbytes for layer in layers.values())
                assert outcome.bytes == once, (sending, receiving, heads)
            assert not any(outcome.failure for outcome in outcomes(pair.senders))


def test_each_element_is_written_once_at_any_sizes(lab):
    lab(reshard)


def send_layer_by_layer():
    pair, _, target = simple_pair()
    with pair:
        pair.load()
        pair.begin(40)
        pair.senders[0].layers_done("a", no_fence)
        wait_until(lambda: rows_held(target["a"], pair) == 2, 30, "the chunk's whole tiles")
        assert rows_held(target["b"], pair) == 0
        pair.senders[0].end_step(no_fence)
        pair.begin(TOKENS)
        pair.senders[0].layers_done("a", no_fence)
        wait_until(lambda: rows_held(target["a"], pair) == ROWS, 30, "the first layer")
        assert rows_held(target["b"], pair) == 2
        assert not pair.receivers[0].take_finished()
        pair.finish()
        assert outcomes(pair.receivers)[0].failure is None
        assert_landed(target, pair)


def test_a_layer_lands_before_the_next_is_computed(lab):
    lab(send_layer_by_layer)


def note_whether_copies_exclude_a_capture():
    pair_rows, excluded = CachedLayer.pair_rows, []

    def watched(*arguments):
        for copy in pair_rows(*arguments):
            excluded.append(CAPTURE_LOCK._is_owned())
            yield copy

    pair, _, target = simple_pair()
    with pair, mock.patch.object(CachedLayer, "pair_rows", watched):
        pair.load()
        pair.begin(TOKENS)
        pair.finish()
        outcomes(pair.receivers)
        assert_landed(target, pair)
    return excluded


def test_neither_side_copies_while_a_graph_is_captured(lab):
    assert set(lab(note_whether_copies_exclude_a_capture)) == {True}


def send_large_rows():
    pair, _, target = simple_pair(width=PIECE_BYTES // 4 // 2 + 16)  # two heads exceed a buffer
    with pair:
        pair.load()
        pair.begin(TOKENS)
        pair.finish()
        assert outcomes(pair.receivers)[0].failure is None
        assert_landed(target, pair)


def test_rows_larger_than_a_buffer_are_split(lab):
    lab(send_large_rows)


def survive_preemption():
    pair, source, target = simple_pair(timeout=2)
    with pair:
        pair.begin(64)
        pair.senders[0].end_step(no_fence)
        pair.senders[0].begin_step([], ())
        for layer in source.values():
            layer.views[0].zero_()  # another request has the blocks
        pair.load()
        time.sleep(2.5)  # heartbeats outlast the timeout
        assert rows_held(target["a"], pair) == 0
        pair.source.reverse()
        pair.begin(TOKENS, preemptions=1)
        pair.finish(preemptions=1)
        assert outcomes(pair.receivers)[0].failure is None
        assert_landed(target, pair)


def test_a_preempted_prefill_sends_nothing_from_blocks_that_it_lost(lab):
    lab(survive_preemption)


def write_late():
    pair, _, target = simple_pair(timeout=2)
    stalled, transport = threading.Event(), transport_of("prefiller")

    def stall(*arguments):
        stalled.wait(30)
        raise TransferError("stalled")

    with pair:
        pair.load()
        with mock.patch.object(transport, "write", side_effect=stall) as write:
            pair.begin(TOKENS)
            pair.finish()
            assert "was silent for 2 s" in outcomes(pair.receivers)[0].failure
            stalled.set()
            assert outcomes(pair.senders)[0].failure
        _, _, address, size, _ = write.call_args.args

        def write_and_be_overtaken(*arguments):
            type(transport).write(transport, *arguments)
            ctypes.memset(address, 0, size)  # as the first write would, had it begun to land

        pair.load()
        with mock.patch.object(transport, "write", write_and_be_overtaken):
            pair.begin(TOKENS)
            pair.finish()
            assert outcomes(pair.receivers)[0].failure is None
        assert_landed(target, pair)


def test_a_write_that_lands_after_its_deadline_harms_no_later_request(lab):
    lab(write_late)


def ask_too_late():
    pair, _, _ = simple_pair(timeout=2)
    with pair:
        pair.begin(TOKENS)
        pair.finish()
        assert "no decoder asked" in outcomes(pair.senders)[0].failure
        pair.load()
        assert "the cache is gone" in outcomes(pair.receivers)[0].failure


def test_a_decoder_that_asks_too_late_is_told_at_once(lab):
    lab(ask_too_late)


def leave(moment):
    sources = [empty_layers("ab", 2, rank, 2, 32) for rank in range(2)]
    targets = [empty_layers("ab", 2, rank, 2, 16) for rank in range(2)]
    with Pair(sources, targets, TOKENS, timeout=2) as pair:
        transport, writing, left = transport_of("prefiller"), threading.Event(), threading.Event()

        def write_once_it_has_left(*arguments):
            writing.set()
            left.wait(30)
            type(transport).write(transport, *arguments)

        with mock.patch.object(transport, "write", write_once_it_has_left):
            pair.load()
            if moment == "during a write":
                pair.begin(TOKENS)
                pair.finish()
                assert writing.wait(30)
            for receiver in pair.receivers:
                receiver.withdraw("d")
            left.set()
            received = outcomes(pair.receivers)
        if moment == "before the prefill":
            pair.begin(TOKENS)
            pair.finish()
        return received + outcomes(pair.senders)


@pytest.mark.parametrize("moment", ["before the prefill", "during a write"])
def test_a_client_that_leaves_is_a_fault_on_no_rank(lab, moment):
    ended = lab(leave, moment)
    assert [outcome.cancelled for outcome in ended] == [True] * 4, ended


def test_a_fault_on_one_rank_outweighs_a_cancellation_on_another():
    fault, cancellation = Outcome("r", failure="fault"), Outcome("r", 0, 0, "left", cancelled=True)
    for ranks in permutations([fault, cancellation, Outcome("r")]):
        merged = Outcome("r")
        for rank in ranks:
            merged.merge(rank)
        assert merged == fault


def end_early(how):
    pair, _, target = simple_pair()
    with pair:
        pair.load(prompt=Prompt.of("ticket", [7] * (TOKENS + 1)) if how == "prompt" else None)
        pair.begin(40)
        if how != "prompt":
            pair.senders[0].end_step(no_fence)
            wait_until(lambda: rows_held(target["b"], pair) == 2, 30, "the first chunk")
        if how == "abandon":
            pair.senders[0].begin_step([], ["ticket"])
        elif how == "cancel":
            pair.receivers[0].cancel("d", "the client left")
        return outcomes(pair.receivers)[0].failure


@pytest.mark.parametrize(
    ("how", "reason"),
    [
        ("prompt", "the prompt's tokens differ"),
        ("abandon", "its request ended before the prefill did"),
        ("cancel", "the client left"),
    ],
)
def test_a_failed_load_says_why(lab, how, reason):
    assert reason in lab(end_early, how)
