"""Several ranks, each in a process of its own with torch_npu's real HCCL process group."""

import base64
import json
from types import SimpleNamespace

import pytest
import torch
import transformers as hf

from tests.npu.models import chip_model
from tests.npu.serving import OLD_CANN, TINY
from tests.support import drafters, split
from tests.support.eight_bit_checkpoints import modelslim
from tests.support.engine import counter, engine, generate, generate_staggered, greedy
from tests.support.hub import SMOLVLM, downloaded
from tests.support.lab import laboratory
from tests.support.ranks import on_ranks, ranks, use_proposer
from tests.support.scripted import Scripted
from tests.support.server import BIN
from tests.support.tiny_models import COMMON, model_folder, roughen
from tests.support.truth import assert_matches_transformers, random_prompts
from tests.support.vision import disc, png_bytes, true_vision_logprobs

PROMPTS = random_prompts(150, 5, 77)
IMAGE_TOKENS = 144  # more than a block
VLLM = str(BIN / "vllm")


@pytest.fixture(autouse=True)
def _workers_run_our_functions(monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_INSECURE_SERIALIZATION", "1")


def facts(runner):
    from tests.npu.pretend_cann.kernels import KERNELS

    replays = len(runner.calls.replayer.replays) if runner.calls.replayer else 0
    return str(runner.device.torch_device), set(KERNELS.calls), replays


def speculating(checkpoint, **fields):
    return {
        "speculative_config": {"num_speculative_tokens": 2, **checkpoint.speculation, **fields},
        "additional_config": {"adaptive_drafting": False},
    }


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("stack", "op"),
    [(OLD_CANN, "_npu_paged_attention_splitfuse"), ({}, "npu_fused_infer_attention_score")],
    ids=["full mask", "compressed mask"],
)
def test_eagle3_with_the_target_on_four_ranks_and_the_head_on_one(stack, op, monkeypatch):
    monkeypatch.setenv("PRETEND_CANN", json.dumps(stack))
    checkpoint = drafters.tiny_eagle3(head_dim=128)
    settings = {**TINY, **ranks(tensor=4), **speculating(checkpoint, draft_tensor_parallel_size=1)}
    with engine(checkpoint.folder, dtype="float16", **settings) as llm:
        outputs = generate_staggered(llm, PROMPTS, greedy(10))
        assert counter(llm, "spec_decode_num_accepted_tokens") > 0
        found = on_ranks(llm, facts)
    assert [device for device, _, _ in found] == [f"npu:{rank}" for rank in range(4)]
    assert all(op in calls and replays for _, calls, replays in found)
    assert_matches_transformers(checkpoint.folder, outputs, tolerance=0.1)


def test_a_gated_delta_hybrid_with_mtp_and_prefix_caching_on_two_stages():
    checkpoint = drafters.tiny_qwen_mtp()
    settings = {**TINY, **ranks(pipeline=2), **speculating(checkpoint)}
    with engine(checkpoint.folder, enable_prefix_caching=True, **settings) as llm:
        outputs = generate_staggered(llm, PROMPTS, greedy(10))
        assert counter(llm, "spec_decode_num_draft_tokens") > 0
        # A random head is never right. With right drafts too, every state slot comes into use.
        on_ranks(llm, use_proposer, Scripted(outputs))
        outputs += generate(llm, PROMPTS[:1], greedy(10))
        assert counter(llm, "spec_decode_num_accepted_tokens") > 0
        assert [device for device, _, _ in on_ranks(llm, facts)] == ["npu:0", "npu:1"]
    assert outputs[-1].num_cached_tokens >= 128
    assert_matches_transformers(checkpoint.folder, outputs)


