"""Compact bfloat16 weights take a quarter less, and change no bit of any result."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from backend_plugin.core.ops import ExpertActivation, Experts
from backend_plugin.devices.cpu.ops import CpuOps
from tests.support.numerics import assert_same_bits, random_tensor

BF16 = torch.bfloat16


@pytest.fixture
def compacting(native):
    ops = CpuOps(native)
    ops.compacts = True
    return ops


def with_rare_weights(*shape):
    """Zeros, subnormals and outliers, which make their units wide."""
    weight = random_tensor(*shape, dtype=BF16, seed=1, scale=0.1)
    places = torch.randint(weight.numel(), (4,), generator=torch.Generator().manual_seed(0))
    weight.view(-1)[places] = torch.tensor([0.0, 1e-39, -300.0, 1e-20], dtype=BF16)
    weight.view(-1)[-1] = 77.0
    return weight


@settings(max_examples=25)
@given(
    rows=st.sampled_from([1, 2, 3, 8, 9, 17, 24, 25, 50]),
    shape=st.sampled_from([(16, 1096), (47, 520), (160, 64), (640, 8), (80, 512)]),
    threads=st.sampled_from([1, 3]),
)
def test_linear_gives_the_bits_of_plain_weights(ops, compacting, rows, shape, threads):
    torch.set_num_threads(threads)
    weight, bias = with_rare_weights(*shape), random_tensor(shape[0], dtype=BF16, seed=2)
    x, prepared = random_tensor(rows, shape[1], dtype=BF16), compacting.prepare_linear(weight, bias)
    assert (prepared.panels.dtype == torch.int8) == (shape[1] > 8)  # an index has a cost too
    assert_same_bits(
        compacting.linear(x, prepared), ops.linear(x, ops.prepare_linear(weight, bias))
    )


def test_values_from_the_whole_range_come_back(compacting):
    weight = random_tensor(2048, 512, dtype=BF16, scale=0.1)
    patterns = torch.randperm(2**16, generator=torch.Generator().manual_seed(0)) - 2**15
    weight.view(torch.int16)[:16] = patterns[: 16 * 512].view(16, 512)
    weight[0, :2] = torch.tensor([math.inf, -0.0])
    prepared, rows = compacting.prepare_linear(weight, None), torch.arange(20)
    assert prepared.panels.nbytes < 0.78 * weight.nbytes
    restored = compacting.weight_rows(prepared, rows)
    assert_same_bits(restored.view(torch.int16), weight[rows].view(torch.int16))


def test_experts_of_unlike_sizes(ops, compacting):
    up, down = with_rare_weights(3, 128, 96), with_rare_weights(3, 96, 64)
    experts = Experts(up, down, None, None, ExpertActivation.SILU)
    x, prepared = random_tensor(30, 96, dtype=BF16), compacting.prepare_experts(experts)
    assert prepared.up.panels.dtype == prepared.down.panels.dtype == torch.int8
    weights, chosen = random_tensor(30, 3, dtype=torch.float32).softmax(1).topk(2)
    expected = ops.mix_experts(x, ops.prepare_experts(experts), chosen, weights)
    assert_same_bits(compacting.mix_experts(x, prepared, chosen, weights), expected)


def test_weights_that_would_not_shrink_stay_plain(compacting):
    spread = random_tensor(32, 64, dtype=BF16) * 2.0 ** torch.arange(-32, 32, dtype=BF16)
    for weight in (spread, random_tensor(32, 60, dtype=BF16), spread.half()):
        assert compacting.prepare_linear(weight, None).panels.dtype == weight.dtype


def test_a_weight_of_another_shape_or_dtype_is_refused(native, compacting):
    packed = compacting.prepare_linear(with_rare_weights(64, 128), None).panels
    out, x = torch.zeros(1, 64, dtype=BF16), torch.ones(1, 128, dtype=BF16)
    for arguments, message in [
        ((out[:, :48], x, packed, None, 128), "not a compact weight of 48 outputs"),
        ((out, x, packed[:, :-64], None, 128), "not a compact weight of 64 outputs"),
        ((out.half(), x.half(), packed, None, 128), "holds bfloat16"),
    ]:
        with pytest.raises(ValueError, match=message):
            native.linear.default(*arguments)
    assert not out.any()


def test_packing_refuses_tensors_that_do_not_fit(native):
    weight, index = with_rare_weights(1, 16, 64), torch.zeros(1, 8, dtype=torch.int64)
    unsurveyed = torch.zeros(1, 4096, dtype=torch.int8)
    for op, arguments, message in [
        (native.survey_weight, (index[:, :7], weight), r"index must be int64 \[1, 8\]"),
        (native.survey_weight, (index, weight[..., :60]), "a multiple of 8 inputs"),
        (native.survey_weight, (index, weight.half()), "weight must be bfloat16"),
        (native.compact_weight, (unsurveyed, weight), "not a compact weight of 16 outputs"),
    ]:
        with pytest.raises(ValueError, match=message):
            op.default(*arguments)
    assert not index.any()
    assert not unsurveyed.any()
