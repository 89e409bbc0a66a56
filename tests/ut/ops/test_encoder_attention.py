import math
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.numerics import assert_close, assert_same_bits, dtypes, random_tensor
from tests.support.refusals import assert_each_fault_is_refused, ints

SCALE = 0.3


def attend(ops, fused, heads, lengths, window=0):
    """`fused` holds each token's query heads, then its keys, then its values."""
    query, (key, value) = fused[:, :heads], fused[:, heads:].chunk(2, 1)
    plan = ops.plan_encoder_attention(np.cumsum([0, *lengths], dtype=np.int32), len(fused))
    out = torch.full_like(query, math.nan)
    ops.encoder_attention(out, query, key, value, plan, SCALE, window)
    return out


def by_the_formula(fused, heads, lengths, window=0):
    query, (key, value) = fused[:, :heads].double(), fused[:, heads:].double().chunk(2, 1)
    key, value = (x.repeat_interleave(heads // x.shape[1], 1) for x in (key, value))
    owners, places = torch.repeat_interleave(torch.tensor(lengths)), torch.arange(len(fused))
    hidden = (owners[:, None] != owners) | ((places[:, None] - places).abs() >= (window or 2**30))
    scores = (torch.einsum("qhd,khd->hqk", query, key) * SCALE).masked_fill(hidden, -math.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value).to(fused.dtype)


@settings(max_examples=12)
@given(
    dtype=dtypes,
    lengths=st.lists(st.sampled_from([0, 1, 15, 16, 17, 65]), min_size=1, max_size=3),
    heads=st.sampled_from([(1, 1), (3, 1), (2, 2)]),
    head_size=st.sampled_from([2, 26, 32, 72]),
    window=st.sampled_from([0, 1, 9, 64]),
)
def test_ragged_batches(ops, reference, dtype, lengths, heads, head_size, window):
    fused = random_tensor(sum(lengths), heads[0] + 2 * heads[1], head_size, dtype=dtype)
    expected = by_the_formula(fused, heads[0], lengths, window)
    assert_close(attend(ops, fused, heads[0], lengths, window), expected)
    assert_close(attend(reference, fused, heads[0], lengths, window), expected)


@pytest.mark.parametrize(("dtype", "window"), [(torch.bfloat16, 0), (torch.float32, 40)])
def test_a_sequence_has_the_same_bits_in_any_batch(ops, dtype, window):
    lengths = [3, 530, 21]  # the second has two segments
    fused = random_tensor(sum(lengths), 3, 4, dtype=dtype)
    torch.set_num_threads(3)
    together = attend(ops, fused, 1, lengths, window)
    assert_close(together, by_the_formula(fused, 1, lengths, window))
    torch.set_num_threads(1)
    for start, end in pairwise(np.cumsum([0, *lengths]).tolist()):
        alone = attend(ops, fused[start:end], 1, [end - start], window)
        assert_same_bits(alone, together[start:end])


def test_a_nan_stays_in_its_own_sequence_and_call(ops):
    fused = random_tensor(32, 3, 8, dtype=torch.bfloat16)
    sound = attend(ops, fused[:5], 1, [5])
    assert attend(ops, torch.full_like(fused, math.nan), 1, [32]).isnan().all()
    fused[5:] = math.nan
    assert_same_bits(attend(ops, fused, 1, [5, 27])[:5], sound)


def test_bad_arguments_are_refused(native):
    def valid():
        return {
            "out": torch.zeros(4, 2, 8),
            "query": torch.ones(4, 2, 8),
            "key": torch.ones(4, 1, 8),
            "value": torch.ones(4, 1, 8),
            "query_starts": ints(0, 3, 4),
            "scale": 1.0,
            "window": 0,
        }

    faults = [
        ("key", torch.ones(3, 1, 8), r"key must be float32 \[4, \*, 8\]"),
        ("value", torch.ones(4, 2, 8), r"value must be float32 \[4, 1, 8\]"),
        ("query_starts", ints(), "must not be empty"),
        ("query_starts", ints(0, 3, 5), "from 0 to the 4 query tokens"),
        ("query_starts", ints(0, 5, 4), "must not decrease"),
        ("scale", math.inf, "scale must be finite"),
        ("window", -1, "window must be positive"),
    ]
    assert_each_fault_is_refused(native.encoder_attention.default, valid, faults)
