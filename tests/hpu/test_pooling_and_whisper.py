"""Pooling models and Whisper on the padded runner."""

import pytest
import torch
from torch._dynamo.utils import counters

from tests.hpu.graphs import assert_caches_stay_in_place, recording_graphs
from tests.hpu.shapes import DeviceOps
from tests.support.pooling import (
    assert_hidden_states_match,
    assert_pooled,
    encoder_engine,
    pool,
    pooling_engine,
    seeded,
    true_hidden,
    true_logits,
)
from tests.support.scenarios import PROMPTS
from tests.support.speech import (
    assert_transcribed_as_by_transformers,
    seeded_whisper,
    serve_late_and_preempted,
    whisper_engine,
)

FEW_BUCKETS = {"additional_config": {"bucket_growth": 1000}, "max_num_seqs": 4}


def test_an_encoder_with_windows_compiles_only_in_warm_up(calls):
    torch.compiler.reset()
    counters.clear()
    with encoder_engine("modernbert", **FEW_BUCKETS) as llm:
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_hidden_states_match(llm, "modernbert", PROMPTS)
        assert calls["compile"] > 0
    assert not counters["graph_break"]


def test_an_embedder_meets_no_new_shape_at_another_length(lazy):
    watch = DeviceOps()
    with encoder_engine("bert", task="embed", **FEW_BUCKETS) as llm, watch:
        pool(llm, [PROMPTS[0][:20], PROMPTS[0][:1]], "embed")
        seen = set(watch.seen)
        vectors = pool(llm, PROMPTS, "embed")
        assert watch.seen - seen == set()
    assert_pooled(vectors, [true_hidden("bert", prompt)[0] for prompt in PROMPTS])


def test_a_classifier_meets_no_new_shape(lazy, watch):
    name = "xlm-roberta-classifier"
    with encoder_engine(name, task="classify", **FEW_BUCKETS) as llm, watch:
        warmed = set(watch.seen)
        logits = pool(llm, PROMPTS, "classify")
        assert watch.seen - warmed == set()
    assert_pooled(logits, [true_logits(name, prompt) for prompt in PROMPTS])


def test_nor_does_an_output_for_each_token(lazy, watch):
    with encoder_engine("bert", **FEW_BUCKETS) as llm, watch:
        warmed = set(watch.seen)
        pool(llm, PROMPTS, "token_embed")
        assert watch.seen - warmed == set()


@pytest.mark.exhaustive
def test_a_decoder_embeds_in_chunks(lazy):
    with pooling_engine(seeded("qwen3")[1], convert="embed", **FEW_BUCKETS) as llm:
        vectors = pool(llm, PROMPTS, "embed")
    assert_pooled(vectors, [true_hidden("qwen3", prompt)[-1] for prompt in PROMPTS])


def test_whisper_compiles_only_in_warm_up():
    settings = {**FEW_BUCKETS, "max_num_batched_tokens": 256}
    with recording_graphs() as graphs, whisper_engine(**settings) as llm:
        assert_caches_stay_in_place(llm, graphs)
        with torch.compiler.set_stance("fail_on_recompile"):
            clips, outputs = serve_late_and_preempted(llm)
    assert_transcribed_as_by_transformers(seeded_whisper(), clips, outputs)
