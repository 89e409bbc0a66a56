import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from backend_plugin.conformance.rig import Rig
from backend_plugin.conformance.sequences import Latents
from backend_plugin.core.plan import Phase
from backend_plugin.devices.npu import attention_metadata
from tests.npu.pretend_cann.kernels.limits import HALF, BeyondLimits
from tests.npu.problems import REFERENCE, STEPS, attend, sequences_for
from tests.npu.serving import NEW_CANN, NPU, OLD_CANN
from tests.support.group_lengths import CHANGES
from tests.support.numerics import assert_close
from tests.support.patches import forced

FUSED, SPLITFUSE = "npu_fused_infer_attention_score", "_npu_paged_attention_splitfuse"
SIDES = pytest.mark.parametrize("stack", [OLD_CANN, NEW_CANN], ids=["8.2", "8.3"])


def check(device, requests, variant=None, **shape):
    sequences = sequences_for(requests, **shape)
    theirs, ours = (sequences.options(**variant or {}, device=place) for place in (None, NPU))
    expected = attend(REFERENCE, sequences, requests, theirs, paired=False)
    assert_close(attend(device.ops, sequences, requests, ours), expected)


def attention_ops(kernels):
    return {name for name in kernels.calls if "attention" in name}


@pytest.mark.parametrize("dtype", HALF)
@pytest.mark.parametrize(
    ("stack", "step", "window", "op"),
    [
        (OLD_CANN, "prefill", 0, "_npu_flash_attention"),
        (OLD_CANN, "prefill", 5, "_npu_flash_attention"),
        (OLD_CANN, "decode", 0, "_npu_paged_attention"),
        (OLD_CANN, "decode", 401, "_npu_paged_attention"),
        (OLD_CANN, "decode", 400, SPLITFUSE),
        (OLD_CANN, "mixed", 0, SPLITFUSE),
        *((NEW_CANN, step, window, FUSED) for step in STEPS for window in (0, 5)),
    ],
)
def test_each_step_takes_its_op(start, plugin_warnings, stack, step, window, op, dtype):
    device, kernels = start(**stack)
    check(device, STEPS[step], {"window": window}, dtype=dtype)
    write = "_npu_reshape_and_cache" if stack is OLD_CANN else "npu_scatter_pa_kv_cache"
    assert set(kernels.calls) == {op, write}
    assert plugin_warnings == []


@SIDES
@pytest.mark.parametrize("window", [0, 5])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("step", STEPS)
def test_a_group_with_lengths_of_its_own(start, plugin_warnings, stack, step, change, window):
    (device, _), sequences = start(**stack), sequences_for(STEPS[step])
    options = sequences.options(window=window)
    expected = attend(REFERENCE, sequences, STEPS[step], options, paired=False)
    assert_close(attend(device.ops, sequences, STEPS[step], options, change=change), expected)
    assert plugin_warnings == []


@SIDES
def test_any_step_window_and_block_size(start, stack):
    device, _ = start(**stack)

    @given(
        spans=st.lists(
            st.tuples(st.sampled_from([0, 1, 127, 128, 390, 2100]), st.sampled_from([1, 2, 4, 40])),
            min_size=1,
            max_size=3,
        ),
        window=st.sampled_from([0, 1, 2, 128, 129, 263]),
        block_size=st.sampled_from([128, 384, 1152]),
    )
    def run(spans, window, block_size):
        requests = [
            (Phase.PREFILL if not cached else Phase.CHUNK if new > 1 else Phase.DECODE, cached, new)
            for cached, new in spans
        ]
        shape = {"block_size": block_size, "dtype": torch.float16, "kv_heads": 1, "group": 2}
        check(device, requests, {"window": window}, **shape)

    run()


@SIDES
def test_blocks_behind_the_window_are_not_read(start, stack):
    (device, _), requests = start(**stack), [(Phase.CHUNK, 300, 3)]
    sequences = sequences_for(requests)
    options = sequences.options(window=45)

    def spoil(cache):
        for part in cache:
            part[sequences.block_ids[0][:2]] = math.nan

    expected = attend(REFERENCE, sequences, requests, options, paired=False)
    assert_close(attend(device.ops, sequences, requests, options, spoil=spoil), expected)


def test_a_batch_beyond_one_calls_limits_is_split(start, monkeypatch):
    device, kernels = start(**NEW_CANN)
    monkeypatch.setattr(attention_metadata, "_MOST_REQUESTS", 2)
    check(device, STEPS["mixed"])
    assert kernels.calls[FUSED] == 2


def test_requests_that_share_a_prefix_may_name_more_blocks_than_the_cache_has(start):
    (device, kernels), requests = start(**NEW_CANN), [(Phase.CHUNK, 384, 2)] * 3
    sequences = sequences_for(requests)
    sequences.block_ids = [[1, 2, 3, own] for own in (4, 5, 6)]
    for tensor in sequences.tensors[1:]:
        tensor[:384] = sequences.tensors[0][:384]
    whole, options = sequences.new_cache(), sequences.options()
    sequences.new_cache = lambda: whole[:7].clone()
    expected = attend(REFERENCE, sequences, requests, options, paired=False)
    # The prefix is written three times over, which the vendor's op would refuse.
    device.ops.trials.update(scatter_write=False, atb=False)
    assert_close(attend(device.ops, sequences, requests, options), expected)
    assert kernels.calls[FUSED] == 3


