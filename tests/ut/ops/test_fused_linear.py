"""`fused_linear` gives the bits of `linear` and the op that it folds in."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from backend_plugin.devices.cpu.replay.fusion import Fusion
from backend_plugin.devices.cpu.replay.native_ops import Arithmetic
from tests.support.numerics import assert_same_bits, dtypes, random_tensor


def arguments_of(prepared):
    return prepared.panels, prepared.bias, prepared.inputs, prepared.format


@settings(max_examples=60)
@given(
    dtype=dtypes,
    fusion=st.sampled_from(Fusion),
    activation=st.integers(0, 2),
    rows=st.sampled_from([1, 2, 5, 13, 40, 250]),
    outputs=st.sampled_from([16, 48, 83, 160]),
    bits=st.sampled_from([None, 8, 4]),
    in_place=st.booleans(),
    threads=st.sampled_from([1, 3]),
)
def test_it_gives_the_bits_of_two_ops(
    ops, native, dtype, fusion, activation, rows, outputs, bits, in_place, threads
):
    torch.set_num_threads(threads)
    gated = fusion is Fusion.GATE
    outputs -= outputs % 16 * gated
    x = random_tensor(rows, 64, dtype=dtype)
    weight = random_tensor(outputs * (1 + gated), 64, dtype=dtype, seed=1, scale=0.3)
    bias = random_tensor(len(weight), dtype=dtype, seed=2)
    prepare = ops.prepare_integer_linear if bits else ops.prepare_linear
    prepared = prepare(ops.quantize(weight, bits) if bits else weight, bias)
    product, expected, addend = ops.linear(x, prepared), x.new_empty(rows, outputs), None
    out = torch.empty_like(expected)
    if fusion is Fusion.ADD:
        addend = random_tensor(rows, outputs + 5, dtype=dtype, seed=3)[:, :outputs]
        native.elementwise.default(expected, product, addend, 0.0, int(Arithmetic.ADD))
        out = addend if in_place else out
    else:
        (native.gated_activation if gated else native.activate).default(
            expected, product, activation
        )
    native.fused_linear.default(out, x, *arguments_of(prepared), int(fusion), activation, addend)
    assert_same_bits(out, expected)


@pytest.mark.parametrize(
    ("outputs", "fusion", "activation", "addend", "message"),
    [
        (48, 3, 0, None, "unknown fusion 3"),
        (48, Fusion.ACTIVATE, 4, None, "unknown activation 4"),
        (48, Fusion.ADD, 0, None, "addend"),
        (48, Fusion.ACTIVATE, 0, (2, 48), "addend"),
        (48, Fusion.ADD, 0, (1, 48), "addend"),
        (24, Fusion.GATE, 0, None, "multiple of 16"),
        (48, Fusion.GATE, 0, None, "packed"),
    ],
)
def test_what_does_not_fit_is_refused(ops, native, outputs, fusion, activation, addend, message):
    weight = arguments_of(ops.prepare_linear(torch.ones(48, 8), None))
    out, x, addend = torch.zeros(2, outputs), torch.ones(2, 8), addend and torch.ones(addend)
    with pytest.raises(ValueError, match=message):
        native.fused_linear.default(out, x, *weight, int(fusion), activation, addend)
    assert not out.any()
