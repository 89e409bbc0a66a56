"""Drafts never change an answer. A scripted drafter reaches every case of acceptance."""

import re
from types import SimpleNamespace

import pytest
from vllm.sampling_params import StructuredOutputsParams

from backend_plugin.compat.probes import has_symbol
from backend_plugin.host.cache.planner import HAS_LAYER_CONFIGS
from tests.support.engine import (
    assert_same,
    counter,
    engine,
    generate,
    generate_staggered,
    greedy,
    runner_of,
)
from tests.support.hub import SMOLLM
from tests.support.scenarios import PROMPTS, press, small_engine, speculating_engine
from tests.support.scripted import NGRAM, Scripted, sampled
from tests.support.tiny_models import tiny_model
from tests.support.truth import assert_matches_transformers

pytestmark = pytest.mark.version_sensitive


@pytest.mark.parametrize("name", ["gemma3", "qwen3.5", "granite-hybrid"])
def test_any_pattern_of_acceptance_gives_the_same_answer(name):
    model = tiny_model(name)
    with small_engine(model) as llm:
        plain = [generate(llm, PROMPTS, params) for params in (greedy(40), sampled())]
    with speculating_engine(model, NGRAM) as llm:
        speculator = runner_of(llm).speculator
        speculator.proposer = script = Scripted(plain[1])
        assert_same(generate(llm, PROMPTS, sampled()), plain[1])
        assert counter(llm, "spec_decode_num_accepted_tokens") == script.right > 80
        assert counter(llm, "spec_decode_num_draft_tokens") >= script.offered

        assert llm.reset_prefix_cache()
        speculator.proposer = Scripted(plain[0])
        assert_same(press(llm, greedy(40)), plain[0] * 3)

        # A second turn starts from states that were saved in the middle of a verification.
        speculator.proposer.propose = lambda forward, *_: [[] for _ in forward.batch]
        turns = [[*out.prompt_token_ids, *out.outputs[0].token_ids, 7] for out in plain[0]]
        assert_matches_transformers(model, generate(llm, turns))


def test_a_state_saved_during_verification_is_the_one_at_the_block_boundary():
    model = tiny_model("qwen3.5")
    prompts = [PROMPTS[0][start : start + 6 + start] for start in range(6)]
    with small_engine(model) as llm:
        plain = generate(llm, prompts, greedy(40))
    with speculating_engine(model, NGRAM, prefix_cache_retention_interval=None) as llm:
        runner_of(llm).speculator.proposer = script = Scripted(plain)
        generate(llm, prompts, greedy(40))
        script.propose = lambda forward, *_: [[] for _ in forward.batch]
        turns = [[*out.prompt_token_ids, *out.outputs[0].token_ids][:36] for out in plain]
        outputs = generate(llm, turns)
    # Older schedulers free a state before they index it, where a step ends past its boundary.
    assert [out.num_cached_tokens for out in outputs].count(32) >= (6 if HAS_LAYER_CONFIGS else 3)
    assert_matches_transformers(model, outputs)


def test_ngram_keeps_stops_grammars_and_logprobs():
    prompt = "red green blue 123, " * 8 + "red"
    pattern = r" green blue 12[4-9], red green"
    grammar = StructuredOutputsParams(regex=pattern)
    params = [greedy(16), greedy(16, stop=["blue"]), greedy(16, structured_outputs=grammar)]
    params[2].ignore_eos = False
    speculation = {**NGRAM, "num_speculative_tokens": 4}
    with engine(
        SMOLLM, speculative_config=speculation, additional_config={"adaptive_drafting": False}
    ) as llm:
        free, stopped, constrained = generate(llm, [prompt] * 3, params)
        assert counter(llm, "spec_decode_num_accepted_tokens") >= 8
    assert_matches_transformers(SMOLLM, [free])
    assert stopped.outputs[0].text == " green "
    assert re.fullmatch(pattern, constrained.outputs[0].text)


@pytest.mark.version_sensitive
def test_each_request_keeps_its_own_grammar_when_it_has_fewer_drafts_than_the_most():
    patterns = [r"[a-z ]{12}", r"[0-9]{6}", r"[A-Z]{8}"]
    grammars = [StructuredOutputsParams(regex=pattern) for pattern in patterns]
    params = [greedy(16, structured_outputs=grammar, ignore_eos=False) for grammar in grammars]
    with engine(SMOLLM, speculative_config={**NGRAM, "num_speculative_tokens": 4}) as llm:
        outputs = generate(llm, ["red green blue, " * 4] * 3, params)
    for pattern, output in zip(patterns, outputs, strict=True):
        assert re.fullmatch(pattern, output.outputs[0].text)


@pytest.mark.parametrize("name", ["llama", "qwen3.5"])
def test_placeholder_drafts_are_always_rejected(name):
    model = tiny_model(name)
    with speculating_engine(model, NGRAM) as llm:
        # Token 0 is what a placeholder would run as, if it were run.
        params = greedy(20, allowed_token_ids=[0])
        runner_of(llm).speculator.proposer = SimpleNamespace(
            propose=lambda forward, result, counts: [[-1] * count for count in counts]
        )
        assert list(generate(llm, PROMPTS[:1], params)[0].outputs[0].token_ids) == [0] * 20
        assert_matches_transformers(model, generate(llm, PROMPTS, greedy(20)))
        assert counter(llm, "spec_decode_num_accepted_tokens") == 0
        if has_symbol("vllm.v1.outputs:ModelRunnerOutput.num_drafted_tokens_per_req"):
            assert counter(llm, "spec_decode_num_draft_tokens") == 0


def test_a_streaming_session_goes_on_from_the_state_of_its_accepted_drafts():
    first_input, second_input = PROMPTS[0][:18], PROMPTS[2][:3]
    with speculating_engine(tiny_model("qwen3.5"), NGRAM) as llm:
        (first,) = generate(llm, [first_input], greedy(9))
        # A session drops the last token of each answer.
        history = [*first_input, *first.outputs[0].token_ids[:-1], *second_input]
        plain = [first, *generate(llm, [history], greedy(9))]
        assert llm.reset_prefix_cache()
        runner_of(llm).speculator.proposer = Scripted(plain, script=[(3, 3)])

        front = llm.llm_engine
        for chunk, expected in zip((first_input, second_input), plain, strict=True):
            request = front.input_processor.process_inputs(
                "session", {"prompt_token_ids": chunk}, greedy(9), ("generate",), resumable=True
            )
            request.external_req_id = "session"
            front.engine_core.add_request(request)
            steps = [front.engine_core.get_output().outputs for _ in range(12)]
            tokens = [token for outputs in steps for out in outputs for token in out.new_token_ids]
            assert tokens == list(expected.outputs[0].token_ids)
        front.engine_core.abort_requests(["session"])


def test_a_hybrid_that_runs_out_of_blocks_while_it_verifies():
    model, shared = tiny_model("qwen3.5"), PROMPTS[0]
    prompts = [[*shared[:length], length] for length in (32, 33, 46, 47, 16, 64, 20, 48)]
    with small_engine(model) as llm:
        plain = generate(llm, prompts, greedy(30))
    with speculating_engine(model, NGRAM, num_gpu_blocks_override=36) as llm:
        runner_of(llm).speculator.proposer = Scripted(plain)
        assert_same(generate_staggered(llm, prompts, greedy(30)), plain)
        assert counter(llm, "num_preemptions") > 0
