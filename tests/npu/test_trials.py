"""An op that is absent or wrong fails its start-up trial, and plain torch then takes its place."""

import pytest
import torch

from backend_plugin.devices.npu import layer_trials
from backend_plugin.devices.npu.graphs import Capture

EXPERTS = "bfloat16_experts float16_experts float32_experts"
# The trials that must fail without each op.
FAILS = {
    "npu_rms_norm": "rms_norm",
    "npu_add_rms_norm": "rms_norm",
    "npu_gemma_rms_norm": "gemma_norm",
    "npu_mrope": "rope",
    "npu_swiglu": "swiglu",
    "npu_moe_gating_top_k": "router",
    "npu_moe_init_routing_v2": EXPERTS,
    "npu_grouped_matmul": EXPERTS,
    "npu_moe_token_unpermute": EXPERTS,
    "npu_clipped_swiglu": "clipped_swiglu",
    "npu_dynamic_quant": "w8a8 w8a8_experts",
    "npu_quant_matmul": "w8a8",
    "npu_weight_quant_batchmatmul": "int8 int8_groups int4",
    "npu_convert_weight_to_int4pack": "int4 int4_experts",
    "npu_top_k_top_p": "top_k_top_p",
    "npu_fused_infer_attention_score": (
        "head_64 head_128 head_192 head_256 fused_window latent_decode latent_prompts"
    ),
    "npu_fused_infer_attention_score_v2": "sinks_64 sinks_128",
    "npu_recurrent_gated_delta_rule": "recurrent_delta",
    "npu_chunk_gated_delta_rule": "chunked_delta",
}


def test_a_cann_with_every_op_passes_every_trial(start):
    device, _ = start(float32_state=True)
    assert device.describe()["failed_trials"] == "none"


@pytest.mark.parametrize("fault", ["absent", "wrong"])
@pytest.mark.parametrize("op", FAILS)
def test_a_faulty_op_is_found_and_avoided(start, plugin_warnings, op, fault):
    device, kernels = start(float32_state=True, **{fault: (op,)})
    failed = device.describe()["failed_trials"].split()
    assert set(failed) == set(FAILS[op].split())
    for name in layer_trials.TRIALS.keys() & failed:
        assert layer_trials.agrees(layer_trials.TRIALS[name], device.ops)
        assert any(name in text for text in plugin_warnings)
    assert op not in kernels.calls


def test_graphs_that_replay_nothing_are_not_used(start, plugin_warnings, monkeypatch):
    monkeypatch.setattr(torch.npu.NPUGraph, "replay", lambda graph: None)
    device, _ = start()
    assert device.create_replayer() is None
    assert "fails the start-up trial graphs" in plugin_warnings[-1]


def test_an_upload_is_refused_in_a_graph(start):
    device, _ = start()
    capture = Capture([], torch.npu.graph_pool_handle())
    with pytest.raises(RuntimeError, match="would repeat"), capture.recording():
        device.ops.upload(torch.ones(1).numpy())
