import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from backend_plugin.core.ops import Activation, Gating
from backend_plugin.devices.cpu.steady_activations import SteadyActivations
from tests.support.numerics import DTYPES, assert_close, assert_same_bits, dtypes, random_tensor
from tests.support.refusals import assert_each_fault_is_refused

sizes = st.sampled_from([1, 7, 16, 33, 576, 2050])
leading = st.sampled_from([(), (0,), (1,), (19,), (3, 5), (1, 2, 3)])


@given(
    dtype=dtypes,
    rows=leading,
    size=sizes,
    weighted=st.booleans(),
    adds=st.booleans(),
    offset=st.sampled_from([0.0, 1.0]),
)
def test_rms_norm(ops, reference, dtype, rows, size, weighted, adds, offset):
    x = random_tensor(*rows, size + 3, dtype=dtype, scale=3)[..., :size]
    weight = random_tensor(size, dtype=dtype, seed=1) if weighted else None
    residuals = [random_tensor(*rows, size, dtype=dtype, seed=2) if adds else None for _ in "ab"]
    actual = ops.rms_norm(x, weight, 1e-5, residuals[0], offset)
    assert_close(actual, reference.rms_norm(x, weight, 1e-5, residuals[1], offset))
    assert_same_bits(*residuals)


@given(dtype=dtypes, rows=leading, size=sizes, weighted=st.booleans(), biased=st.booleans())
def test_layer_norm(ops, dtype, rows, size, weighted, biased):
    x = (random_tensor(*rows, size + 3, dtype=dtype) + 20)[..., :size]
    weight = random_tensor(size, dtype=dtype, seed=1) if weighted else None
    bias = random_tensor(size, dtype=dtype, seed=2) if biased else None
    wide = [None if one is None else one.double() for one in (weight, bias)]
    expected = torch.nn.functional.layer_norm(x.double(), [size], *wide, 1e-2)
    assert_close(ops.layer_norm(x, weight, bias, 1e-2), expected.to(dtype))


@given(
    dtype=dtypes,
    rows=leading,
    groups=st.sampled_from([1, 3]),
    size=sizes,
    gating=st.sampled_from(Gating),
)
def test_gated_rms_norm(ops, reference, dtype, rows, groups, size, gating):
    x = random_tensor(*rows, groups, size + 3, dtype=dtype, scale=0.1)[..., :size]
    gate = random_tensor(*rows, groups, size, dtype=dtype, seed=1)
    arguments = x, gate, random_tensor(groups, size, dtype=dtype, seed=2), 1e-2, gating
    assert_close(ops.gated_rms_norm(*arguments), reference.gated_rms_norm(*arguments))


def test_layer_norm_and_the_gated_norm_refuse_bad_arguments(native):
    def rows(*names):
        return {name: torch.ones(3, 8) for name in names}

    def for_norm():
        return {**rows("out", "x"), "weight": torch.ones(8), "bias": None, "epsilon": 1e-5}

    short, out = torch.ones(7), ("out", torch.ones(2, 8), "out must match")
    faults = [("weight", short, "weight must be"), ("bias", short, "bias must be"), out]
    assert_each_fault_is_refused(native.layer_norm.default, for_norm, faults)
    faults = [
        out,
        ("x", torch.ones(8), "groups, size"),
        ("gate", torch.ones(1, 8), "gate must match"),
        ("weight", torch.ones(1, 8), "weight must be"),
        ("gating", 3, "unknown gating"),
    ]
    assert_each_fault_is_refused(
        native.gated_rms_norm.default,
        lambda: {**rows("out", "x", "gate", "weight"), "epsilon": 1e-5, "gating": 0},
        faults,
    )


@given(dtype=dtypes, rows=leading, size=sizes, activation=st.sampled_from(Activation))
def test_gated_activation(ops, reference, dtype, rows, size, activation):
    x = random_tensor(*rows, 2 * size, dtype=dtype, scale=3)
    assert_close(ops.gated_activation(x, activation), reference.gated_activation(x, activation))


@pytest.mark.parametrize("activation", Activation)
def test_activations_at_extremes(ops, reference, activation):
    gates = torch.tensor([-1e12, -1e4, -100, -20, -0.0, 0, 1e-30, 20, 100, 1e4, 1e12, math.nan])
    x = torch.cat([gates, torch.ones_like(gates)])
    torch.testing.assert_close(
        ops.gated_activation(x, activation),
        reference.gated_activation(x, activation),
        equal_nan=True,
    )


