"""Whole engines on the vendor's schemas, against the reference device."""

from functools import cache

import pytest

from tests.npu.serving import LENIENT_CANN, NEW_CANN, OLD_CANN, ascend, reference
from tests.support import drafters
from tests.support.engine import (
    assert_same,
    counter,
    engine,
    generate,
    generate_staggered,
    greedy,
    runner_of,
)
from tests.support.hub import SMOLLM, downloaded
from tests.support.tiny_models import tiny_model
from tests.support.truth import random_prompts

FUSED = {"npu_fused_infer_attention_score", "npu_scatter_pa_kv_cache"}
ATB = {
    "_npu_flash_attention",
    "_npu_paged_attention",
    "_npu_paged_attention_splitfuse",
    "_npu_reshape_and_cache",
}

PROMPTS = random_prompts(150, 5, 77, 1)
TINY = {"skip_tokenizer_init": True, "max_model_len": 384, "max_num_batched_tokens": 56}
SIDES = pytest.mark.parametrize(
    ("stack", "ops"), [(OLD_CANN, ATB), (NEW_CANN, FUSED)], ids=["8.2", "8.3"]
)


def serve(llm, prompts):
    """Prefills in chunks beside decodes, and then the first prompt on its cached prefix."""
    return [*generate_staggered(llm, prompts, greedy(8)), *generate(llm, prompts[:1], greedy(8))]


@cache
def expected(model, dtype):
    with reference(), engine(model, dtype=dtype, **TINY) as llm:
        return serve(llm, prompts_for(model))


def prompts_for(model):
    if model != SMOLLM:
        return PROMPTS
    from transformers import AutoTokenizer

    texts = ["It was a cold morning, and the harbour was empty. " * 6, "The capital of France is"]
    return AutoTokenizer.from_pretrained(downloaded(model))(texts).input_ids


# Only a lenient CANN fuses SmolLM2's heads of 64.
@pytest.mark.parametrize(
    ("stack", "ops"), [(OLD_CANN, ATB), (LENIENT_CANN, FUSED)], ids=["8.2", "9.0"]
)
def test_smollm(stack, ops, plugin_warnings):
    wanted = expected(SMOLLM, "float16")
    with ascend(**stack) as (device, runtime), engine(SMOLLM, dtype="float16", **TINY) as llm:
        assert runner_of(llm).device is device
        assert device.step_bytes > 0
        runtime.kernels.calls.clear()
        assert_same(serve(llm, prompts_for(SMOLLM)), wanted, tolerance=0.05)
    layers = {"npu_rms_norm", "npu_add_rms_norm", "npu_mrope", "npu_swiglu"}
    assert set(runtime.kernels.calls) == ops | layers
    assert not any("plain torch" in message for message in plugin_warnings)


@SIDES
def test_a_gated_delta_hybrid(stack, ops):
    """The vendor's delta rule takes only bfloat16, where a random model's tokens nearly tie."""
    model = tiny_model("qwen3-next", head_dim=128, num_experts=2, initializer_range=0.1)
    wanted = expected(model, "bfloat16")
    with ascend(**stack) as (_, runtime), engine(model, dtype="bfloat16", **TINY) as llm:
        runtime.kernels.calls.clear()
        outputs = serve(llm, PROMPTS)
    assert_same(outputs, wanted, tolerance=0.1)
    assert outputs[-1].num_cached_tokens > 0
    assert set(runtime.kernels.calls) >= {*ops, "npu_recurrent_gated_delta_rule"}


@SIDES
def test_eagle3(stack, ops):
    checkpoint = drafters.tiny_eagle3(head_dim=128)
    wanted = expected(checkpoint.folder, "float16")
    speculation = {
        "speculative_config": {"num_speculative_tokens": 3, **checkpoint.speculation},
        "additional_config": {"adaptive_drafting": False},
    }
    with (
        ascend(**stack) as (_, runtime),
        engine(checkpoint.folder, dtype="float16", **TINY, **speculation) as llm,
    ):
        runtime.kernels.calls.clear()
        assert_same(serve(llm, PROMPTS), wanted, tolerance=0.1)
        assert counter(llm, "spec_decode_num_accepted_tokens") > 0
    assert set(runtime.kernels.calls) >= ops