@pytest.mark.parametrize(
    "quantize", [False, pytest.param(True, marks=pytest.mark.exhaustive)], ids=["floats", "w8a16"]
)
def test_expert_parallelism_with_unequal_shares_under_async_scheduling(quantize):
    model = truth = chip_model("qwen3-moe", num_experts=7, moe_intermediate_size=64)
    if quantize:
        model, truth = map(str, modelslim(model, "W8A16"))
    settings = {**TINY, **ranks(tensor=2), "enable_expert_parallel": True}
    with engine(model, dtype="float16" if quantize else "float32", **settings) as llm:
        outputs = generate_staggered(llm, PROMPTS, greedy(10))
        assert llm.llm_engine.vllm_config.scheduler_config.async_scheduling
        assert all(replays for _, _, replays in on_ranks(llm, facts))
        shares = on_ranks(
            llm,
            lambda runner: runner.model.model.layers[0].mlp.experts.moe_config.num_local_experts,
        )
    assert shares == [4, 3]
    assert_matches_transformers(truth, outputs, tolerance=0.02 if quantize else 1e-3)


def tiny_smolvlm():
    """Unlike most vision models, it needs no torchvision, which this environment lacks."""
    folder = model_folder("idefics3")
    tokenizer = hf.AutoTokenizer.from_pretrained(downloaded(SMOLVLM))
    edge = {"longest_edge": 192}
    hf.Idefics3Processor(
        hf.Idefics3ImageProcessorPil(size=edge, max_image_size=edge, do_image_splitting=False),
        tokenizer,
        image_seq_len=IMAGE_TOKENS,
        chat_template=(
            "{% for m in messages %}{% for part in m.content %}"
            "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}{% endfor %}"
        ),
    ).save_pretrained(folder)
    vision = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    config = hf.Idefics3Config(
        vision_config={**vision, "num_attention_heads": 2, "image_size": 192, "patch_size": 8},
        text_config={
            **COMMON,
            "model_type": "llama",
            "vocab_size": len(tokenizer),
            "head_dim": 128,
        },
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        scale_factor=2,
        pad_token_id=0,
    )
    torch.manual_seed(0)
    roughen(hf.Idefics3ForConditionalGeneration(config)).save_pretrained(folder)
    return str(folder)


def ask_split_servers(model, prefill_ranks, decode_ranks, images):
    flags = "--dtype=float16", "--max-num-batched-tokens=160", f"--kv-cache-memory-bytes={2**26}"
    with split.cluster() as cluster:
        prefiller = cluster.prefiller(
            model, *flags, f"--tensor-parallel-size={prefill_ranks}", program=VLLM
        )
        decoder = cluster.decoder(
            model, *flags, f"--tensor-parallel-size={decode_ranks}", program=VLLM
        )
        proxy, answers = cluster.proxy(prefiller, decoder), []
        for image in images:
            url = f"data:image/png;base64,{base64.b64encode(png_bytes(image)).decode()}"
            content = [
                {"type": "image_url", "image_url": {"url": url}},
                {"type": "text", "text": "Hi"},
            ]
            body = {"messages": [{"role": "user", "content": content}], "logprobs": True}
            answers.append(split.post(proxy, body, "chat/completions").raise_for_status().json())
        assert "Serving on the npu device" in decoder.log.read_text()
        return answers, decoder.metric("external_prefix_cache_hits_total")


@pytest.mark.exhaustive
@pytest.mark.parametrize(("prefill_ranks", "decode_ranks"), [(2, 1), (1, 2)])
def test_images_in_split_serving_with_unequal_ranks(prefill_ranks, decode_ranks):
    model, images = tiny_smolvlm(), [disc("red"), disc("blue")]
    with laboratory() as lab:
        answers, transferred = lab(ask_split_servers, model, prefill_ranks, decode_ranks, images)
    assert transferred >= 2 * IMAGE_TOKENS
    outputs = [
        SimpleNamespace(
            prompt_token_ids=answer["prompt_token_ids"],
            outputs=[SimpleNamespace(token_ids=answer["choices"][0]["token_ids"])],
        )
        for answer in answers
    ]
    truths = true_vision_logprobs(model, [("<image>Hi", [image]) for image in images], outputs)
    for answer, truth in zip(answers, truths, strict=True):
        (choice,) = answer["choices"]
        assert choice["token_ids"] == truth.argmax(1).tolist()
        scores = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        assert scores == pytest.approx(truth.amax(1).tolist(), abs=0.05)
    assert answers[0]["choices"][0]["logprobs"] != answers[1]["choices"][0]["logprobs"]
