"""Sampling on the card, and async scheduling."""

import re

import pytest
from vllm import SamplingParams

from backend_plugin.devices.reference.sampling import SamplingOps
from backend_plugin.runner import padded_head
from tests.support.async_steps import GRAMMAR, PLAIN, SPECIAL, is_async, late_and_preempted
from tests.support.engine import generate
from tests.support.hub import SMOLLM, downloaded
from tests.support.scenarios import small_engine
from tests.support.tiny_models import tiny_model

SMALL = {"additional_config": {"bucket_growth": 3}, "max_num_seqs": 8, "max_model_len": 128}


@pytest.mark.parametrize("settings", [PLAIN, PLAIN + SPECIAL], ids=["plain", "special"])
def test_the_card_gives_the_tokens_that_the_host_would(lazy, watch, monkeypatch, settings):
    model, on_host = tiny_model("llama"), []
    with small_engine(model, **SMALL) as llm, watch, monkeypatch.context() as patch:
        assert is_async(llm)
        choose, warmed = SamplingOps.choose_tokens, set(watch.seen)
        patch.setattr(SamplingOps, "choose_tokens", lambda *x: on_host.append(1) or choose(*x))
        answers = late_and_preempted(llm, settings)
        assert watch.seen - warmed == set()
    assert bool(on_host) == (settings != PLAIN)
    monkeypatch.setattr(padded_head, "_fits_device", lambda row: False)
    with small_engine(model, async_scheduling=False, **SMALL) as llm:
        assert late_and_preempted(llm, settings) == answers


def test_a_grammar_is_applied_on_the_card(lazy, watch):
    model = tiny_model("llama", vocab_size=49152)
    text = {"tokenizer": downloaded(SMOLLM), "skip_tokenizer_init": False}
    with small_engine(model, **SMALL, **text) as llm, watch:
        warmed = set(watch.seen)
        (output,) = generate(llm, ["One"], SamplingParams(max_tokens=20, **GRAMMAR))
        assert watch.seen - warmed == set()
    assert re.fullmatch("(ab|cd){6}", output.outputs[0].text)