def test_gelu_of_every_bfloat16_is_within_one_rounding(native):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int32).short().view(torch.bfloat16)
    x, out = x[x.isfinite()], torch.empty_like(x[x.isfinite()])
    native.activate.default(out, x, Activation.GELU.value)
    truth = x.double() * torch.special.ndtr(x.double())
    torch.testing.assert_close(out.double(), truth, rtol=2**-8 + 2e-4, atol=1e-8)


@given(
    dtype=dtypes,
    tokens=st.sampled_from([1, 5, 130]),
    shape=st.sampled_from([(2, 2), (64, 64), (80, 20), (128, 128), (96, 38)]),
    neox_style=st.booleans(),
    by_head=st.booleans(),
    with_key=st.booleans(),
)
def test_rotary_embedding(ops, reference, dtype, tokens, shape, neox_style, by_head, with_key):
    head_size, rotary_size = shape
    angles = random_tensor(50, rotary_size // 2, dtype=torch.float32, scale=3)
    cos_sin = torch.cat([angles.cos(), angles.sin()], 1).to(dtype)
    positions = torch.arange(tokens) * 7 % 50
    results = []
    for implementation in (ops, reference):
        fused = random_tensor(tokens, 5 * head_size, dtype=dtype, seed=1)
        query, key, _ = fused.split([3 * head_size, head_size, head_size], 1)
        if by_head:
            query, key = query.unflatten(1, (3, -1)), key.unflatten(1, (1, -1))
        key = key if with_key else None
        implementation.rotary_embedding(positions, query, key, cos_sin, head_size, neox_style)
        results.append(fused)
    assert_close(*results)


@given(dtype=dtypes, tokens=st.sampled_from([1, 130]), neox_style=st.booleans())
def test_each_frequency_follows_its_own_axis(ops, reference, dtype, tokens, neox_style):
    cos_sin, axes = random_tensor(50, 38, dtype=dtype, scale=0.5), torch.arange(19) ** 2 % 5 % 3
    positions = (torch.arange(3 * (tokens + 1)) * 7 % 50).view(3, -1)[:, :tokens]
    results = [random_tensor(tokens, 3 * 40, dtype=dtype, seed=1) for _ in range(2)]
    for implementation, fused in zip((ops, reference), results, strict=True):
        query, key = fused.split([80, 40], 1)
        implementation.multi_axis_rotary_embedding(
            positions, axes, query, key, cos_sin, 40, neox_style
        )
    assert_close(*results)


def test_multi_axis_rotation_refuses_bad_arguments(native):
    def valid():
        indices = {"positions": torch.zeros(2, 3).long(), "axes": torch.tensor([0, 1])}
        tensors = {"query": torch.ones(3, 8), "key": None, "cos_sin": torch.ones(5, 4)}
        return {**indices, **tensors, "head_size": 4, "neox_style": True}

    faults = [
        ("positions", torch.tensor([[0, 0, 0], [0, 0, 5]]), "position 5 is outside"),
        ("axes", torch.tensor([0, 2]), "axis 2 is outside"),
        ("axes", torch.tensor([0]), "axes must be"),
    ]
    assert_each_fault_is_refused(native.multi_axis_rotary_embedding.default, valid, faults)


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_every_16_bit_value_converts_and_rounds_as_in_torch(ops, dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int32).short().view(dtype)
    for addend in (torch.zeros_like(every), every.roll(1), every.roll(1025)):
        residual = every.clone()
        ops.rms_norm(addend, None, 1e-5, residual)
        torch.testing.assert_close(residual, every + addend, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "function",
    [
        torch.sigmoid,
        lambda x: x.T.sigmoid(),
        lambda x: x[0, 0].sigmoid(),
        torch.nn.SiLU(),
        lambda x: torch.nn.SiLU(inplace=True)(y := x.clone()) + y,
        torch.nn.GELU(),
        torch.nn.GELU("tanh"),
    ],
)
def test_torchs_activations_are_replaced_by_equal_ones(native, function, dtype):
    x, calls = random_tensor(5, 37, dtype=dtype, scale=4), []
    spy = SimpleNamespace(default=lambda *args: calls.append(native.activate.default(*args)))
    model = SteadyActivations(lambda x: function(x), SimpleNamespace(activate=spy))
    for _ in range(2):
        assert_close(model(x=x), function(x))
    assert len(calls) == 2
