"""Thinking budgets, logits processors, prompt scores and prompt embeddings, in one engine."""

import math
import re

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import StructuredOutputsParams

from backend_plugin.compat.versions import VLLM, is_open
from tests.support import special_requests as special
from tests.support.engine import chosen_logprobs, counter, generate, greedy, runner_of
from tests.support.patches import forced
from tests.support.scripted import NGRAM
from tests.support.special_requests import END, FEW_TOKENS, START, cases, soft_prompt
from tests.support.truth import random_prompts, true_logprobs

PLAIN = 4  # the index of the case that asks for nothing special


@pytest.fixture(scope="module")
def llm():
    speculation = {"num_speculative_tokens": 3, **NGRAM}
    options = {"adaptive_drafting": False}
    with special.engine_for_everything(
        speculative_config=speculation, additional_config=options, max_num_seqs=6
    ) as running:
        yield running


@pytest.fixture
def drafter(llm, monkeypatch):
    scripted = special.scripted_drafter(cases())
    monkeypatch.setattr(runner_of(llm).speculator, "proposer", scripted)
    return scripted


def complete(llm, prompt, params):
    prompt = prompt if isinstance(prompt, dict) else {"prompt_token_ids": prompt}
    return llm.generate([prompt], params, use_tqdm=False)[0]


@pytest.mark.version_sensitive
def test_every_kind_matches_transformers_with_the_same_bits_in_any_batch(llm, drafter):
    accepted = counter(llm, "spec_decode_num_accepted_tokens")
    preempted, cached = special.check_under_pressure(llm, cases())
    assert counter(llm, "spec_decode_num_accepted_tokens") > accepted + 50
    assert cached[1].num_cached_tokens == 80  # embeddings are found in the prefix cache too
    assert llm.reset_prefix_cache()
    for case, *together in zip(cases(), preempted, cached, strict=True):
        (alone,) = special.run(llm, [case])
        for output in together:
            assert chosen_logprobs(output.outputs[0]) == chosen_logprobs(alone.outputs[0])
            if case.candidate_scores is not None:
                assert (output.prompt_token_id_logprobs == alone.prompt_token_id_logprobs).all()
    assert runner_of(llm).calls.checked > 0


def test_a_budget_acts_only_inside_reasoning(llm):
    prompts = [[30, 31], [30, START, 31, END, 32], [START, 30, END, START, 31]]
    free = generate(llm, prompts, greedy(8))
    outside, closed, reopened = (
        list(out.outputs[0].token_ids)
        for out in generate(llm, prompts, greedy(8, thinking_token_budget=2))
    )
    assert [outside, closed] == [list(out.outputs[0].token_ids) for out in free[:2]]
    forced_end = special.tokens_of(special.FORCED_END)
    assert reopened[: 1 + len(forced_end)] == [free[2].outputs[0].token_ids[0], *forced_end]


def test_a_grammar_begins_after_the_forced_end(llm):
    grammar = StructuredOutputsParams(regex=r"\d{3}")
    params = greedy(30, thinking_token_budget=4, structured_outputs=grammar, ignore_eos=False)
    answer = complete(llm, [30, START], params).outputs[0]
    forced_end = special.tokens_of(special.FORCED_END)
    assert list(answer.token_ids[4 : 4 + len(forced_end)]) == forced_end
    assert re.fullmatch(r"\d{3}", answer.text.partition("</think>")[2])


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("admission", "Faulty failed on this request: KeyError"),
        ("raise", "Faulty failed on this request: ZeroDivisionError"),
        ("none", "returned NoneType"),
        ("nan", "returned NaN"),
        ("ban all", "No token can come next"),
    ],
)
def test_a_faulty_processor_fails_only_its_request(llm, fault, reason):
    good = cases()[3]
    outputs = llm.generate(
        [good.prompt] * 3,
        [good.params, greedy(8, extra_args={"fault": fault}), good.params],
        use_tqdm=False,
    )
    failed = outputs.pop(1).outputs[0]
    assert failed.finish_reason == "error"
    assert reason in failed.stop_reason
    for output in outputs:
        good.check(output)


def test_an_error_over_a_rejected_draft_fails_nothing(llm, drafter):
    case = cases()[PLAIN]
    drafter._script = iter([(3, 1)] * special.LENGTH)
    case.check(complete(llm, case.prompt, greedy(special.LENGTH, extra_args={"fault": "drafts"})))
    drafter._script = iter([(3, 3)] * special.LENGTH)
    failed = complete(llm, case.prompt, greedy(special.LENGTH, extra_args={"fault": "drafts"}))
    assert "too many drafts" in failed.outputs[0].stop_reason


