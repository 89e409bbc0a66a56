import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from backend_plugin.core.ops import Activation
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


@given(dtype=dtypes, rows=leading, size=sizes)
def test_add_has_torchs_bits(native, dtype, rows, size):
    x = random_tensor(*rows, size + 3, dtype=dtype)[..., :size]
    y, out = random_tensor(*rows, size, dtype=dtype, seed=1, scale=30), x.new_empty(x.shape)
    native.add.default(out, x, y)
    assert_same_bits(out, x + y)


def test_layer_norm_and_add_refuse_bad_arguments(native):
    def rows(*names):
        return {name: torch.ones(3, 8) for name in names}

    def for_norm():
        return {**rows("out", "x"), "weight": torch.ones(8), "bias": None, "epsilon": 1e-5}

    short, out = torch.ones(7), ("out", torch.ones(2, 8), "out must match")
    faults = [("weight", short, "weight must be"), ("bias", short, "bias must be"), out]
    assert_each_fault_is_refused(native.layer_norm.default, for_norm, faults)
    faults = [("y", torch.ones(1, 8), "y must match"), out]
    assert_each_fault_is_refused(native.add.default, lambda: rows("out", "x", "y"), faults)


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
