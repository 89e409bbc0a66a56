"""Where a replay swaps one of torch's ops for ours, the result keeps torch's bits."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from backend_plugin.devices.cpu.extension import load_extension
from backend_plugin.devices.cpu.replay.native_ops import Arithmetic
from backend_plugin.devices.cpu.replay.replayer import PASSES_BEFORE_RECORDING, CpuReplayer
from tests.support.numerics import DTYPES, assert_same_bits, dtypes, random_tensor
from tests.support.refusals import assert_each_fault_is_refused

ODD_VALUES = [0.0, -0.0, 1e-39, -3e-8, 65504, 3e38, math.inf, -math.inf, math.nan]
FUNCTIONS = {
    Arithmetic.FIRST: lambda x, y: x,
    Arithmetic.SECOND: lambda x, y: y,
    Arithmetic.ADD: torch.add,
    Arithmetic.SUBTRACT: torch.sub,
    Arithmetic.MULTIPLY: torch.mul,
    Arithmetic.DIVIDE: torch.div,
    Arithmetic.MAXIMUM: torch.maximum,
}
VIEWS = [
    lambda x: x[..., ::2].contiguous(),
    lambda x: x[..., ::2],
    lambda x: x[..., : x.shape[-1] // 2],
    lambda x: x[..., ::2].mT.contiguous().mT,
]
BROADCASTS = [lambda x: x, lambda x: x[:, :1], lambda x: x[..., :1], lambda x: x[0, 0]]


def with_odd_values(*shape, dtype, seed=0):
    x = random_tensor(*shape, dtype=torch.float32, seed=seed, scale=3)
    some = x.view(-1)[:: 2 + seed][: len(ODD_VALUES)]
    some.copy_(torch.tensor(ODD_VALUES)[: len(some)])
    return x.to(dtype)


@given(
    types=st.tuples(dtypes, dtypes, dtypes) | dtypes.map(lambda one: (one,) * 3),
    shape=st.sampled_from([(1, 1, 1), (3, 0, 4), (2, 3, 7), (5, 1, 33), (4, 5, 1100)]),
    views=st.tuples(*[st.sampled_from(VIEWS)] * 3),
    broadcast=st.sampled_from(BROADCASTS),
    kind=st.sampled_from(Arithmetic),
)
def test_elementwise_computes_in_float32_and_rounds_once(
    native, types, shape, views, broadcast, kind
):
    out, x, y = (
        view(with_odd_values(*shape[:2], 2 * shape[2], dtype=dtype, seed=seed))
        for seed, (dtype, view) in enumerate(zip(types, views, strict=True))
    )
    y = broadcast(y) if y.numel() else y
    native.elementwise.default(out, x, y, 0.0, kind.value)
    expected = FUNCTIONS[kind](x.float(), y.float()).expand(shape).to(out.dtype)
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


def test_bad_arguments_are_refused(native):
    def operands():
        tensors = {name: torch.ones(3, 8) for name in ("out", "x", "y")}
        return {**tensors, "scalar": 0.0, "arithmetic": Arithmetic.ADD.value}

    faults = [
        ("y", torch.ones(2, 8), "y must broadcast"),
        ("x", torch.ones(2, 3, 8), "x must broadcast"),
        ("x", torch.ones(3, 8).int(), "x must be bfloat16"),
        ("out", torch.ones(()), "from 1 to 8 dimensions"),
        ("arithmetic", len(Arithmetic), "unknown arithmetic"),
    ]
    assert_each_fault_is_refused(native.elementwise.default, operands, faults)

    def rows():
        return {"out": torch.ones(2, 4), "table": torch.zeros(3, 4), "indices": torch.arange(2)}

    faults = [("indices", torch.tensor([0, row]), f"index {row} is outside") for row in (-1, 3)]
    faults.append(("out", torch.ones(2, 5), "out must be"))
    assert_each_fault_is_refused(native.gather_rows.default, rows, faults)


def torch_calls_left(function, dtype):
    """Replays `function` of an embedding at several lengths, and compares each output."""
    table, replayer = with_odd_values(40, 38, dtype=dtype), CpuReplayer(load_extension())

    def forward(inputs):
        return function(functional.embedding(inputs["input_ids"], table), table)

    with torch.inference_mode():
        for tokens in [5] * (PASSES_BEFORE_RECORDING + 2) + [2, 38, 70]:
            inputs = {"input_ids": torch.arange(tokens) % 40}
            actual, expected = replayer.run(forward, inputs, []), forward(inputs)
            torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
            signs = [one.nan_to_num().signbit() for one in (actual, expected)]
            assert_same_bits(*signs)
    (program,) = replayer.programs.values()
    return len(program.torch_calls)


SWAPPED = {
    "arithmetic": lambda x, w: (x + x * w[7] - x[:, 3:4]) / w[9],
    "in place": lambda x, w: x.clone().mul_(w[7].float()).add_(x).sub_(w[3]).div_(w[9]),
    "adding numbers": lambda x, w: torch.cat([x + 0.1234567, x - 1e-6, x + 259, x + 7e4]),
    "scaling": lambda x, w: torch.cat([x * 0.1234567, x / 3.3, x * 259, x / 259, x * 7e4]),
    "a scalar weight": lambda x, w: torch.cat([x * w[5, 5], x + w[5, 5], w[5, 5] / x]),
    "mixed dtypes": lambda x, w: (x.float() * x.bfloat16() + x.half()).to(x.dtype),
    "unary": lambda x, w: torch.stack([-x, x.relu(), x.pow(2), torch.ones_like(x)], -1),
    "copies": lambda x, w: torch.zeros_like(x).T.copy_(x.T).contiguous(),
    "joins": lambda x, w: torch.cat([x[:, 1::2], x.float(), x[:, :0]], -1),
}
LEFT = {
    "alpha": lambda x, w: torch.add(x, x, alpha=3),
    "another power": lambda x, w: x.pow(3),
    "integers": lambda x, w: x.int(),
    "a scalar of another dtype": lambda x, w: x * w[5, 5].view(1).view(torch.int8)[0],
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", [*SWAPPED, *LEFT])
def test_a_replay_keeps_torchs_bits(name, dtype):
    assert torch_calls_left({**SWAPPED, **LEFT}[name], dtype) == (name in LEFT)
