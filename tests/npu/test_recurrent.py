import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from backend_plugin.core.ops import Decay
from backend_plugin.core.plan import NO_SLOT, Phase, StatePlan
from backend_plugin.runner.batch import Span, plan_spans
from tests.npu.pretend_cann.kernels.limits import BeyondLimits
from tests.npu.problems import REFERENCE
from tests.npu.serving import NEW_CANN
from tests.support.patches import forced
from tests.support.recurrence import Piece, RecurrentLayer

RECURRENT, CHUNKED = "npu_recurrent_gated_delta_rule", "npu_chunk_gated_delta_rule"
FULL_SIZE = {"key_heads": 1, "key_size": 128, "value_size": 128}
MIXED = [
    Piece(0, 1, 1, {0: 1}),  # a decode
    Piece(1, 41, NO_SLOT, {40: 3}),  # a prompt
    Piece(41, 45, 2, {41: 4, 42: 2, 43: 5, 44: 6}),  # three drafts
    Piece(45, 54, 7, {53: 8}),  # a chunk, on a cached state that it leaves alone
]


def check(device, layer, pieces):
    """Slots that no request has written hold NaN, and must still do so afterwards."""
    reads = [piece.read for piece in pieces if piece.read != NO_SLOT]
    slots = 1 + max([*reads, *(slot for piece in pieces for slot in piece.writes.values())] or [0])
    results = []
    for ops in (device.ops, REFERENCE):
        state = layer.new_state(slots, reads).contiguous().to(ops.device)
        results.append((torch.cat(layer.step(ops, state, pieces)).cpu(), state.cpu()))
    # The vendor's ops round their inputs and states to bfloat16.
    limit = 2e-2 if layer.op == "gated_delta_rule" and layer.dtype == torch.bfloat16 else 0
    limit = limit or (layer.op != "causal_conv1d") * 1e-5  # a chunked scan sums in another order
    for ours, theirs in zip(*results, strict=True):
        scale = float(theirs.nan_to_num().abs().max())
        tolerance = max(limit, 2 * torch.finfo(theirs.dtype).eps) * scale
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance, equal_nan=True)


@st.composite
def steps(draw):
    """Any tokens' states may be kept."""
    pieces, start, free = [], 0, iter(range(4, 100))
    for request in range(draw(st.integers(1, 3))):
        tokens = range(start, start + draw(st.sampled_from([1, 2, 8, 9, 12, 26])))
        kept = draw(st.sets(st.sampled_from(tokens), max_size=3) | st.just(set(tokens[-10:])))
        read = draw(st.sampled_from([NO_SLOT, request + 1]))
        pieces.append(Piece(start, tokens.stop, read, dict(zip(sorted(kept), free, strict=False))))
        start = tokens.stop
    return pieces


@pytest.mark.parametrize(
    ("op", "stack", "shape"),
    [
        ("causal_conv1d", NEW_CANN, {"dtype": torch.float32}),
        ("causal_conv1d", NEW_CANN, {"width": 2, "biased": False}),
        ("gated_delta_rule", NEW_CANN, {}),
        ("gated_delta_rule", {"float32_state": True}, FULL_SIZE),
        ("mamba2_scan", NEW_CANN, {}),
    ],
)
def test_any_step(start, op, stack, shape):
    (device, _), layer = start(**stack), RecurrentLayer(op, 80, **shape)
    given(steps())(lambda pieces: check(device, layer, pieces))()


@pytest.mark.parametrize(
    ("stack", "shape", "calls", "warnings"),
    [
        ({"float32_state": True}, FULL_SIZE, {RECURRENT: 4, CHUNKED: 1}, []),
        ({}, FULL_SIZE, {CHUNKED: 1}, ["recurrent_delta"]),
        (NEW_CANN, FULL_SIZE, {}, ["recurrent_delta", "chunked_delta"]),
        ({"float32_state": True}, {}, {RECURRENT: 4}, ["4 heads of 16 by 40"]),
        ({"float32_state": True}, {"dtype": torch.float16}, {}, ["torch.float16"] * 2),
        ({"float32_state": True}, {"value_size": 520}, {}, ["4 heads of 16 by 520"] * 2),
    ],
)
def test_the_delta_rule_takes_the_ops_that_fit(
    start, plugin_warnings, stack, shape, calls, warnings
):
    device, kernels = start(**stack)
    check(device, RecurrentLayer("gated_delta_rule", 54, **shape), MIXED)
    assert kernels.calls == calls
    assert all(cause in text for cause, text in zip(warnings, plugin_warnings, strict=True))


@pytest.mark.parametrize("float32_state", [False, True])
def test_a_slow_head_keeps_its_small_decay_from_token_to_token(start, float32_state):
    """Rounded to bfloat16 after each token, this state would never change."""
    device, _ = start(float32_state=float32_state)
    state, zeros = torch.ones(2, 1, 128, 128).npu(), torch.zeros(1, 1, 128).bfloat16().npu()
    decay = Decay(torch.tensor([-1e-3 / math.log(2)]).npu(), torch.zeros(1).npu())
    step = plan_spans([Span([0], 1, Phase.DECODE, [])], {})
    plan = device.ops.plan_recurrence(step, StatePlan(*np.ones((2, 1), np.int32)))
    for _ in range(50):
        gates = zeros[..., 0], zeros[..., 0]
        device.ops.gated_delta_rule(zeros, zeros, zeros, *gates, decay, state, plan)
    torch.testing.assert_close(state[1].cpu(), torch.full((1, 128, 128), math.exp(-0.05)))


@pytest.mark.parametrize(
    ("chip", "rounded"), [("Ascend910_9392", True), ("Ascend950PR_9599", False)]
)
def test_only_the_950_keeps_a_prompts_state_in_float32(start, chip, rounded):
    device, _ = start(chip=chip)
    layer = RecurrentLayer("gated_delta_rule", 54, **FULL_SIZE)
    layer.step(device.ops, state := layer.new_state(4).npu(), MIXED[1:2])
    assert torch.equal(state[3], state[3].bfloat16().float()) == rounded
    if rounded:
        with forced("ascend_float32_prefill_state", True), pytest.raises(BeyondLimits):
            layer.step(device.ops, state, MIXED[1:2])


def test_mamba2_runs_in_plain_torch(start, plugin_warnings):
    check(start()[0], RecurrentLayer("mamba2_scan", 54), MIXED)
    assert "Mamba2" in plugin_warnings[0]
