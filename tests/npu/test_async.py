"""Async scheduling. On the pretend CANN, a download holds nonsense until it is waited for."""

import re

import pytest
from vllm import SamplingParams

from tests.npu.models import chip_model
from tests.npu.pretend_cann import runtime
from tests.npu.serving import tiny_engine
from tests.support.async_steps import GRAMMAR, PLAIN, SPECIAL, is_async, late_and_preempted
from tests.support.engine import counter, generate, greedy, runner_of
from tests.support.hub import SMOLLM, downloaded
from tests.support.truth import assert_matches_transformers, random_prompts

pytestmark = pytest.mark.version_sensitive


@pytest.mark.parametrize("name", ["qwen3", "qwen3-next"])
def test_it_is_the_default_and_changes_no_answer(name):
    answers = []
    for flag in (None, False):
        with tiny_engine(chip_model(name), dtype="float32", async_scheduling=flag) as (llm, _):
            assert is_async(llm) == (flag is None)
            answers.append(late_and_preempted(llm, PLAIN + SPECIAL))
    assert answers[0] == answers[1]
    assert answers[0]["3"][1] == "stop"


def test_a_pass_is_queued_before_the_host_waits_for_the_last_ones_tokens():
    with tiny_engine(chip_model("qwen3"), enforce_eager=True) as (llm, _):
        runner, waits_at_pass = runner_of(llm), []
        runner.model.register_forward_hook(lambda *_: waits_at_pass.append(runtime.totals()[1]))
        generate(llm, [[5, 6, 7]], greedy(5, logprobs=None))
    assert [waits - waits_at_pass[0] for waits in waits_at_pass] == [0, 0, 1, 2, 3]


def test_a_full_cache_preempts_requests_whose_tokens_are_in_flight():
    model, limits = chip_model("qwen3"), {"num_gpu_blocks_override": 4, "max_model_len": 256}
    with tiny_engine(model, dtype="float32", **limits) as (llm, _):
        outputs = generate(llm, random_prompts(120, 122, 124), greedy(16))
        assert counter(llm, "num_preemptions") > 0
    assert_matches_transformers(model, outputs)


def test_a_grammar_sees_each_token_before_the_next_is_sampled():
    model, text = chip_model("qwen3", vocab_size=49152), {"tokenizer": downloaded(SMOLLM)}
    with tiny_engine(model, skip_tokenizer_init=False, **text) as (llm, _):
        outputs = generate(
            llm, ["One", "Two"], [SamplingParams(max_tokens=20, **GRAMMAR), greedy()]
        )
    assert re.fullmatch("(ab|cd){6}", outputs[0].outputs[0].text)


def test_speculation_turns_it_off():
    ngram = {"method": "ngram", "num_speculative_tokens": 2}
    with tiny_engine(chip_model("qwen3"), speculative_config=ngram, async_scheduling=None) as (
        llm,
        _,
    ):
        assert not is_async(llm)
