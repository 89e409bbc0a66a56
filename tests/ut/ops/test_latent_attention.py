import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.attention import Latents
from tests.support.numerics import DTYPES, assert_close, assert_same_bits, dtypes


def assert_matches_reference(ops, reference, latents, counts):
    expected = latents.attend_last(reference, counts, latents.options())
    assert_close(latents.attend_last(ops, counts, latents.options()), expected)


@given(
    lengths=st.lists(st.sampled_from([1, 2, 15, 17, 64, 65, 130, 515]), min_size=1, max_size=3),
    dtype=dtypes,
    heads=st.sampled_from([1, 4, 7]),
    sizes=st.sampled_from([(2, 1), (6, 6), (24, 16), (34, 33), (80, 64)]),
    block_size=st.sampled_from([16, 48, 64]),
    new_tokens=st.sampled_from([1, 3, 20]),
    threads=st.sampled_from([1, 3]),
)
def test_ragged_batches_match_the_reference(
    ops, reference, lengths, dtype, heads, sizes, block_size, new_tokens, threads
):
    torch.set_num_threads(threads)
    latents = Latents(lengths, dtype, 1, heads, *sizes, block_size)
    assert_matches_reference(ops, reference, latents, [min(n, new_tokens) for n in lengths])


@pytest.mark.parametrize("heads", [16, 128])
def test_deepseeks_sizes(ops, reference, heads):
    latents = Latents([70], kv_heads=1, group=heads, head_size=576, value_size=512)
    assert_matches_reference(ops, reference, latents, [1])


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_row_is_the_same_in_any_batch_chunking_and_thread_count(ops, dtype):
    latents = Latents([1100, 9], dtype, kv_heads=1, group=4, head_size=24, value_size=16)
    options, cache = latents.options(), latents.new_cache()
    torch.set_num_threads(1)
    latents.step(ops, cache, {0: (0, 1080)})
    alone = latents.step(ops, cache.clone(), {0: (1080, 1100)}, options)[0]
    torch.set_num_threads(5)
    chunks = [
        latents.step(ops, cache, {1: (0, 9), 0: span}, options)[0]
        for span in [(1080, 1087), (1087, 1099), (1099, 1100)]
    ]
    assert_same_bits(torch.cat(chunks), alone)


def test_a_write_touches_only_its_slots(native):
    cache, latent = torch.zeros(3, 1, 16, 8), torch.full((3, 8), math.pi)
    native.write_latent_cache.default(cache, latent, torch.tensor([17, -1, 30]))
    assert cache.count_nonzero((1, 2, 3)).tolist() == [0, 2 * 8, 0]
