"""Weights of 8 and 4 bits."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from backend_plugin.core.integers import EVEN_LEVELS, IntegerWeight
from backend_plugin.core.ops import ExpertActivation, Experts
from backend_plugin.core.quantized import Grouping
from backend_plugin.devices.cpu.weight_format import FormatTag
from tests.support.numerics import DTYPES, assert_close, assert_same_bits, dtypes, random_tensor


def random_weight(*shape, dtype):
    return random_tensor(*shape, dtype=dtype, seed=1, scale=shape[-1] ** -0.5)


def checkpoint_weight(outputs, inputs, dtype, bits, group_size, with_zeros):
    """Its codes cover the whole range, where products come closest to overflowing."""
    generator, half = torch.Generator().manual_seed(0), 2 ** (bits - 1)
    groups = -(-inputs // group_size) if group_size else 1
    values, zeros = (
        torch.randint(-half, half, (outputs, size), generator=generator, dtype=torch.int8)
        for size in (inputs, groups)
    )
    scales = (torch.rand(outputs, groups, generator=generator) + 0.1) / half / inputs**0.5
    zeros = zeros if with_zeros else None
    return IntegerWeight.evenly_spaced(dtype, bits, values, scales, zeros, group_size)


def rounded_rows(x):
    blocks = functional.pad(x.float(), (0, -x.shape[1] % 32)).unflatten(1, (-1, 32))
    scales = (blocks.abs().amax(2, keepdim=True) / 127).clamp(min=2.0**-126)
    return ((blocks / scales).round() * scales).flatten(1)[:, : x.shape[1]]


def exact_product(x, weight, bias=None):
    dense = replace(weight, dtype=torch.float64).dense()
    bias = None if bias is None else bias.double()
    return functional.linear(rounded_rows(x).double(), dense, bias).to(x.dtype)


@st.composite
def integer_weights(draw):
    shape = draw(st.sampled_from([1, 16, 17, 83])), draw(st.sampled_from([1, 32, 70, 264]))
    dtype, bits = draw(dtypes), draw(st.sampled_from([4, 8]))
    if draw(st.booleans()):
        return lambda ops: ops.quantize(random_weight(*shape, dtype=dtype), bits)
    grouping = draw(st.sampled_from([0, 32, 128])), draw(st.booleans())
    return lambda ops: checkpoint_weight(*shape, dtype, bits, *grouping)


@settings(max_examples=60)
@given(
    make=integer_weights(),
    rows=st.sampled_from([0, 1, 2, 3, 4, 5, 6, 7, 13]),
    biased=st.booleans(),
    threads=st.sampled_from([1, 3]),
)
def test_linear_multiplies_the_rounded_rows_exactly(ops, make, rows, biased, threads):
    torch.set_num_threads(threads)
    weight = make(ops)
    outputs, inputs = weight.codes.shape
    x = random_tensor(rows, inputs + 3, dtype=weight.dtype)[:, :inputs]
    bias = random_tensor(outputs, dtype=weight.dtype, seed=2) if biased else None
    prepared = ops.prepare_integer_linear(weight, bias)
    assert_close(ops.linear(x, prepared), exact_product(x, weight, bias))
    indices = torch.tensor([outputs - 1, 0, outputs // 2])
    assert_same_bits(ops.weight_rows(prepared, indices), weight.dense()[indices])


def test_the_largest_products_do_not_saturate(ops):
    values = torch.tensor([[-128], [127]], dtype=torch.int8).repeat(1, 64)
    weight = IntegerWeight.evenly_spaced(torch.float32, 8, values, torch.ones(2, 1), None, 0)
    x = torch.tensor([[127.0], [-127.0]]).repeat(1, 64)
    assert_same_bits(ops.linear(x, ops.prepare_integer_linear(weight, None)), x @ values.float().T)


@pytest.mark.parametrize(
    ("lowest", "highest"), [(-8, 7), (-7, 8), (-32, 31), (-33, 31), (-32, 32), (-128, 127)]
)
def test_levels_of_any_range_give_exact_products(ops, lowest, highest):
    """Narrow levels have kernels of their own, whose sums must not overflow."""
    levels = tuple(torch.linspace(lowest, highest, 16).round().int().tolist())
    codes = torch.arange(16, dtype=torch.int8)[:, None].repeat(1, 64)
    weight = IntegerWeight(torch.float32, codes, torch.ones(16), levels)
    x = torch.tensor([[127.0], [-127.0]]).repeat(1, 64)
    prepared = ops.prepare_integer_linear(weight, None)
    assert_same_bits(ops.linear(x, prepared), x @ weight.dense().T)
    assert torch.equal(ops.weight_rows(prepared, torch.arange(16)), weight.dense())


@pytest.mark.parametrize("bits", [4, 8])
def test_a_row_is_the_same_in_any_batch_and_thread_count(ops, bits):
    weight = ops.quantize(random_weight(70, 1101, dtype=torch.float32), bits)
    x, prepared = (
        random_tensor(250, 1101, dtype=torch.float32),
        ops.prepare_integer_linear(weight, None),
    )
    torch.set_num_threads(1)
    whole = ops.linear(x, prepared)
    assert_close(whole, exact_product(x, weight))
    for rows, threads in [(1, 1), (1, 5), (2, 2), (3, 3), (5, 2), (8, 7), (49, 2)]:
        torch.set_num_threads(threads)
        assert_same_bits(ops.linear(x[-rows:], prepared), whole[-rows:])


@pytest.mark.parametrize("dtype", DTYPES)
def test_8_bits_are_correctly_rounded(ops, reference, dtype):
    weight = random_weight(9, 75, dtype=dtype)
    weight[3] = 0
    ours, theirs = ops.quantize(weight, 8), reference.quantize(weight, 8)
    assert_same_bits(ours.codes, theirs.codes)
    assert_same_bits(ours.dense(), theirs.dense())


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_search_for_4_bit_scales_beats_the_plain_choice(ops, reference, dtype):
    weight = random_weight(20, 300, dtype=dtype)
    weight[3], weight[4, :40] = 0, 0
    ours, theirs = (
        ((each.quantize(weight, 4).dense() - weight).norm() / weight.norm()).item()
        for each in (ops, reference)
    )
    assert ours < 0.95 * theirs < 0.083


@pytest.mark.parametrize("levels", [EVEN_LEVELS, (-128, *range(-105, 120, 15))])
def test_the_search_serves_other_levels_too(native, levels):
    weight = random_weight(20, 320, dtype=torch.float32)
    codes, groups = (torch.empty(20, size, dtype=torch.int8) for size in (320, 10))
    scales = torch.empty(20)
    native.quantize_weight.default(codes, scales, groups, weight, codes.new_tensor(levels))
    rounded = IntegerWeight(torch.float32, codes, scales, levels, group_scales=groups).dense()
    # Q4_0's rounding, which has even levels and no search, loses 0.086.
    assert (rounded - weight).norm() / weight.norm() < 0.086


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("bits", [4, 8])
def test_a_value_that_is_not_finite_shows_in_its_own_row_and_output(ops, bits, bad):
    x, weight = torch.ones(3, 70), torch.ones(20, 70)
    x[1, 40] = weight[17, 4] = bad
    out = ops.linear(x, ops.prepare_integer_linear(ops.quantize(weight, bits), None))
    assert_same_bits(out.isfinite(), x.isfinite().all(1)[:, None] & weight.isfinite().all(1))


@pytest.mark.parametrize("bits", [4, 8])
def test_experts(ops, bits):
    up, down = (random_weight(3, *shape, dtype=torch.float32) for shape in ((80, 72), (72, 40)))
    x, chosen = random_tensor(9, 72, dtype=torch.float32), torch.arange(9)[:, None] % 3
    prepared = ops.prepare_integer_experts(
        Experts(up, down, None, None, ExpertActivation.SILU), bits
    )
    out = ops.mix_experts(x, prepared, chosen, torch.ones(9, 1))
    for expert in range(3):
        gate, value = exact_product(x[expert::3], ops.quantize(up[expert], bits)).chunk(2, 1)
        expected = exact_product(functional.silu(gate) * value, ops.quantize(down[expert], bits))
        torch.testing.assert_close(out[expert::3], expected, rtol=0, atol=5e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_checkpoints_16_bit_scales_stay_exact(dtype):
    scales = torch.tensor([[3e-7, 0.0123, -7.7], [0.0, 0.0, 0.0]]).to(dtype)
    ones = torch.ones(2, 96, dtype=torch.int8)
    weight = IntegerWeight.evenly_spaced(torch.float32, 4, ones, scales, None, 32)
    assert weight.levels == EVEN_LEVELS
    assert_same_bits(weight.dense()[:, ::32], scales.float())


@pytest.mark.parametrize(
    ("word", "value", "message"),
    [
        (0, len(FormatTag), f"unknown format tag {len(FormatTag)}"),
        (0, -1, "unknown format tag -1"),
        (0, FormatTag.PLAIN, "packed must be float32"),
        (0, FormatTag.COMPACT, "holds bfloat16"),
        (0, FormatTag.INT8, r"packed must be int8 \[1, 1, 1152\]"),
        (0, FormatTag.INT6, "6-bit codes need superblock scales"),
        (1, len(Grouping), f"unknown grouping {len(Grouping)}"),
        (2, 48, "multiple of 32 inputs, not 48"),
        (2, 0, "multiple of 32 inputs, not 0"),
    ],
)
def test_a_format_that_does_not_fit_is_refused(ops, word, value, message):
    prepared = ops.prepare_integer_linear(ops.quantize(torch.ones(3, 64), 4), None)
    prepared.format.view(torch.int32)[word] = value
    with pytest.raises(ValueError, match=message):
        ops.linear(torch.ones(1, 64), prepared)


@pytest.mark.parametrize(
    ("name", "wrong", "message"),
    [
        ("codes", torch.zeros(3, 32, dtype=torch.int8), r"codes must be int8 \[3, 64\]"),
        ("scales", torch.zeros(2), r"scales must be float32 \[3\]"),
        ("block_scales", torch.zeros(3, 1, dtype=torch.int8), r"block_scales must .*\[3, 2\]"),
        ("weight", torch.ones(3, 64, dtype=torch.int32), "weight must"),
        ("levels", torch.arange(-4, 4, dtype=torch.int8), r"levels must be int8 \[16\]"),
        ("levels", torch.arange(-7, 9, dtype=torch.int8), "farthest from zero"),
    ],
)
def test_rounding_refuses_tensors_that_do_not_fit(native, name, wrong, message):
    arguments = {
        "codes": torch.zeros(3, 64, dtype=torch.int8),
        "scales": torch.zeros(3),
        "block_scales": torch.zeros(3, 2, dtype=torch.int8),
        "weight": torch.ones(3, 64),
        "levels": None,
        name: wrong,
    }
    with pytest.raises(ValueError, match=message):
        native.quantize_weight.default(*arguments.values())
    assert not arguments["codes"].any()
