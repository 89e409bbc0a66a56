"""The ops on padded passes, against the reference on the whole step."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from backend_plugin.core.ops import AttentionOptions, Decay
from backend_plugin.core.plan import NO_SLOT, GroupLayout, Phase, StatePlan
from backend_plugin.devices.reference.ops import ReferenceOps
from backend_plugin.runner.batch import Span, plan_spans
from backend_plugin.runner.buckets import Buckets
from backend_plugin.runner.padding import divide_step
from tests.hpu.shapes import DeviceOps
from tests.support.group_lengths import CHANGES

REFERENCE = ReferenceOps(torch.device("cpu"))
BUCKETS = Buckets(tokens=400, requests=8, width=3, max_length=400, block_size=16, growth=2)
HEADS, KV_HEADS, SIZE, BLOCKS_EACH = 6, 2, 8, 25
VARIANTS = {
    "plain": {},
    "window": {"window": 20},
    "soft cap": {"soft_cap": 1.5},
    "sinks": {"sinks": torch.linspace(-2, 4, HEADS), "window": 5},
    "ALiBi": {"alibi_slopes": torch.logspace(-1, -8, HEADS, base=2)},
}
# Each request's cached and new tokens.
batches = st.lists(
    st.tuples(st.sampled_from([0, 1, 15, 16, 47]), st.sampled_from([1, 2, 3, 4, 16, 21, 70, 131])),
    min_size=1,
    max_size=5,
)


def step_of(runs):
    spans = [
        Span([0] * count, cached, Phase.CHUNK, [1 + i * BLOCKS_EACH + np.arange(BLOCKS_EACH)])
        for i, (cached, count) in enumerate(runs)
    ]
    return plan_spans(spans, {0: GroupLayout(16)})


def in_passes(step, compute, *inputs):
    """Padding rows hold NaN, which must reach no real one."""
    outputs = []
    for one in divide_step(step, BUCKETS):
        real = int(one.query_starts[-1])
        padded = [x.new_full((one.shape.tokens, *x.shape[1:]), math.nan) for x in inputs]
        for rows, x in zip(padded, inputs, strict=True):
            rows[:real] = x[one.rows]
        outputs.append(compute(one, *padded)[:real])
    return torch.cat(outputs)


def attend_both(ops, runs, options, broken=None, change=lambda step: step):
    torch.manual_seed(0)
    step = step_of(runs)
    rows = torch.full((1 + len(runs) * BLOCKS_EACH, 16, KV_HEADS, 2 * SIZE), math.nan)
    for index, (cached, _) in enumerate(runs):
        own = rows[1 + index * BLOCKS_EACH :].flatten(0, 1)
        # Slots behind the window stay NaN: they may have gone to another request.
        own[max(0, cached - options.window + 1) if options.window else 0 : cached].normal_()
    inputs = [torch.randn(len(step.token_ids), n, SIZE) for n in (HEADS, KV_HEADS, KV_HEADS)]
    if broken is not None:
        inputs[2][broken] = math.nan
    pair = tuple(part.contiguous() for part in rows.chunk(2, 3))

    def attend(ops, cache, step, query, key, value):
        plan, out = ops.plan_attention(step, step.groups[0]), torch.empty_like(query)
        ops.write_kv_cache(cache, key, value, plan)
        ops.paged_attention(out, query, cache, plan, options)
        return out

    actual = in_passes(change(step), lambda *args: attend(ops, pair, *args), *inputs)
    expected = attend(REFERENCE, rows.transpose(1, 2), step, *inputs)
    torch.testing.assert_close(torch.cat(pair, 3)[1:], rows[1:], equal_nan=True)
    return actual, expected


@pytest.mark.parametrize("change", CHANGES)
@given(runs=batches, window=st.sampled_from([0, 20]))
def test_a_group_with_lengths_of_its_own(device, change, runs, window):
    actual, expected = attend_both(device.ops, runs, AttentionOptions(0.4, window), change=change)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("variant", VARIANTS)
@given(runs=batches)
def test_attention(device, variant, runs):
    options = AttentionOptions(0.4, **VARIANTS[variant])
    torch.testing.assert_close(*attend_both(device.ops, runs, options), rtol=2e-5, atol=2e-5)


def test_one_requests_nan_stays_its_own(device):
    actual, expected = attend_both(device.ops, [(20, 1)] * 3, AttentionOptions(0.4), broken=1)
    assert actual.isnan().flatten(1).any(1).tolist() == [False, True, False]
    torch.testing.assert_close(actual, expected, equal_nan=True)


@pytest.mark.parametrize("variant", VARIANTS)
def test_only_what_fused_sdpa_lacks_takes_plain_torch_and_says_so_once(
    device, plugin_warnings, variant
):
    attend_both(device.ops, [(0, 300), (5, 30)], AttentionOptions(0.4, **VARIANTS[variant]))
    expected = [] if variant in ("plain", "window") else [True]
    assert ["FusedSDPA" in text and variant in text for text in plugin_warnings] == expected


@pytest.mark.parametrize("op", ["causal_conv1d", "gated_delta_rule", "mamba2_scan"])
@given(runs=batches)
def test_recurrence(device, op, runs):
    torch.manual_seed(0)
    reads = [1 + 4 * index if cached else NO_SLOT for index, (cached, _) in enumerate(runs)]
    writes = [
        1 + 4 * index + token if count <= 3 else 1 + 4 * index if token == count - 1 else NO_SLOT
        for index, (_, count) in enumerate(runs)
        for token in range(count)
    ]
    step = replace(step_of(runs), groups={0: StatePlan(np.int32(reads), np.int32(writes))})
    decay = Decay(-torch.logspace(-3, 1, HEADS), torch.linspace(-3, 1, HEADS))
    keys, values = (KV_HEADS, SIZE), (HEADS, 5)
    shapes, constants, state_shape = {
        "causal_conv1d": ([(7,)], [torch.randn(4, 7), torch.randn(7)], (3, 7)),
        "gated_delta_rule": ([keys, keys, values, (HEADS,), (HEADS,)], [decay], (HEADS, SIZE, 5)),
        "mamba2_scan": (
            [values, keys, keys, (HEADS,)],
            [decay, torch.randn(HEADS)],
            (HEADS, SIZE, 5),
        ),
    }[op]
    inputs = [torch.randn(len(writes), *shape) for shape in shapes]
    state = torch.full((1 + 4 * len(runs), *state_shape), math.nan)
    for slot in set(reads) - {NO_SLOT}:
        state[slot].normal_()
    true_state = state.clone()

    def advance(ops, state, step, *inputs):
        plan = ops.plan_recurrence(step, step.groups[0])
        return getattr(ops, op)(*inputs, *constants, state, plan)

    actual = in_passes(step, lambda *args: advance(device.ops, state, *args), *inputs)
    close = {"rtol": 5e-5, "atol": 5e-5}
    torch.testing.assert_close(actual, advance(REFERENCE, true_state, step, *inputs), **close)
    torch.testing.assert_close(state[1:], true_state[1:], equal_nan=True, **close)


@pytest.mark.parametrize("neox_style", [True, False])
def test_partial_rotation(device, neox_style):
    torch.manual_seed(0)
    fused, table, positions = torch.randn(5, 64), torch.randn(9, 8), torch.tensor([0, 8, 3, 3, 1])
    results = [fused.clone(), fused.clone()]
    for ops, x in zip((device.ops, REFERENCE), results, strict=True):
        ops.rotary_embedding(positions, x[:, :32], x[:, 32:48], table, 16, neox_style)
    torch.testing.assert_close(*results)


def test_layers_with_one_window_share_their_masks(device):
    for one in divide_step(step_of([(20, 1), (16, 21)]), BUCKETS):
        plan = device.ops.plan_attention(one, one.groups[0])
        cache = [torch.zeros(16 * (1 + 2 * BLOCKS_EACH), KV_HEADS, SIZE) for _ in range(2)]
        query, built = torch.zeros(one.shape.tokens, HEADS, SIZE), []
        for window in (0, 20, 0, 20):
            with DeviceOps() as watch:
                device.ops.paged_attention(query, query, cache, plan, AttentionOptions(1, window))
            built.append(any(op.overloadpacket is torch.ops.aten.lt for op, _ in watch.seen))
        assert built == [True, True, False, False]


def test_decode_keeps_the_keys_and_values_in_bfloat16(device):
    (one,) = divide_step(step_of([(47, 1), (20, 1)]), BUCKETS)
    shape = (16 * (1 + 2 * BLOCKS_EACH), KV_HEADS, SIZE)
    cache = [torch.zeros(shape, dtype=torch.bfloat16) for _ in range(2)]
    query = cache[0].new_zeros(one.shape.tokens, HEADS, SIZE)
    plan = device.ops.plan_attention(one, one.groups[0])
    with DeviceOps() as watch:
        device.ops.paged_attention(query, query, cache, plan, AttentionOptions(1))
    products = [inputs for op, inputs in watch.seen if op is torch.ops.aten.bmm.default]
    assert [[dtype for *_, dtype in inputs] for inputs in products] == [[torch.bfloat16] * 2] * 2
