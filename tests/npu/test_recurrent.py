import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from backend_plugin.core.plan import NO_SLOT
from tests.npu.kernels import BeyondLimits
from tests.npu.problems import REFERENCE
from tests.npu.serving import LENIENT_CANN, NEW_CANN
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
        state = layer.new_state(slots, reads)
        results.append((torch.cat(layer.step(ops, state, pieces)), state))
    # The vendor's ops round their inputs and states to bfloat16.
    limit = 2e-2 if layer.op == "gated_delta_rule" and layer.dtype == torch.bfloat16 else 0
    for ours, theirs in zip(*results, strict=True):
        scale = float(theirs.nan_to_num().abs().max())
        tolerance = (limit or 2 * torch.finfo(theirs.dtype).eps) * scale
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
        ("gated_delta_rule", LENIENT_CANN, FULL_SIZE),
    ],
)
def test_any_step(start, op, stack, shape):
    (device, _), layer = start(**stack), RecurrentLayer(op, 80, **shape)
    given(steps())(lambda pieces: check(device, layer, pieces))()


@pytest.mark.parametrize(
    ("stack", "shape", "calls", "warning"),
    [
        (LENIENT_CANN, FULL_SIZE, {RECURRENT: 1, CHUNKED: 1}, None),
        (NEW_CANN, FULL_SIZE, {RECURRENT: 5}, "limited to weak decay"),
        ({"absent": (CHUNKED,), "any_decay": True}, FULL_SIZE, {RECURRENT: 5}, "absent"),
        (LENIENT_CANN, {}, {RECURRENT: 5}, "does not take 4 heads of 16 by 40"),
        ({"absent": (RECURRENT,)}, {}, {}, "has no op"),
        (LENIENT_CANN, {"dtype": torch.float16}, {}, "torch.float16"),
        (LENIENT_CANN, {"value_size": 520}, {}, "4 heads of 16 by 520"),
    ],
)
def test_the_delta_rule_takes_the_ops_that_fit(
    start, plugin_warnings, stack, shape, calls, warning
):
    device, runtime = start(**stack)
    check(device, RecurrentLayer("gated_delta_rule", 54, **shape), MIXED)
    assert runtime.kernels.calls == calls
    assert [warning in message for message in plugin_warnings] == [True] * bool(warning)


@pytest.mark.parametrize(
    ("chip", "rounded"), [("Ascend910_9392", True), ("Ascend950PR_9599", False)]
)
def test_only_the_950_keeps_a_prompts_state_in_float32(start, chip, rounded):
    device, _ = start(**LENIENT_CANN, chip=chip)
    layer = RecurrentLayer("gated_delta_rule", 54, **FULL_SIZE)
    layer.step(device.ops, state := layer.new_state(4), MIXED[1:2])
    assert torch.equal(state[3], state[3].bfloat16().float()) == rounded
    if rounded:
        with forced("ascend_float32_prefill_state", True), pytest.raises(BeyondLimits):
            layer.step(device.ops, state, MIXED[1:2])


def test_mamba2_runs_in_plain_torch(start, plugin_warnings):
    check(start()[0], RecurrentLayer("mamba2_scan", 54), MIXED)
    assert "Mamba2" in plugin_warnings[0]
