import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from backend_plugin.core.low_rank import NO_ADAPTER, Factors, LowRankShape
from tests.support.numerics import DTYPES, assert_close, assert_same_bits, dtypes, random_tensor
from tests.support.refusals import assert_each_fault_is_refused, ints

MAX_RANK = 19


def random_factors(rank, inputs, outputs, dtype, seed):
    if rank == 0:
        return None
    a = random_tensor(rank, inputs, dtype=dtype, seed=seed, scale=inputs**-0.5)
    return Factors(a, random_tensor(outputs, rank, dtype=dtype, seed=seed + 1, scale=0.3 / rank))


def random_adapters(ranks, inputs, part_outputs, dtype):
    """`ranks` has a list for each slot, whose first entries are those of the parts."""
    return [
        [
            random_factors(own[part], inputs, outputs, dtype, seed=10 * slot + 2 * part + 5)
            for part, outputs in enumerate(part_outputs)
        ]
        for slot, own in enumerate(ranks)
    ]


def filled(ops, adapters, inputs, part_outputs, dtype):
    table = ops.create_low_rank(LowRankShape(len(adapters), MAX_RANK, inputs, part_outputs, dtype))
    # An earlier adapter has filled each slot to its end.
    (earlier,) = random_adapters([[MAX_RANK] * 3], inputs, part_outputs, dtype)
    for slot, parts in enumerate(adapters):
        ops.set_low_rank(table, slot, earlier)
        ops.set_low_rank(table, slot, parts)
    return table


def added(ops, out, x, table, slots):
    wider = torch.cat([out, out], 1)
    ops.add_low_rank(wider[:, : out.shape[1]], x, table, slots)
    assert_same_bits(wider[:, out.shape[1] :], out)
    return wider[:, : out.shape[1]]


def random_slots(tokens, count):
    seeded = torch.Generator().manual_seed(tokens)
    return torch.randint(NO_ADAPTER, count, (tokens,), generator=seeded, dtype=torch.int32)


part_ranks = st.lists(st.sampled_from([0, 1, 2, 7, 16, MAX_RANK]), min_size=3, max_size=3)


@given(
    dtype=dtypes,
    tokens=st.sampled_from([0, 1, 2, 16, 130]),
    inputs=st.sampled_from([1, 6, 64, 75]),
    part_outputs=st.sampled_from([(1,), (48,), (41, 7), (32, 16, 17)]),
    ranks=st.lists(part_ranks, min_size=1, max_size=3),
)
def test_add_low_rank(ops, reference, dtype, tokens, inputs, part_outputs, ranks):
    x = random_tensor(tokens, inputs + 3, dtype=dtype)[:, :inputs]
    out = random_tensor(tokens, sum(part_outputs), dtype=dtype, seed=1)
    adapters = random_adapters(ranks, inputs, part_outputs, dtype)
    slots = random_slots(tokens, len(ranks))
    actual, expected = (
        added(one, out, x, filled(one, adapters, inputs, part_outputs, dtype), slots)
        for one in (ops, reference)
    )
    assert_close(actual, expected)
    assert_same_bits(actual[slots == NO_ADAPTER], out[slots == NO_ADAPTER])


def test_the_reference_multiplies_each_token_by_its_own_factors(reference):
    dtype, sizes = torch.float32, (9, 4)
    adapters = random_adapters([[3, 0], [16, 1]], 11, sizes, dtype)
    x, out = random_tensor(3, 11, dtype=dtype), random_tensor(3, 13, dtype=dtype, seed=1)
    actual = added(reference, out, x, filled(reference, adapters, 11, sizes, dtype), ints(1, -1, 0))
    (first, _), (second, third) = adapters
    out[0] += torch.cat([second.b @ second.a @ x[0], third.b @ third.a @ x[0]])
    out[2, :9] += first.b @ first.a @ x[2]
    assert_close(actual, out)


def test_an_adapter_that_overflows_spoils_no_other_token(ops, reference):
    dtype, x = torch.float16, torch.full((2, 8), 100.0).half()
    huge = Factors(torch.full((2, 8), 6e4).half(), torch.ones(4, 2).half())
    for one in (ops, reference):
        table = filled(one, [[huge], [None]], 8, (4,), dtype)
        assert_same_bits(added(one, x[:, :4], x, table, ints(1, NO_ADAPTER)), x[:, :4])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_token_has_the_same_bits_in_any_batch_and_at_any_thread_count(ops, dtype):
    inputs, sizes, tokens = 600, (600, 70, 70), 120
    adapters = random_adapters([[16, 16, MAX_RANK], [5, 0, 8]], inputs, sizes, dtype)
    table, slots = filled(ops, adapters, inputs, sizes, dtype), random_slots(tokens, 2)
    x = random_tensor(tokens, inputs, dtype=dtype)
    out = random_tensor(tokens, sum(sizes), dtype=dtype, seed=1)
    torch.set_num_threads(1)
    whole = added(ops, out, x, table, slots)
    # With more threads than adapters, each product is divided too.
    for threads, rows in [(2, slice(None)), (5, slice(3, 12)), (3, slice(40, 43))]:
        torch.set_num_threads(threads)
        assert_same_bits(added(ops, out[rows], x[rows], table, slots[rows]), whole[rows])
    for token in range(6):
        rows = slice(token, token + 1)
        assert_same_bits(added(ops, out[rows], x[rows], table, slots[rows]), whole[rows])


def test_bad_arguments_are_refused(native):
    def valid():
        return {
            "out": torch.ones(3, 24),
            "x": torch.ones(3, 8),
            "packed": torch.ones(2, 16 * 8 + 2 * 32),
            "ranks": torch.stack([ints(2, 2), ints(0, 2)]),
            "part_outputs": ints(16, 8),
            "slots": ints(0, -1, 1),
        }

    def second_ranks(*values):
        return torch.stack([ints(2, 2), ints(*values)])

    faults = [
        ("x", torch.ones(3, 8).long(), "x must be bfloat16"),
        ("x", torch.ones(1, 3, 8), r"x must be float32 \[\*, \*\]"),
        ("x", torch.ones(8, 3).T, "x must be contiguous"),
        ("x", torch.ones(3, 0), "from 1 to"),
        ("x", torch.ones(3, 9), "packed must have 256 elements"),
        ("out", torch.ones(3, 25), r"out must be float32 \[3, 24\]"),
        ("out", torch.ones(3, 24).half(), "out must be float32"),
        ("packed", torch.ones(2, 191), "packed must have 192 elements"),
        ("packed", torch.ones(2, 192).half(), "packed must be float32"),
        ("ranks", ints(2, 2)[None], r"ranks must be int32 \[2, 2\]"),
        ("ranks", second_ranks(1, 2), "even and not negative, not 1"),
        ("ranks", second_ranks(-2, 2), "even and not negative, not -2"),
        ("ranks", second_ranks(2, 4), "packed must have 224 elements"),
        ("ranks", second_ranks(2, 2**30), "add up to at most"),
        ("part_outputs", ints(), "at least one size"),
        ("part_outputs", ints(25, -1), "only positive"),
        ("part_outputs", ints(2**30, 2**30), "from 1 to"),
        ("slots", ints(0, 1), r"slots must be int32 \[3\]"),
        ("slots", ints(0, 1, 2), "slot 2 is neither"),
        ("slots", ints(0, 1, -2), "slot -2 is neither"),
    ]
    assert_each_fault_is_refused(native.add_low_rank.default, valid, faults)
