import json
import re
from collections import Counter

import pytest
import torch
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import BeamSearchParams, StructuredOutputsParams

from tests.support.engine import engine, generate, greedy
from tests.support.hub import SMOLLM
from tests.support.truth import true_logits, true_logprobs

pytestmark = pytest.mark.version_sensitive

PROMPT = "The capital of France is"


@pytest.fixture(scope="module")
def llm():
    with engine(SMOLLM, max_logprobs=-1) as running:
        yield running


def complete(llm, params, prompt=PROMPT):
    return generate(llm, [prompt], params)[0].outputs[0]


def token(llm, text):
    (token_id,) = llm.get_tokenizer().encode(text, add_special_tokens=False)
    return token_id


def test_a_seed_repeats_in_any_company_and_n_varies(llm):
    def sampled(seed, **more):
        return SamplingParams(max_tokens=6, temperature=1.2, seed=seed, **more)

    alone = complete(llm, sampled(1)).token_ids
    batch = generate(llm, ["Hi", PROMPT, PROMPT], [sampled(None), sampled(1), sampled(2, n=3)])
    assert batch[1].outputs[0].token_ids == alone
    assert len({tuple(choice.token_ids) for choice in batch[2].outputs}) == 3


def test_bias_allowed_tokens_and_bad_words(llm):
    paris, cheese, rome = (token(llm, word) for word in (" Paris", " cheese", " Rome"))
    assert complete(llm, greedy(1)).token_ids[0] == paris
    assert complete(llm, greedy(1, logit_bias={cheese: 100})).token_ids[0] == cheese
    assert set(complete(llm, greedy(4, allowed_token_ids=[cheese, rome])).token_ids) <= {
        cheese,
        rome,
    }
    assert "Paris" not in complete(llm, greedy(8, bad_words=["Paris"])).text


def test_min_tokens_holds_back_the_stop(llm):
    stop = token(llm, ".")
    settings = {"stop_token_ids": [stop], "logit_bias": {stop: 100}, "ignore_eos": False}
    assert len(complete(llm, greedy(9, **settings)).token_ids) == 1
    assert len(complete(llm, greedy(9, min_tokens=4, **settings)).token_ids) == 5


def test_penalties_shift_the_logits_as_defined(llm):
    penalties = {"repetition_penalty": 1.3, "frequency_penalty": 0.7, "presence_penalty": 0.4}
    prompt = "yes, no, yes, no, yes,"
    (output,) = generate(llm, [prompt], greedy(16, **penalties))
    tokens = list(output.outputs[0].token_ids)
    assert tokens != list(complete(llm, greedy(16), prompt).token_ids)
    rows = true_logits(SMOLLM, output.prompt_token_ids + tokens)[len(output.prompt_token_ids) - 1 :]
    for index, chosen in enumerate(tokens):
        row, seen = rows[index], list({*output.prompt_token_ids, *tokens[:index]})
        row[seen] = torch.minimum(row[seen] / 1.3, row[seen] * 1.3)
        for repeated, count in Counter(tokens[:index]).items():
            row[repeated] -= 0.7 * count + 0.4
        assert chosen == row.argmax()


def test_logprobs_of_all_and_of_named_tokens(llm):
    named = [token(llm, " Rome"), token(llm, " cheese")]
    params = [greedy(1, logprobs=-1), greedy(1, logprobs=None, logprob_token_ids=named)]
    every, chosen, none = generate(llm, [PROMPT] * 3, [*params, greedy(1, logprobs=None)])
    truth = true_logprobs(SMOLLM, every.prompt_token_ids)[-1]
    assert len(every.outputs[0].logprobs[0]) == len(truth)
    scores = {key: value.logprob for key, value in chosen.outputs[0].logprobs[0].items()}
    wanted = [int(truth.argmax()), *named]
    assert scores == pytest.approx({key: truth[key].item() for key in wanted}, abs=1e-3)
    assert none.outputs[0].logprobs is None


def test_beam_search_beats_or_equals_greedy(llm):
    beams = llm.beam_search([{"prompt": PROMPT}], BeamSearchParams(beam_width=2, max_tokens=3))
    assert beams[0].sequences[0].cum_logprob >= complete(llm, greedy(3)).cumulative_logprob - 1e-3


def test_structured_outputs_share_a_batch_with_free_text(llm):
    schema = {
        "type": "object",
        "properties": {"city": {"enum": ["Paris", "Rome"]}, "capital": {"type": "boolean"}},
        "required": ["city", "capital"],
        "additionalProperties": False,
    }
    forms = [{"json": schema}, {"regex": r"\d{3}-[a-c]{2}"}, {"choice": ["yes", "no"]}]
    params = [
        SamplingParams(max_tokens=60, seed=0, structured_outputs=StructuredOutputsParams(**form))
        for form in forms
    ]
    free, *outputs = generate(llm, [PROMPT] * 4, [greedy(1), *params])
    as_json, as_regex, as_choice = (out.outputs[0].text for out in outputs)
    assert free.outputs[0].text == " Paris"
    assert json.loads(as_json).keys() == {"city", "capital"}
    assert re.fullmatch(r"\d{3}-[a-c]{2}", as_regex)
    assert as_choice in ("yes", "no")


@pytest.mark.parametrize(
    "setting",
    [
        {"extra_args": {"mirostat": 2}},
        {"thinking_token_budget": 5},
        {"trace_decode_token_ids": [5]},
        {"logit_bias": {10**6: 1.0}},
        {"allowed_token_ids": [10**6]},
        {"logprob_token_ids": [10**6]},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_bad_request_fails_by_name_and_the_engine_lives(llm, setting):
    with pytest.raises((VLLMValidationError, ValueError), match=next(iter(setting))):
        complete(llm, greedy(1, logprobs=None, **setting))
    assert complete(llm, greedy(1)).text == " Paris"
