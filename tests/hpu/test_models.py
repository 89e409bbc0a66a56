"""Whole engines, against transformers: the truth that the reference device is held to."""

import math

import pytest
import torch

from backend_plugin.core.errors import UnsupportedError
from tests.support import drafters
from tests.support.engine import (
    counter,
    engine,
    generate,
    generate_staggered,
    greedy,
    runner_of,
    scheduler_of,
)
from tests.support.hub import SMOLLM
from tests.support.lightning import tiny_ling
from tests.support.scenarios import PROMPTS, press, record_drafts, small_engine
from tests.support.tiny_models import tiny_model
from tests.support.truth import assert_matches_transformers

FEW_BUCKETS = {"bucket_growth": 4}


def fill_cache_with_nan(llm):
    with torch.inference_mode():
        for tensor in runner_of(llm).cache.tensors:
            tensor.fill_(math.nan)


def test_smollm_under_chunked_prefill(lazy, calls):
    prompts = ["The capital of France is", "It was a cold morning, and the harbour was empty. " * 2]
    limits = {"max_model_len": 64, "max_num_batched_tokens": 16, "max_num_seqs": 2}
    with engine(SMOLLM, additional_config={"bucket_growth": 1000}, **limits) as llm:
        assert llm.llm_engine.vllm_config.cache_config.block_size == 128
        outputs = generate(llm, prompts, greedy(6, prompt_logprobs=1))
    assert outputs[0].outputs[0].text.startswith(" Paris")
    assert all(len(out.prompt_logprobs) == len(out.prompt_token_ids) for out in outputs)
    assert_matches_transformers(SMOLLM, outputs)
    assert calls["hccl_group"] > 0
    assert calls["compile"] == 0


def test_a_gated_delta_hybrid_under_pressure(lazy):
    model = tiny_model("qwen3.5")
    with small_engine(model, additional_config=FEW_BUCKETS) as llm:
        tensors = runner_of(llm).cache.tensors
        assert len({x.untyped_storage().data_ptr() for x in tensors}) == len(tensors) == 4
        fill_cache_with_nan(llm)
        assert_matches_transformers(model, press(llm, greedy(14)))


@pytest.mark.parametrize(
    "build",
    [
        drafters.tiny_eagle3,
        drafters.tiny_qwen_mtp,  # recurrent states roll back
        pytest.param(
            drafters.tiny_step, marks=pytest.mark.exhaustive
        ),  # three modules, with windows
        drafters.tiny_draft_model,
    ],
)
def test_drafts_equal_a_plain_rendering(lazy, build):
    checkpoint = build()
    with small_engine(
        checkpoint.folder,
        speculative_config={"num_speculative_tokens": 3, **checkpoint.speculation},
        additional_config={**FEW_BUCKETS, "adaptive_drafting": False},
    ) as llm:
        fill_cache_with_nan(llm)
        records = record_drafts(llm, pauses=range(6, 13))
        outputs = generate_staggered(llm, PROMPTS[:4], greedy(18))
        if build is drafters.tiny_eagle3:
            assert counter(llm, "spec_decode_num_accepted_tokens") > 0
    assert_matches_transformers(checkpoint.folder, outputs)
    assert max(len(drafts) for _, drafts in records) == 3
    for known, drafts in records[::5]:
        for index, token in enumerate(drafts):
            logits = checkpoint.next_logits(known, drafts[:index])
            assert logits.max() - logits[token] < 1e-3, (len(known), index)


@pytest.mark.parametrize("name", ["granite-hybrid", "deepseek-v3", "gpt-oss", "lfm2-moe", "ling"])
def test_mamba2_latent_attention_sinks_and_experts(name):
    model = tiny_ling() if name == "ling" else tiny_model(name)
    with small_engine(model, additional_config=FEW_BUCKETS, enforce_eager=True) as llm:
        fill_cache_with_nan(llm)
        assert_matches_transformers(model, generate_staggered(llm, PROMPTS[:3], greedy(6)))


