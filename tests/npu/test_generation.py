"""Whole engines on `npu` tensors, against transformers."""

import pytest

from tests.npu.models import chip_model
from tests.npu.serving import NEW_CANN, OLD_CANN, tiny_engine
from tests.support import drafters
from tests.support.engine import counter, generate, generate_staggered, greedy, runner_of
from tests.support.hub import SMOLLM, downloaded
from tests.support.server import serve
from tests.support.split import complete
from tests.support.truth import assert_matches_transformers, random_prompts, true_logits

FUSED = {"npu_fused_infer_attention_score", "npu_scatter_pa_kv_cache"}
ATB = {
    "_npu_flash_attention",
    "_npu_paged_attention",
    "_npu_paged_attention_splitfuse",
    "_npu_reshape_and_cache",
}
EXPERTS = {"npu_moe_gating_top_k", "npu_moe_init_routing_v2", "npu_grouped_matmul"}
PROMPTS = random_prompts(150, 5, 77, 1)


def run(llm):
    """Prefills in chunks beside decodes, and then the first prompt on its cached prefix."""
    return [*generate_staggered(llm, PROMPTS, greedy(8)), *generate(llm, PROMPTS[:1], greedy(8))]


@pytest.mark.version_sensitive
@pytest.mark.parametrize(
    ("name", "stack", "ops"),
    [
        (
            "qwen3",
            NEW_CANN,
            {*FUSED, "npu_rms_norm", "npu_add_rms_norm", "npu_mrope", "npu_swiglu"},
        ),
        ("qwen3", OLD_CANN, ATB),
        ("qwen3-moe", {}, FUSED | EXPERTS),
        ("qwen3-next", {}, FUSED | EXPERTS),
        ("deepseek-v3", {}, FUSED | EXPERTS),
    ],
)
def test_float16_gives_transformers_tokens(name, stack, ops, plugin_warnings):
    # Rounding would send one of its tokens to another expert. test_graphs.py has it in float32.
    all_chosen = {"num_experts": 3, "num_experts_per_tok": 3}  # the fused router needs three
    model = chip_model(name, **all_chosen if name == "qwen3-next" else {})
    with tiny_engine(model, stack) as (llm, calls):
        outputs = run(llm)
        assert runner_of(llm).calls.replayer.replays
        assert set(calls) >= ops
    assert_matches_transformers(model, outputs, tolerance=0.02)
    assert all("gated delta rule" in text for text in plugin_warnings if "On Ascend" in text)


# These need bfloat16. Every token chooses all experts, so that rounding cannot reroute it.
@pytest.mark.parametrize(
    ("name", "changes", "ops"),
    [
        ("glm4", {}, {"npu_mrope"}),  # its RoPE is interleaved
        ("gemma3", {}, {*FUSED, "npu_gemma_rms_norm"}),
        (
            "qwen3-next",
            {"num_experts": 3},
            {"npu_chunk_gated_delta_rule", "npu_recurrent_gated_delta_rule"},
        ),
        (
            "gpt-oss",
            {"num_local_experts": 3},
            {"npu_fused_infer_attention_score_v2", "npu_clipped_swiglu"},
        ),
    ],
)
def test_bfloat16_stays_near_transformers(name, changes, ops, plugin_warnings):
    model = chip_model(name, num_experts_per_tok=3, **changes)
    with tiny_engine(model, {"float32_state": True}, dtype="bfloat16") as (llm, calls):
        outputs = run(llm)
        assert set(calls) >= ops
    assert_matches_transformers(model, outputs, tolerance=0.15)
    assert not any("On Ascend" in text for text in plugin_warnings)


@pytest.mark.parametrize("stack", [OLD_CANN, NEW_CANN], ids=["8.2", "8.3"])
def test_eagle3(stack):
    checkpoint = drafters.tiny_eagle3(head_dim=128)
    settings = {
        "speculative_config": {"num_speculative_tokens": 3, **checkpoint.speculation},
        "additional_config": {"adaptive_drafting": False},
    }
    with tiny_engine(checkpoint.folder, stack, **settings) as (llm, _):
        outputs = run(llm)
        assert counter(llm, "spec_decode_num_accepted_tokens") > 0
    assert_matches_transformers(checkpoint.folder, outputs, tolerance=0.1)


def test_vllm_serve_answers_with_a_real_model(tmp_path):
    from transformers import AutoTokenizer

    prompt = AutoTokenizer.from_pretrained(downloaded(SMOLLM))("The capital of France is").input_ids
    flags = "--max-model-len=256", "--max-num-seqs=4", "--max-num-batched-tokens=64"
    with serve(SMOLLM, *flags, "--gpu-memory-utilization=0.4", log=tmp_path / "log") as server:
        tokens, _ = complete(server, prompt, max_tokens=4)
    assert tokens == true_logits(SMOLLM, prompt + tokens)[len(prompt) - 1 : -1].argmax(1).tolist()
    assert "Serving on the npu device" in server.log.read_text()