@pytest.mark.parametrize(
    ("stack", "shape", "variant", "cause"),
    [
        (NEW_CANN, {"head_size": 64}, {}, "a head size of 64"),
        (NEW_CANN, {"head_size": 256}, {}, "a head size of 256"),
        ({}, {"head_size": 96}, {}, "a head size of 96"),
        (OLD_CANN, {"head_size": 24}, {}, "a head size of 24"),
        (NEW_CANN, {"value_size": 64}, {}, "different sizes"),
        (NEW_CANN, {"dtype": torch.float32}, {}, "torch.float32"),
        (NEW_CANN, {"kv_heads": 1, "group": 65}, {}, "65 heads over 1"),
        (NEW_CANN, {}, {"soft_cap": 2.0}, "a soft cap"),
        ({}, {"head_size": 256}, {"sinks": True}, "sinks"),
        ({}, {"dtype": torch.float16}, {"sinks": True}, "sinks"),
        (OLD_CANN, {}, {"sinks": True}, "sinks"),
        (OLD_CANN, {}, {"alibi": True}, "ALiBi"),
        ({"window_slack": 1}, {}, {"window": 5}, "sliding window"),
        ({"decode_ignores_window": True}, {}, {"window": 5}, "sliding window"),
        ({"cann": "8.2.RC1", "absent": ("_npu_reshape_and_cache",)}, {}, {}, "NNAL"),
    ],
)
def test_beyond_the_limits_plain_torch_runs_and_says_so_once(
    start, plugin_warnings, stack, shape, variant, cause
):
    device, kernels = start(**stack)
    for step in ("decode", "prefill"):
        check(device, STEPS[step], variant, **shape)
    assert attention_ops(kernels) == set()
    (warning,) = plugin_warnings
    assert "attention runs in plain torch" in warning
    assert cause in warning


@pytest.mark.parametrize(
    ("stack", "shape"), [(OLD_CANN, {"dtype": torch.float32}), (NEW_CANN, {"block_size": 16})]
)
def test_the_cache_write_falls_back_too(start, plugin_warnings, stack, shape):
    device, kernels = start(**stack)
    check(device, STEPS["mixed"], **shape)
    assert not kernels.calls
    assert "the cache write runs in plain torch" in plugin_warnings[0]


@pytest.mark.parametrize("size", [64, 256])
def test_a_head_size_that_passes_its_trial_is_fused(start, size):
    device, kernels = start()
    check(device, STEPS["mixed"], head_size=size)
    assert attention_ops(kernels) == {FUSED}


@pytest.mark.parametrize("window", [0, 5])
@pytest.mark.parametrize("step", STEPS)
def test_sinks_are_fused(start, step, window):
    device, kernels = start()
    check(device, STEPS[step], {"sinks": True, "window": window}, head_size=64)
    assert attention_ops(kernels) == {f"{FUSED}_v2"}


@pytest.mark.parametrize(
    ("stack", "heads", "size", "step", "cause"),
    [
        ({}, 16, 512, "mixed", None),
        ({}, 5, 512, "decode", None),
        ({"longest_latent_query": 16}, 4, 512, "decode", None),
        ({"longest_latent_query": 16}, 4, 512, "mixed", "latent_prompts"),
        ({}, 4, 256, "mixed", "a latent of 256 + 64"),
        (OLD_CANN, 4, 512, "decode", "before 8.3"),
    ],
)
def test_latent_attention(start, plugin_warnings, stack, heads, size, step, cause):
    (device, kernels), requests = start(**stack), STEPS[step]
    lengths = [cached + new for _, cached, new in requests]
    latents = Latents(lengths, torch.bfloat16, 1, heads, size + 64, size, block_size=128)
    results = []
    for rig in (Rig(device, latents.dtype), Rig(device, latents.dtype).reference()):
        cache = latents.cache_on(rig)
        latents.step(
            rig.ops, cache, {i: (0, cached) for i, (_, cached, _) in enumerate(requests) if cached}
        )
        spans = {i: (cached, cached + new) for i, (_, cached, new) in enumerate(requests)}
        results.append(
            torch.cat([*latents.step(rig.ops, cache, spans, latents.options()).values()])
        )
    assert_close(*results)
    assert attention_ops(kernels) == (set() if cause else {FUSED})
    assert any(str(cause) in message for message in plugin_warnings) == bool(cause)


def test_the_gate_forced_the_wrong_way_fails(start):
    device, kernels = start(**NEW_CANN)
    kernels.cann = "8.2.RC1"
    with forced("compressed_splitfuse_mask", True), pytest.raises(BeyondLimits, match=r"CANN 8\.3"):
        check(device, STEPS["mixed"])
