"""Weights of 8-bit and 4-bit floats, and weights in superblocks."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from backend_plugin.core.ops import Activation, ExpertActivation, QuantizedExperts
from backend_plugin.core.small_floats import Float4Weight, Float8Weight
from backend_plugin.core.superblocks import SixBitWeight, SuperblockWeight
from tests.support.numerics import DTYPES, assert_close, assert_same_bits, dtypes, random_tensor

E4M3 = torch.float8_e4m3fn
EVERY_E4M3 = torch.tensor([x for x in range(256) if x & 127 != 127], dtype=torch.uint8).view(E4M3)


def random_bytes(*shape, least=0, most=255):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randint(least, most + 1, shape, generator=generator, dtype=torch.uint8)


def float8(outputs, inputs, dtype, group=128):
    codes = EVERY_E4M3.view(torch.uint8)[random_bytes(outputs, inputs, most=253).long()]
    scales = random_bytes(outputs, -(-inputs // group), least=1) / 30000 / inputs**0.5
    return Float8Weight(dtype, codes.view(E4M3), scales, group)


def mxfp4(outputs, inputs, dtype):
    exponents = random_bytes(outputs, inputs // 32, least=116, most=121)
    return Float4Weight(dtype, random_bytes(outputs, inputs // 2), torch.ones(outputs), exponents)


def nvfp4(outputs, inputs, dtype):
    groups = random_bytes(outputs, inputs // 16, most=126).view(E4M3)
    scales = random_bytes(outputs, least=1) / 1e5 / inputs**0.5
    return Float4Weight(dtype, random_bytes(outputs, inputs // 2), scales, groups)


def superblocks(outputs, inputs, dtype):
    multiples = random_bytes(outputs, inputs // 32, 2, most=63).char()
    factors = random_bytes(outputs, -(-inputs // 256), 2) * torch.tensor([1e-6, 8e-6])
    return SuperblockWeight(dtype, random_bytes(outputs, inputs // 2), multiples, factors.half())


def six_bits(outputs, inputs, dtype):
    multiples = random_bytes(outputs, inputs // 16).view(torch.int8)
    factors = (random_bytes(outputs, -(-inputs // 256)) * 1e-6).half()
    return SixBitWeight(dtype, random_bytes(outputs, inputs, most=63), multiples, factors)


FORMATS = [float8, mxfp4, nvfp4, superblocks, six_bits]
# Beyond a multiple of 32, these formats can have half a pair of inputs, or half a block.
ODD_INPUTS = {float8: 3, nvfp4: 16, six_bits: 16}


def exact_product(x, weight, bias=None):
    """The integer kernels round each group of the rows to 8 bits."""
    rows = x.float()
    if not isinstance(weight, Float8Weight):
        blocks = rows.unflatten(1, (-1, weight.format.group_size))
        scales = blocks.abs().amax(2, keepdim=True) / 127
        rows = ((blocks / scales).round() * scales).flatten(1)
    dense = replace(weight, dtype=torch.float64).dense()
    return functional.linear(rows.double(), dense, None if bias is None else bias.double()).to(x)


@pytest.mark.parametrize("make", FORMATS)
@settings(max_examples=15)
@given(
    shape=st.tuples(st.sampled_from([1, 16, 17, 83]), st.sampled_from([32, 256, 544])),
    dtype=dtypes,
    rows=st.sampled_from([1, 2, 3, 4, 5, 6, 7, 13]),
    biased=st.booleans(),
)
def test_linear_multiplies_the_stored_values(ops, make, shape, dtype, rows, biased):
    weight = make(shape[0], shape[1] + ODD_INPUTS.get(make, 0), dtype)
    outputs, inputs = weight.shape
    x = random_tensor(rows, inputs, dtype=dtype)
    bias = random_tensor(outputs, dtype=dtype, seed=2) if biased else None
    prepared = ops.prepare_quantized_linear(weight, bias)
    assert_close(ops.linear(x, prepared), exact_product(x, weight, bias))
    indices = torch.tensor([outputs - 1, 0, outputs // 2])
    assert torch.equal(ops.weight_rows(prepared, indices), weight.dense()[indices])


@pytest.mark.parametrize(
    ("make", "code"), [(mxfp4, 0x77), (nvfp4, 0x77), (superblocks, 0xFF), (six_bits, 63)]
)
def test_the_largest_products_do_not_overflow(ops, make, code):
    weight = make(3, 64, torch.float32)
    weight.codes.fill_(code)
    x = torch.tensor([[1.0], [-1.0]]).repeat(1, 64)
    prepared = ops.prepare_quantized_linear(weight, None)
    assert_close(ops.linear(x, prepared), exact_product(x, weight))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("group", "rows"), [(32, 1), (256, 2), (128, 254)])
def test_every_8_bit_float_is_exact(ops, dtype, group, rows):
    """A few rows decode the codes in registers, and many rows decode them into memory."""
    weight = Float8Weight(dtype, EVERY_E4M3[None], torch.ones(1, -(-254 // group)), group)
    prepared = ops.prepare_quantized_linear(weight, None)
    picked = [ops.linear(x, prepared) for x in torch.eye(254, dtype=dtype).split(rows)]
    assert torch.equal(torch.cat(picked)[:, 0], EVERY_E4M3.to(dtype))


def test_every_4_bit_float_and_scale_is_exact(ops):
    positive = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = torch.cat([positive, -positive]).repeat(2)
    codes = torch.tensor([0x10 + 0x22 * pair for pair in range(8)] * 2, dtype=torch.uint8)
    exponents = torch.arange(2, 253, dtype=torch.uint8)[:, None]
    for groups, scales in [
        (exponents, 2.0 ** (exponents.double() - 127)),
        (EVERY_E4M3[:, None].repeat(1, 2), EVERY_E4M3[:, None].double()),
    ]:
        count = len(groups)
        weight = Float4Weight(torch.float32, codes.repeat(count, 1), torch.ones(count), groups)
        rows = ops.weight_rows(ops.prepare_quantized_linear(weight, None), torch.arange(count))
        assert torch.equal(rows.double(), scales * values)
        assert torch.equal(weight.dense(), rows)


@pytest.mark.parametrize("make", FORMATS)
def test_a_row_is_the_same_in_any_batch_and_thread_count(ops, make):
    weight = make(70, 544, torch.bfloat16)
    x = random_tensor(150, weight.shape[1], dtype=torch.bfloat16)
    prepared = ops.prepare_quantized_linear(weight, None)
    torch.set_num_threads(1)
    whole = ops.linear(x, prepared)
    assert_close(whole, exact_product(x, weight))
    for rows, threads in [(1, 1), (1, 5), (2, 2), (3, 3), (5, 2), (8, 7), (49, 2)]:
        torch.set_num_threads(threads)
        assert_same_bits(ops.linear(x[-rows:], prepared), whole[-rows:])


def test_a_long_row_of_8_bit_floats_is_the_same_in_any_batch(ops):
    """One row takes two slabs here, and two rows take three. The last group is not full."""
    weight = float8(40, 8231, torch.float32, group=32)
    x, prepared = (
        random_tensor(3, 8231, dtype=torch.float32),
        ops.prepare_quantized_linear(weight, None),
    )
    whole = ops.linear(x, prepared)
    assert_close(whole, exact_product(x, weight))
    for rows in (1, 2):
        assert_same_bits(ops.linear(x[:rows], prepared), whole[:rows])


@pytest.mark.parametrize("make", FORMATS)
def test_experts_compute_what_linear_layers_do(ops, make):
    def two_experts(outputs, inputs):
        weight = make(outputs, inputs, torch.float32)
        flipped = weight.codes.view(torch.uint8).flip(0).view(weight.codes.dtype)
        return [weight, replace(weight, codes=flipped)]

    up, down = two_experts(2 * 64, 96), two_experts(96, 64)
    experts = QuantizedExperts(2, up, down, None, None, ExpertActivation.SILU)
    x, chosen = random_tensor(3, 96, dtype=torch.float32), torch.tensor([[1], [0], [1]])
    out = ops.mix_experts(x, ops.prepare_quantized_experts(experts), chosen, torch.ones(3, 1))
    for token, expert in enumerate(chosen[:, 0]):
        inner = ops.linear(x[token], ops.prepare_quantized_linear(up[expert], None))
        inner = ops.gated_activation(inner, Activation.SILU)
        expected = ops.linear(inner, ops.prepare_quantized_linear(down[expert], None))
        assert_same_bits(out[token], expected)
