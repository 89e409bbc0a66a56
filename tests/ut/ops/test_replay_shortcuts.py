"""A replay fuses ops into linear layers, and skips unread rows, only where no bit changes."""

import pytest
import torch

from backend_plugin.core.ops import Activation
from backend_plugin.devices.cpu.extension import load_extension
from backend_plugin.devices.cpu.ops import CpuOps
from backend_plugin.devices.cpu.replay.replayer import PASSES_BEFORE_RECORDING, CpuReplayer
from tests.support.numerics import assert_same_bits, random_tensor

OPS = CpuOps(torch.ops.backend_plugin)
TABLE, SQUARE, WIDE, ODD = (
    OPS.prepare_linear(random_tensor(outputs, 32, dtype=torch.bfloat16, scale=0.3), None)
    for outputs in (100, 32, 64, 48)
)


def replay(function, tokens=40, rows=None):
    """Returns the program, after checking the rows of its output."""
    replayer, ids = CpuReplayer(load_extension()), torch.arange(tokens) * 7 % 100

    def forward(inputs):
        return function(OPS.weight_rows(TABLE, inputs["input_ids"]))

    with torch.inference_mode():
        for _ in range(PASSES_BEFORE_RECORDING + 2):
            out = replayer.run_for_rows(forward, {"input_ids": ids}, (), rows)
        expected = forward({"input_ids": ids})
    read = slice(None) if rows is None else rows
    assert out.shape == expected.shape
    assert_same_bits(out[read], expected[read])
    (program,) = replayer.programs.values()
    return program


def names(program):
    return [call.op.overloadpacket.__name__ for call in program.recording.calls]


def gated(x):
    return OPS.gated_activation(OPS.linear(x, WIDE), Activation.SILU)


def with_a_residual(x):
    residual = x * 2
    return OPS.rms_norm(OPS.linear(x, SQUARE), None, 1e-5, residual) - residual


def read_again(x):
    product = OPS.linear(x, SQUARE)
    return (product + x) * product


def doubled(x):
    product = OPS.linear(x, SQUARE)
    return product + product


FUSED = {
    "gate": gated,
    "sum": lambda x: x + OPS.linear(x, SQUARE),
    "sum in place": lambda x: OPS.linear(x, SQUARE).add_(x),
    "residual": with_a_residual,
}
NOT_FUSED = {
    "a gate of no whole panels": lambda x: OPS.gated_activation(
        OPS.linear(x, ODD), Activation.SILU
    ),
    "a product that is read again": read_again,
    "a product added to itself": doubled,
    "a sum into the layer's input": lambda x: x.add_(OPS.linear(x, SQUARE)),
    "a residual that is the layer's input": lambda x: OPS.rms_norm(
        OPS.linear(x, SQUARE), None, 1e-5, x
    ),
    "a broadcast": lambda x: OPS.linear(x, SQUARE) + x[:1],
    "a number": lambda x: OPS.linear(x, SQUARE) + 1,
    "a part of the product": lambda x: OPS.linear(x, WIDE)[:, 32:] + x,
}


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("case", FUSED)
def test_these_are_fused(case, tokens):
    assert "linear" not in names(replay(FUSED[case], tokens))


@pytest.mark.parametrize("case", NOT_FUSED)
def test_these_are_not(case):
    assert "fused_linear" not in names(replay(NOT_FUSED[case]))


# With the number of ops that may skip rows.
TAILS = {
    "after mixing": (lambda x: with_a_residual(gated(x.cumsum(0)) + x), 6),
    "heads as rows": (lambda x: OPS.rms_norm(x.flip(0).view(-1, 16), None, 1e-5).view_as(x), 1),
    "a neighbour's row": (lambda x: gated(x * x[:1]), 1),
    "the last row": (lambda x: gated(x * x[-1:]), 1),
    "two rows for each": (lambda x: gated(torch.cat([x, x * 2])[len(x) :]), 0),
    "mixing last": (lambda x: gated(x).cumsum(0), 0),
}


@pytest.mark.parametrize("rows", [[], [39], [3, 20, 21]])
@pytest.mark.parametrize("case", TAILS)
def test_only_ops_that_keep_tokens_apart_skip_rows(case, rows):
    function, expected = TAILS[case]
    parts = replay(function, rows=rows)._parts
    assert (len(names(parts[1])) if parts else 0) == expected
