import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.attention import Sequences
from tests.support.numerics import DTYPES, assert_close, assert_same_bits, dtypes

variants = st.fixed_dictionaries(
    {
        "window": st.sampled_from([0, 0, 1, 7, 64, 100, 600]),
        "soft_cap": st.sampled_from([0.0, 0.0, 1.5, 50.0]),
        "sinks": st.booleans(),
        "alibi": st.booleans(),
    }
)
# Around the edges of pairs, panels, tiles and segments.
lengths = st.sampled_from([1, 2, 15, 16, 17, 63, 64, 65, 511, 512, 513]) | st.integers(1, 1100)


@st.composite
def ragged_batches(draw):
    head_size = draw(st.sampled_from([2, 6, 16, 34, 64, 80]))
    sequences = Sequences(
        lengths=draw(st.lists(lengths, min_size=1, max_size=3)),
        dtype=draw(dtypes),
        kv_heads=draw(st.integers(1, 2)),
        group=draw(st.sampled_from([1, 2, 3, 4, 7])),
        head_size=head_size,
        value_size=draw(st.sampled_from([head_size, head_size, 1, 24])),
        block_size=draw(st.sampled_from([16, 48, 64, 128])),
        seed=draw(st.integers(0, 1000)),
    )
    counts = [min(size, draw(st.sampled_from([1, 1, 5, 20]))) for size in sequences.lengths]
    return sequences, counts


@given(batch=ragged_batches(), variant=variants, threads=st.sampled_from([1, 2, 5]))
def test_ragged_batches_match_the_reference(ops, reference, batch, variant, threads):
    sequences, counts = batch
    options = sequences.options(**variant)
    expected = sequences.attend_last(reference, counts, options)
    torch.set_num_threads(threads)
    assert_close(sequences.attend_last(ops, counts, options), expected)


@pytest.mark.parametrize("head_size", [64, 72, 80, 96, 112, 128, 192, 256, 512])
def test_real_head_sizes(ops, reference, head_size):
    sequences = Sequences([70, 33], kv_heads=1, head_size=head_size, value_size=head_size)
    expected = sequences.attend_last(reference, [1, 9], sequences.options())
    assert_close(sequences.attend_last(ops, [1, 9], sequences.options()), expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_prefill_of_several_row_blocks_beside_a_decode(ops, reference, dtype):
    sequences = Sequences([150, 600], dtype, kv_heads=1, head_size=16, value_size=16)
    expected = sequences.attend_last(reference, [150, 1], sequences.options())
    assert_close(sequences.attend_last(ops, [150, 1], sequences.options()), expected)


def test_more_query_heads_than_a_row_block_holds(ops, reference):
    sequences = Sequences([40], kv_heads=1, group=142, head_size=8, value_size=8)
    options = sequences.options(sinks=True, alibi=True)
    assert_close(
        sequences.attend_last(ops, [2], options), sequences.attend_last(reference, [2], options)
    )


def test_bfloat16_error_against_float32(ops, reference):
    sequences = Sequences([1200], kv_heads=1, group=4, head_size=128, value_size=128)
    actual = sequences.attend_last(ops, [4], sequences.options())
    sequences.dtype, sequences.tensors = torch.float32, [sequences.tensors[0].float()]
    exact = sequences.attend_last(reference, [4], sequences.options())
    assert (actual - exact).norm() / exact.norm() < 0.004


@pytest.mark.parametrize("growth", [1, -1])
def test_scores_that_span_hundreds_of_powers_of_two(ops, reference, growth):
    sequences = Sequences([700], torch.float32, kv_heads=1, group=2, head_size=8, value_size=8)
    query, key, _ = sequences.split(sequences.tensors[0])
    query.fill_(1)
    key += torch.linspace(-60, 60, 700)[:, None, None] * growth
    expected = sequences.attend_last(reference, [3], sequences.options())
    actual = sequences.attend_last(ops, [3], sequences.options())
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


@settings(max_examples=12)
@given(
    dtype=dtypes,
    variant=variants,
    length=st.sampled_from([90, 530, 1560]),
    cuts=st.sets(st.integers(1, 39), max_size=4),
    threads=st.sampled_from([2, 3, 8]),
)
def test_a_row_is_the_same_in_any_batch_chunking_and_thread_count(
    ops, dtype, variant, length, cuts, threads
):
    sequences = Sequences([length, 200], dtype, kv_heads=1, group=2, head_size=16, value_size=16)
    options, first = sequences.options(**variant), length - 40
    torch.set_num_threads(1)
    cache = sequences.new_cache()
    sequences.step(ops, cache, {0: (0, first)})
    alone = sequences.step(ops, cache.clone(), {0: (first, length)}, options)[0]

    torch.set_num_threads(threads)
    edges = [first + cut for cut in sorted({0, *cuts, 39, 40})]
    chunks = [
        sequences.step(ops, cache, {1: (9 * turn, 9 * turn + 9), 0: span}, options)[0]
        for turn, span in enumerate(itertools.pairwise(edges))
    ]
    assert_same_bits(torch.cat(chunks), alone)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("spread", [0, 12])
def test_a_long_sequence_shared_among_threads_keeps_its_bits(ops, reference, dtype, spread):
    """It has segments of both lengths. With a spread, its tiles have all kinds of exponent."""
    sequences = Sequences([9900], dtype, kv_heads=1, group=4, head_size=16, value_size=80)
    query, key, _ = sequences.split(sequences.tensors[0])
    query[:, :2] = 1
    key += (torch.arange(9900) / 100).sin()[:, None, None].to(dtype) * spread
    cache, results = sequences.new_cache(), []
    sequences.step(ops, cache, {0: (0, 9899)})
    for threads in (1, 2, 40):
        torch.set_num_threads(threads)
        results.append(sequences.step(ops, cache, {0: (9899, 9900)}, sequences.options())[0])
    assert_same_bits(results[1], results[0])
    assert_same_bits(results[2], results[0])
    assert_close(results[0], sequences.attend_last(reference, [1], sequences.options()))


def test_blocks_behind_the_window_are_never_read(ops, reference):
    sequences = Sequences([300])
    options = sequences.options(window=40)
    expected = sequences.attend_last(reference, [2], options)
    cache = sequences.new_cache()
    sequences.step(ops, cache, {0: (0, 298)})
    sequences.block_ids[0][:16] = [2**30] * 16
    assert_close(sequences.step(ops, cache, {0: (298, 300)}, options)[0], expected)


def test_a_nan_stays_in_its_own_request(ops):
    sequences = Sequences([30, 30])
    sequences.tensors[0][3] = math.nan
    out = sequences.attend_last(ops, [1, 1], sequences.options())
    assert out[0].isnan().all()
    assert out[1].isfinite().all()


def test_a_write_touches_only_its_slots(native):
    cache = torch.zeros(3, 2, 16, 12, dtype=torch.bfloat16)
    key, value = torch.ones(3, 2, 8).bfloat16(), torch.ones(3, 2, 4).bfloat16()
    native.write_kv_cache.default(cache, key, value, torch.tensor([17, -1, 30]))
    assert cache.count_nonzero((1, 2, 3)).tolist() == [0, 2 * 2 * 12, 0]
