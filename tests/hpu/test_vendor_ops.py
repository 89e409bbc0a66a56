"""Experts and quantized weights on Intel's ops, their trials, and what happens without them."""

from dataclasses import replace

import pytest
import torch
from habana_frameworks.torch import hpu
from habana_frameworks.torch.ops import faults

from backend_plugin.core.integers import IntegerWeight
from backend_plugin.core.ops import ExpertActivation, Experts, QuantizedExperts
from backend_plugin.core.small_floats import Float4Weight, Float8Weight
from backend_plugin.devices.hpu.ops import HpuOps
from backend_plugin.devices.reference.ops import ReferenceOps

REFERENCE = ReferenceOps(torch.device("cpu"))
E4M3 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=["GAUDI2", "GAUDI3"])
def card(request, monkeypatch):
    monkeypatch.setattr(hpu.card, "name", request.param)
    return request.param


def after_trials(device, calls):
    ops = HpuOps(device.torch_device, device.bridge)
    assert ops.support
    calls.clear()
    return ops


def integers(outputs, inputs, group=32, bits=4, zeros=True):
    half, groups = 2 ** (bits - 1), -(-inputs // (group or inputs))
    values, points = (torch.randint(-half, half, (outputs, n)).char() for n in (inputs, groups))
    scales = (1 + torch.rand(outputs, groups)) / half / 8
    return IntegerWeight.evenly_spaced(
        torch.float32, bits, values, scales, points if zeros else None, group
    )


def float8(outputs, inputs, blocks=False):
    """Half of the codes are beyond Gaudi 2's range, and none is so small that halving rounds it."""
    codes = torch.randint(-448, 449, (outputs, inputs)).to(E4M3)
    groups = -(-inputs // 32)
    scales = (1 + torch.rand(outputs, groups if blocks else 1)) / 4096
    return Float8Weight(torch.float32, codes, scales.expand(-1, groups), 32)


def float4(outputs, inputs):
    codes = torch.randint(256, (outputs, inputs // 2)).byte()
    exponents = torch.randint(120, 124, (outputs, inputs // 32)).byte()
    return Float4Weight(torch.float32, codes, torch.ones(outputs), exponents)


def check_linear(ops, weight):
    """Each input is 0 or its row's largest, which FP8 holds exactly. One row is all zeros."""
    outputs, inputs = weight.shape
    x = torch.randint(-1, 2, (2, 3, inputs)) * torch.arange(6.0).view(2, 3, 1)
    bias, rows = torch.randn(outputs), torch.tensor([5, 0, 5])
    prepared = ops.prepare_quantized_linear(weight, bias)
    expected = x @ weight.dense().T + bias
    torch.testing.assert_close(ops.linear(x, prepared), expected, atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(ops.weight_rows(prepared, rows), weight.dense()[rows])


def check_experts(ops, prepare, experts, dtype=torch.float32, **close):
    x, (weights, chosen) = torch.randn(9, 64, dtype=dtype), torch.rand(9, 3).topk(2)
    actual, expected = (
        one.mix_experts(x, getattr(one, prepare)(experts), chosen, weights)
        for one in (ops, REFERENCE)
    )
    torch.testing.assert_close(actual, expected, **{"atol": 1e-4, "rtol": 1e-4, **close})


def float_experts(activation=ExpertActivation.SILU, dtype=torch.float32):
    up = torch.randn(3, 32 if activation is ExpertActivation.RELU_SQUARED else 64, 64) / 8
    return Experts(up.to(dtype), (torch.randn(3, 64, 32) / 8).to(dtype), None, None, activation)


def quantized_experts(up, down, activation=ExpertActivation.SILU):
    ups, downs = [up(192, 64) for _ in range(3)], [down(64, 96) for _ in range(3)]
    return QuantizedExperts(3, ups, downs, None, None, activation)


@pytest.mark.parametrize("zeros", [True, False])
@pytest.mark.parametrize(("inputs", "group"), [(96, 32), (80, 0)])
def test_four_bits(device, calls, plugin_warnings, inputs, group, zeros):
    check_linear(after_trials(device, calls), integers(24, inputs, group, zeros=zeros))
    assert (calls["convert_from_uint4"], plugin_warnings) == (2, [])


def test_float8_with_a_scale_for_each_output(device, card, calls, plugin_warnings):
    ops = after_trials(device, calls)
    check_linear(ops, float8(20, 80))
    assert (calls["cast_to_fp8_v2"], calls["fp8_gemm_v2"], plugin_warnings) == (1, 1, [])
    largest = {"GAUDI2": 240, "GAUDI3": 448}[card]
    assert ops.support.describe()["fp8_gemm_v2"] == f"up to {largest}"


def test_float8_in_blocks_stays_in_eight_bits(device, card, calls, plugin_warnings):
    ops, weight = after_trials(device, calls), float8(20, 80, blocks=True)
    check_linear(ops, weight)
    assert ops.prepare_quantized_linear(weight, None).matrix.codes.dtype == E4M3
    assert ["stay in 8 bits" in text for text in plugin_warnings] == [True]


@pytest.mark.parametrize(
    ("make", "case"),
    [
        (lambda: integers(24, 64, bits=8), "8-bit integer"),
        (lambda: integers(20, 64), "multiple of 8"),
        (lambda: integers(24, 80), "last group is short"),
        (lambda: REFERENCE.quantize(torch.randn(24, 64), 4), "uneven levels"),
        (lambda: float4(24, 64), "FLOAT4"),
    ],
)
def test_any_other_weight_is_dequantized_with_one_warning(
    device, calls, plugin_warnings, make, case
):
    ops = after_trials(device, calls)
    for _ in range(2):
        check_linear(ops, make())
    assert [case in text and "dequantized" in text for text in plugin_warnings] == [True]
    assert not calls


@pytest.mark.parametrize("activation", ExpertActivation)
def test_experts(device, calls, plugin_warnings, activation):
    check_experts(after_trials(device, calls), "prepare_experts", float_experts(activation))
    is_fused = activation in (ExpertActivation.SILU, ExpertActivation.GELU)
    assert calls["mixture_of_experts"] == is_fused
    assert [activation.name in text for text in plugin_warnings] == ([] if is_fused else [True])


def test_in_bfloat16_the_exact_gelu_serves_for_its_approximation(device, calls):
    experts = float_experts(ExpertActivation.GELU_TANH, torch.bfloat16)
    ops = after_trials(device, calls)
    check_experts(ops, "prepare_experts", experts, torch.bfloat16, atol=0.02, rtol=0.02)
    assert calls["mixture_of_experts"] == 1


def test_experts_with_a_bias_run_in_plain_torch(device, calls, plugin_warnings):
    experts = replace(float_experts(), down_bias=torch.randn(3, 64))
    check_experts(after_trials(device, calls), "prepare_experts", experts)
    assert ["biases" in text for text in plugin_warnings] == [True]


@pytest.mark.parametrize(
    ("up", "down", "conversions"),
    [(integers, integers, 2), (integers, float4, 1), (float8, integers, 1), (float8, float8, 0)],
)
def test_quantized_experts(device, calls, up, down, conversions):
    ops = after_trials(device, calls)
    check_experts(ops, "prepare_quantized_experts", quantized_experts(up, down))
    assert (calls["mixture_of_experts"], calls["convert_from_uint4"]) == (1, conversions)


def test_every_packed_tensor_reaches_the_card(device, calls):
    """The stand-in's card is host memory, so torch's meta device plays the card here."""
    ops = after_trials(device, calls)
    ops.device = torch.device("meta")
    x, chosen = torch.empty(9, 64, device="meta"), torch.empty(9, 2, device="meta")
    for weight in (integers(8, 64), float8(8, 64), float8(8, 64, True), float4(8, 64)):
        assert ops.weight_rows(ops.prepare_quantized_linear(weight, None), chosen.long()).is_meta
        assert ops.linear(x, ops.prepare_quantized_linear(weight, None)).shape == (9, 8)
    for make in (integers, float8, float4):
        prepared = ops.prepare_quantized_experts(quantized_experts(make, make))
        assert ops.mix_experts(x, prepared, chosen.long(), chosen).is_meta


def refuse(out):
    raise RuntimeError("synStatus 26")


def rolled(out):
    first, *others = out if isinstance(out, tuple) else (out,)
    wrong = first.float().roll(1, 1).to(first.dtype)
    return (wrong, *others) if others else wrong


@pytest.mark.parametrize("fault", [refuse, rolled])
@pytest.mark.parametrize(
    ("op", "fact"),
    [
        ("mixture_of_experts", "mixture_of_experts"),
        ("cast_to_fp8_v2", "fp8_gemm_v2"),
        ("fp8_gemm_v2", "fp8_gemm_v2"),
        ("convert_from_uint4", "convert_from_uint4"),
    ],
)
def test_an_op_that_fails_its_trial_is_not_used(
    monkeypatch, device, calls, plugin_warnings, op, fact, fault
):
    monkeypatch.setitem(faults, op, fault)
    monkeypatch.setattr(device, "ops", ops := after_trials(device, calls))
    assert [name for name, value in device.describe().items() if value == "no"] == [fact]
    check_linear(ops, integers(24, 64))
    check_linear(ops, float8(24, 64))
    check_experts(ops, "prepare_experts", float_experts())
    assert calls[op] == 0
    assert ["trial" in text for text in plugin_warnings] == [True]
    check_experts(ops, "prepare_quantized_experts", quantized_experts(integers, float8))