def test_a_processor_cannot_revive_what_the_grammar_forbids(llm):
    grammar = StructuredOutputsParams(regex=r"\d{4}")
    params = greedy(9, structured_outputs=grammar, ignore_eos=False, extra_args={"fault": "revive"})
    assert re.fullmatch(r"\d000", complete(llm, [START, END], params).outputs[0].text)


@pytest.mark.skipif(is_open(VLLM.before("0.34")), reason="vLLM has this from 0.34")
def test_scoring_from_a_start_reuses_the_prefix_before_it(llm):
    (prompt,) = random_prompts(100, seed=5)
    generate(llm, [prompt], greedy(1))
    params = greedy(1, prompt_logprobs=0, prompt_logprob_start=40, skip_reading_prefix_cache=False)
    output = complete(llm, prompt, params)
    truth = true_logprobs(special.thinking_model(), prompt)
    assert output.num_cached_tokens == 32
    assert output.prompt_logprobs[:41] == [None] * 41
    scores = [one[token].logprob for one, token in zip(output.prompt_logprobs[41:], prompt[41:])]  # noqa: B905
    assert scores == pytest.approx(truth[range(40, 99), prompt[41:]].tolist(), abs=1e-3)


@pytest.mark.version_sensitive
def test_prompt_scores_need_their_patch_wherever_that_applies(llm):
    case = cases()[0]
    with forced("prompt_scores_on_any_runner", False):
        if is_open(VLLM.before("0.34")):
            with pytest.raises(VLLMValidationError, match="requires the V2 model runner"):
                special.run(llm, [case])
        else:
            case.check(*special.run(llm, [case]))


def with_value(value):
    embeddings = soft_prompt(4).double()
    embeddings[2, 5] = value
    return embeddings


@pytest.mark.parametrize(
    ("prompt", "settings", "reason"),
    [
        ({"prompt_embeds": torch.zeros(4, 63)}, {}, r"shape \[4, 63\]"),
        ({"prompt_embeds": torch.zeros(4, 64, dtype=torch.int32)}, {}, "dtype torch.int32"),
        ({"prompt_embeds": with_value(math.nan)}, {}, "NaN or infinite"),
        ({"prompt_embeds": with_value(1e300)}, {}, "NaN or infinite"),
        ({"prompt_is_token_ids": [True] * 4}, {}, "without prompt_token_ids"),
        (
            {"prompt_token_ids": [5, 10**6, 5, 5], "prompt_is_token_ids": [True] * 4},
            {},
            "token id 1000000",
        ),
        ({}, {"prompt_logprobs": 1}, "prompt_logprobs"),
        ({}, {"extra_args": {"no_repeats": "two"}}, "no_repeats must be an integer"),
    ],
)
def test_a_bad_request_is_refused_with_its_reason(llm, prompt, settings, reason):
    with pytest.raises(VLLMValidationError, match=reason):
        complete(llm, {"prompt_embeds": soft_prompt(4), **prompt}, greedy(1, **settings))
    assert not llm.llm_engine.has_unfinished_requests()


def test_a_token_and_an_embedding_share_no_cached_block_with_their_patch(llm):
    """vLLM hashes the two prompts alike: it puts token 0 wherever there is an embedding."""

    def second_hits(seed):
        shared = {"prompt_embeds": soft_prompt(20, seed), "prompt_token_ids": [0] * 20}
        complete(llm, {**shared, "prompt_is_token_ids": [True] * 20}, greedy(1))
        second = complete(llm, {**shared, "prompt_is_token_ids": [False] * 20}, greedy(1))
        return second.num_cached_tokens

    assert second_hits(10) == 0
    with forced("checked_prompt_embeddings", False):
        assert second_hits(11) == 16


def test_only_a_prompts_real_tokens_draw_the_repetition_penalty(llm):
    model, allowed, embeddings = special.thinking_model(), [0, *FEW_TOKENS], soft_prompt(6, 3)

    def penalise(output, logits):
        kept = torch.full_like(logits, -torch.inf)
        kept[allowed] = logits[allowed]
        seen = torch.tensor([output], dtype=torch.int64)
        return RepetitionPenaltyLogitsProcessor(50.0)(seen, kept[None])[0]

    tokens, _ = special.true_answer(model, embeddings, penalise)
    params = greedy(special.LENGTH, repetition_penalty=50.0, allowed_token_ids=allowed)
    assert 0 in tokens
    assert list(complete(llm, {"prompt_embeds": embeddings}, params).outputs[0].token_ids) == tokens
