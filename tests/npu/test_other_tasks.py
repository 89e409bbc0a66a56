"""Pooling, Whisper and LoRA adapters on the chip, against transformers and peft."""

import torch

from tests.npu.serving import ascend, tiny_engine
from tests.support.adapters import answer, assert_follow, named, three_adapters
from tests.support.engine import greedy, runner_of
from tests.support.pooling import encoder_engine, pool, true_hidden
from tests.support.scenarios import PROMPTS
from tests.support.speech import (
    assert_transcribed_as_by_transformers,
    seeded_whisper,
    serve_late_and_preempted,
    whisper_engine,
)
from tests.support.tiny_models import tiny_model


def test_an_encoder_with_windows():
    with ascend() as (device, _), encoder_engine("modernbert", block_size=128) as llm:
        assert runner_of(llm).device is device
        hidden = pool(llm, PROMPTS, "token_embed")
    expected = [true_hidden("modernbert", prompt) for prompt in PROMPTS]
    torch.testing.assert_close(hidden, expected, rtol=1e-3, atol=1e-3)


def test_whispers_cross_attention_runs_on_the_fused_op():
    with ascend() as (_, kernels), whisper_engine(dtype="float16") as llm:
        (calls := kernels.calls).clear()
        clips, outputs = serve_late_and_preempted(llm)
    assert "npu_fused_infer_attention_score" in calls
    assert_transcribed_as_by_transformers(seeded_whisper(), clips, outputs, tolerance=0.1)


def test_adapters_and_the_base_model_share_a_batch():
    model = tiny_model("llama")
    folders = three_adapters(model)
    settings = {"enable_lora": True, "max_loras": 2, "dtype": "float32"}
    with tiny_engine(model, **settings) as (llm, _):
        outputs = answer(llm, PROMPTS[:4], [*map(named, folders), None], greedy(6))
    assert_follow([*folders, model], outputs)