@pytest.mark.parametrize("name", ["qwen3", "qwen3-moe", "gemma3", "qwen3-next"])
def test_popular_families(calls, name):
    model = tiny_model(name)
    with small_engine(model, additional_config={"bucket_growth": 8}, enforce_eager=True) as llm:
        fill_cache_with_nan(llm)
        calls.clear()
        assert_matches_transformers(model, generate_staggered(llm, PROMPTS[:3], greedy(6)))
    assert (calls["mixture_of_experts"] > 0) == (name in ("qwen3-moe", "qwen3-next"))


@pytest.mark.parametrize("name", ["llama", "deepseek-v3"])
def test_kv_transfer_sees_a_flat_cache_in_blocks(device, name):
    from backend_plugin.host.connector.rank_layout import describe_rank_cache

    settings = {"additional_config": {"bucket_growth": 1000}, "block_size": 32}
    with small_engine(tiny_model(name), enforce_eager=True, **settings) as llm:
        runner, config = runner_of(llm), scheduler_of(llm).kv_cache_config
        described = describe_rank_cache(runner.config, config, runner.models, device)
        for layer in described.layers.values():
            for tiles in layer.views:
                tiles[3, 1] = 7
        for tensor in runner.cache.tensors:
            written = (tensor == 7).flatten(2).all(2).nonzero().tolist()
            assert written == [[3, slot] for slot in range(16, 32)]


@pytest.mark.parametrize(
    ("name", "subject"),
    [
        ("glm-dsa", "sparse attention"),
        ("kimi-linear", "Kimi's delta rule"),
        ("llama4", "chunked local attention"),
        ("longcat", "zero experts"),
        ("olmo-hybrid", "linear_allow_neg_eigval"),
    ],
)
def test_families_that_are_refused(name, subject):
    with (
        pytest.raises(UnsupportedError, match=f"{subject} on the hpu device"),
        small_engine(tiny_model(name)),
    ):
        pass


def test_five_requests_padded_to_eight_leave_every_other_state_alone(lazy):
    """Padding rows once overwrote a live request's state in Intel's plugin."""
    model = tiny_model("qwen3.5")
    settings = {"max_num_seqs": 8, "additional_config": {"bucket_growth": 8}}
    with small_engine(model, **settings) as llm:
        runner, checked = runner_of(llm), []
        run, embedded = runner.run_model, []
        runner.model.model.embed_tokens.register_forward_hook(
            lambda layer, args, out: embedded.append(len(out))
        )

        def compared(batch, plan):
            before = [tensor.clone() for tensor in runner.cache.tensors]
            out = run(batch, plan)
            written = {0}
            for group in plan.groups.values():
                recurrent = hasattr(group, "write_slots")
                blocks = group.write_slots if recurrent else group.slots // group.block_size
                written.update(blocks.tolist())
            for old, new in zip(before, runner.cache.tensors, strict=True):
                assert set((old != new).flatten(1).any(1).nonzero()[:, 0].tolist()) <= written
            checked.append((len(plan.token_ids), embedded[-1]))
            return out

        runner.run_model = compared
        outputs = generate(llm, [PROMPTS[0][start : start + 9] for start in range(5)], greedy(6))
    assert checked.count((5, 8)) == 5
    assert_matches_transformers(model, outputs)


def test_a_layer_is_reported_once_a_step_after_its_last_pass(lazy, calls):
    """The KV connector sends a layer's blocks, of all the step's requests, when it hears this."""
    with small_engine(
        tiny_model("llama"), additional_config=FEW_BUCKETS, async_scheduling=False
    ) as llm:
        heard = []
        for layer in runner_of(llm).model.model.layers:
            layer.self_attn.attn.impl.on_cached = lambda: heard.append(calls["mark_step"])
        calls.clear()
        generate(llm, [PROMPTS[0][:20], PROMPTS[2][:20]], greedy(1))
    # Two passes of two layers, with a mark_step after each layer.
    assert heard == [3, 4]
    assert calls["mark_step"] == 4
