"""Attention on an 8-bit cache is attention on the correctly rounded keys and values."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.attention import Sequences
from tests.support.numerics import DTYPES, assert_close, assert_same_bits, dtypes


class OnIntegerCache(Sequences):
    def new_cache(self, device="cpu"):
        """Its scales start as NaN."""
        shape = (self.block_count, self.kv_heads, self.block_size, sum(self.row_sizes) + 8)
        return torch.full(shape, -1, dtype=torch.int8)


def rounded(x):
    scales = (x.float().abs().amax(-1, keepdim=True) / 127).clamp(min=2.0**-126)
    return (x.float() / scales).round() * scales


class Rounding:
    """The reference in float32, on what the cache stands for."""

    def __init__(self, reference):
        self.reference = reference

    def __getattr__(self, name):
        return getattr(self.reference, name)

    def write_kv_cache(self, cache, key, value, plan):
        self.reference.write_kv_cache(cache, rounded(key), rounded(value), plan)

    def paged_attention(self, out, query, *rest):
        wide = torch.empty_like(out, dtype=torch.float32)
        self.reference.paged_attention(wide, query.float(), *rest)
        out.copy_(wide)


@given(
    lengths=st.lists(st.sampled_from([1, 15, 17, 64, 65, 530]), min_size=1, max_size=2),
    dtype=dtypes,
    sizes=st.sampled_from([(2, 2), (34, 1), (64, 64), (80, 24)]),
    count=st.sampled_from([1, 5, 20]),
    window=st.sampled_from([0, 7, 100]),
    plain=st.booleans(),
)
def test_against_the_reference(ops, reference, lengths, dtype, sizes, count, window, plain):
    sequences = OnIntegerCache(lengths, dtype, 2, 3, *sizes, block_size=16)
    counts = [min(count, length) for length in lengths]
    extras = {} if plain else {"soft_cap": 1.5, "sinks": True, "alibi": True}
    options = sequences.options(window=window, **extras)
    wide = copy.copy(sequences)
    wide.new_cache = lambda device: Sequences.new_cache(sequences).float()
    expected = wide.attend_last(Rounding(reference), counts, options)
    assert_close(sequences.attend_last(ops, counts, options), expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_token_is_the_same_in_any_chunk_and_thread_count(ops, dtype):
    sequences = OnIntegerCache([600], dtype, kv_heads=1, head_size=16, value_size=16)
    torch.set_num_threads(1)
    chunk = sequences.attend_last(ops, [100], sequences.options())
    for count, threads in [(1, 1), (1, 4), (7, 3)]:
        torch.set_num_threads(threads)
        assert_same_bits(sequences.attend_last(ops, [count], sequences.options()), chunk[-count:])
