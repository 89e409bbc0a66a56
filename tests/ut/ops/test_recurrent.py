import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from backend_plugin.core.plan import NO_SLOT
from tests.support.numerics import DTYPES, assert_close, assert_same_bits, dtypes
from tests.support.recurrence import RECURRENT_OPS, Piece, RecurrentLayer

pytestmark = pytest.mark.parametrize("op", [*RECURRENT_OPS, "general_delta_rule", "mamba1_scan"])

shapes = st.fixed_dictionaries(
    {
        "dtype": dtypes,
        "key_heads": st.integers(1, 2),
        "group": st.sampled_from([1, 3]),
        "key_size": st.sampled_from([1, 5, 16]),
        "value_size": st.sampled_from([1, 16, 32, 50]),
        "width": st.sampled_from([1, 2, 4, 4, 5]),
        "biased": st.booleans(),
        "decays_by_row": st.booleans(),
    }
)


@st.composite
def batches(draw):
    """Slot 0 is a prefix that requests may share. Each owns two more slots."""
    pieces, start = [], 0
    for own in range(1, 2 * draw(st.integers(1, 3)), 2):
        stop = start + draw(st.sampled_from([1, 1, 2, 3, 9, 66]))
        slots = st.sampled_from([own, own + 1])
        writes = draw(st.dictionaries(st.integers(start, stop - 1), slots, max_size=3))
        pieces.append(Piece(start, stop, draw(st.sampled_from([NO_SLOT, 0, own])), writes))
        start = stop
    return pieces


def assert_matches_reference(ops, reference, layer, pieces):
    states = [layer.new_state(7, filled=[0, 1, 3, 5]) for _ in "ab"]
    assert_close(
        torch.cat(layer.step(ops, states[0], pieces)),
        torch.cat(layer.step(reference, states[1], pieces)),
    )
    assert_close(*(state.nan_to_num(99) for state in states))


@given(shape=shapes, pieces=batches(), threads=st.sampled_from([1, 2, 5]))
def test_outputs_and_states_match_the_reference(ops, reference, op, shape, pieces, threads):
    torch.set_num_threads(threads)
    assert_matches_reference(ops, reference, RecurrentLayer(op, pieces[-1].stop, **shape), pieces)


def test_real_head_sizes(ops, reference, op):
    layer = RecurrentLayer(op, 4, key_heads=3, group=3, key_size=128, value_size=128)
    torch.set_num_threads(1)
    assert_matches_reference(ops, reference, layer, [Piece(0, 4, 1, {3: 1})])


@pytest.mark.parametrize("dtype", DTYPES)
def test_keeping_the_state_after_every_token_changes_no_bit(ops, op, dtype):
    """Decoding and verifying do that, and take another path through the kernel."""
    layer = RecurrentLayer(op, 4, dtype, key_size=19, value_size=64)
    state = layer.new_state(5, filled=[0])
    (prefilled,) = layer.step(ops, state, [Piece(0, 4, 0, {1: 1, 3: 2})])
    (verified,) = layer.step(ops, state, [Piece(0, 3, 0, {0: 0, 1: 3, 2: 4})])
    (decoded,) = layer.step(ops, state, [Piece(3, 4, 4, {3: 4})])
    assert_same_bits(torch.cat([verified, decoded]), prefilled)
    assert_same_bits(state[3:], state[1:3])


@pytest.mark.parametrize("writes", [{0: 1, 1: 2}, {1: 2}], ids=["streamed", "in strips"])
def test_more_threads_than_heads_change_no_bit(ops, op, writes):
    layer, results = RecurrentLayer(op, 2, key_heads=1, group=2, key_size=40, value_size=160), []
    for threads in (1, 5, 16):
        torch.set_num_threads(threads)
        state = layer.new_state(3, filled=[0])
        results.append((layer.step(ops, state, [Piece(0, 2, 0, writes)]), state.nan_to_num(99)))
    assert_same_bits(results[1:], results[:1] * 2)


def test_threads_that_divide_a_prompts_tokens_or_wide_strips_change_no_bit(ops, op):
    """The prompt overwrites the slot that it reads, and one request is shorter than a window."""
    layer, results = RecurrentLayer(op, 72, key_heads=1, group=2, key_size=8, value_size=128), []
    for threads in (1, 4, 16, 48):
        torch.set_num_threads(threads)
        state = layer.new_state(4, filled=[0, 2])
        pieces = [Piece(0, 70, 0, {1: 1, 69: 0}), Piece(70, 72, 2, {71: 2})]
        results.append((layer.step(ops, state, pieces), state.nan_to_num(99)))
    assert_same_bits(results[1:], results[:1] * 3)


def test_gates_at_extremes(ops, reference, op):
    layer = RecurrentLayer(op, 6, torch.float32)
    layer.inputs[:, -8:] = torch.tensor([-200, -30, 19, 21, 100, 0])[:, None]
    layer.inputs[:, : layer.channels] /= 100
    layer.inputs[2, layer.channels : -8] = 0
    assert_matches_reference(ops, reference, layer, [Piece(0, 6, 0, {5: 2})])


@settings(max_examples=8)
@given(dtype=dtypes, cuts=st.sets(st.integers(1, 69), max_size=3), threads=st.sampled_from([2, 7]))
def test_a_token_is_the_same_in_any_batch_chunking_and_thread_count(ops, op, dtype, cuts, threads):
    layer = RecurrentLayer(op, 70, dtype, key_size=9, value_size=70)
    state = layer.new_state(3)
    torch.set_num_threads(1)
    (alone,) = layer.step(ops, state, [Piece(0, 70, NO_SLOT, {69: 0})])

    torch.set_num_threads(threads)
    chunks, neighbour = [], Piece(3, 8, NO_SLOT, {7: 2})
    for start, stop in itertools.pairwise(sorted({0, *cuts, 69, 70})):
        piece = Piece(start, stop, 1 if start else NO_SLOT, {stop - 1: 1})
        chunks.append(layer.step(ops, state, [neighbour, piece])[1])
    assert_same_bits(torch.cat(chunks), alone)
    assert_same_bits(state[1], state[0])


def test_a_nan_stays_in_its_own_request(ops, op):
    layer = RecurrentLayer(op, 6)
    layer.inputs[1] = math.nan
    pieces = [Piece(0, 3, NO_SLOT, {}), Piece(3, 3, 0, {}), Piece(3, 6, NO_SLOT, {})]
    spoiled, _, clean = layer.step(ops, layer.new_state(1), pieces)
    assert spoiled[0].isfinite().all()
    assert spoiled[1:].isnan().all()
    assert clean.isfinite().all()
