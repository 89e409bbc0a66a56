import os
from unittest import mock

import pytest
import torch

from tests.support.numerics import DTYPES, assert_same_bits, random_tensor
from tests.support.shared_ranks import on_sharing_ranks

pytestmark = pytest.mark.slow

# Empty, one block, two rounds among three ranks, and more than a rank may write at once.
SHAPES = [(0, 4), (1, 7), (3, 2, 5000), (600, 1001)]


def exchange(rank, connect, gather):
    segment, ranks = connect(), len(gather(None))
    for dtype in DTYPES:
        for shape in SHAPES:
            parts = [random_tensor(*shape, dtype=dtype, seed=seed) for seed in range(ranks)]
            total = sum(part.float() for part in parts).to(dtype)
            assert_same_bits(segment.all_reduce(parts[rank]), total)
            assert_same_bits(segment.all_reduce(parts[rank].mT), total.mT)
            for dim in (0, -1):
                assert_same_bits(segment.all_gather(parts[rank], dim), torch.cat(parts, dim))
    return segment.all_reduce(torch.ones(2).long()), segment.all_gather(torch.ones(2).bool(), 0)


@pytest.mark.parametrize("ranks", [pytest.param(2, marks=pytest.mark.exhaustive), 3])
def test_ranks_add_in_their_order_and_decline_other_dtypes(ranks):
    assert [one.result() for one in on_sharing_ranks(exchange, ranks)] == [(None, None)] * ranks


def go_wrong(rank, connect, gather):
    def failure(segment, size):
        with pytest.raises(ValueError, match="rank") as raised:
            segment.all_reduce(torch.ones(size))
        return str(raised.value)

    with mock.patch("os.readlink", return_value="another machine's file"):
        assert connect() is None
    segment = connect()
    messages = [failure(segment, 4 + rank), failure(segment, 4)]
    segment = connect()
    messages += [] if rank else [failure(segment, 4)]
    segment = connect()
    if rank:
        os._exit(0)
    return [*messages, failure(segment, 4)]


def test_no_rank_waits_for_one_that_is_out_of_step_late_or_gone():
    mismatch, later, late, gone = on_sharing_ranks(go_wrong, 2, timeout=1)[0].result()
    assert "rank 0 calls all_reduce of 4 elements in float32, but rank 1" in mismatch
    assert "an earlier exchange between the ranks has failed" in later
    assert "waiting for more than 1000 ms" in late
    assert "rank 1 has exited" in gone
