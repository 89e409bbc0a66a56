"""The requests of test_request_kinds.py with other layouts and models, each in its own engine."""

import base64

import pytest
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError

from backend_plugin.compat.versions import VLLM, is_open
from backend_plugin.core.errors import UnsupportedError
from tests.support import drafters, processors
from tests.support import special_requests as special
from tests.support.engine import assert_same, counter, engine, generate, greedy
from tests.support.lab import laboratory
from tests.support.ranks import on_ranks, ranks, use_proposer
from tests.support.scenarios import PROMPTS, small_engine, speculating_engine
from tests.support.scripted import NGRAM
from tests.support.special_requests import cases, embed, encoded
from tests.support.split import alone, assert_same_answer, cluster, complete, post
from tests.support.tiny_models import tiny_model
from tests.support.truth import random_prompts
from tests.support.vision import disc, png_bytes, tiny_qwen_vl

FAULTY = greedy(8, extra_args={"fault": "raise"})


@pytest.mark.version_sensitive
@pytest.mark.skipif(not processors.HAS_BATCH_INTERFACE, reason="vLLM 0.34 dropped the interface")
def test_processors_of_the_batch_interface_beside_those_of_the_slot_interface():
    model = special.thinking_model()
    classes = [processors.AdaptedMinP, processors.BatchNoRepeats, processors.AdaptedNoRepeats]
    names = ["batch_no_repeats", "adapted_no_repeats", "no_repeats"] * 2
    prompts = random_prompts(60, 5, 33, 9, 20, 41)
    some = [special.no_repeats_case(model, *pair) for pair in zip(prompts, names, strict=True)]
    with special.engine_for_everything(logits_processors=[*classes, processors.NoRepeats]) as llm:
        special.check_under_pressure(llm, some)

        bad = [greedy(4, extra_args={name: "two"}) for name in names[:2]]
        outputs = generate(
            llm, [[30], [31], prompts[0] + special.FEW_TOKENS], [*bad, some[0].params]
        )
        assert all("TypeError" in output.outputs[0].stop_reason for output in outputs[:2])
        some[0].check(outputs[2])
        special.check_under_pressure(llm, some)

        warm = {"temperature": 0.6, "seed": 1, "max_tokens": 24}
        params = [
            SamplingParams(**warm, extra_args={"least": 0.1}),
            SamplingParams(**warm, min_p=0.1),
            SamplingParams(**warm),
        ]
        custom, built_in, free = (x.outputs[0].token_ids for x in generate(llm, [[30]] * 3, params))
        assert custom == built_in != free


def test_a_model_that_needs_its_tokens_is_refused():
    """Gemma 4 looks up a further embedding for each layer, and skips that if given embeddings."""
    with (
        pytest.raises(UnsupportedError, match="computes something else for a token's embedding"),
        small_engine(tiny_model("gemma4"), enable_prompt_embeds=True),
    ):
        pass


@pytest.mark.exhaustive
@pytest.mark.parametrize("layout", [ranks(tensor=2), ranks(pipeline=2)], ids=["tp", "pp"])
def test_several_ranks_with_speculation(layout):
    with special.engine_for_everything(
        speculative_config={"num_speculative_tokens": 3, **NGRAM},
        additional_config={"adaptive_drafting": False},
        **layout,
    ) as llm:
        on_ranks(llm, use_proposer, special.scripted_drafter(cases()))
        (failed,) = generate(llm, [cases()[4].prompt["prompt_token_ids"]], FAULTY)
        assert "a bug in apply" in failed.outputs[0].stop_reason
        special.check_under_pressure(llm, cases())
        assert counter(llm, "spec_decode_num_accepted_tokens") > 50


@pytest.mark.exhaustive
def test_a_draft_head_drafts_after_embeddings():
    checkpoint = drafters.tiny_eagle3()
    prompts = [{"prompt_embeds": embed(checkpoint.folder, prompt)} for prompt in PROMPTS]
    settings = {"enable_prompt_embeds": True}
    with speculating_engine(checkpoint.folder, checkpoint.speculation, **settings) as llm:
        outputs = llm.generate(prompts, greedy(24), use_tqdm=False)
        assert counter(llm, "spec_decode_num_accepted_tokens") > 0
        assert_same(outputs, generate(llm, PROMPTS, greedy(24)), tolerance=0)


@pytest.mark.exhaustive
def test_a_pooling_model_takes_embeddings():
    model = special.thinking_model()
    with engine(model, runner="pooling", enable_prompt_embeds=True) as llm:
        prompts = [{"prompt_embeds": embed(model, PROMPTS[2])}, {"prompt_token_ids": PROMPTS[2]}]
        given, looked_up = llm.embed(prompts, use_tqdm=False)
    assert given.outputs.embedding == looked_up.outputs.embedding


@pytest.mark.exhaustive
@pytest.mark.skipif(
    is_open(VLLM.before("0.34")), reason="vLLM's placeholder is beyond this tiny vocabulary"
)
def test_embeddings_beside_an_image():
    """The embeddings are those of a word, so the answer must be the one for that word."""
    from transformers import AutoModelForImageTextToText

    model = tiny_qwen_vl()
    image = "data:image/png;base64," + base64.b64encode(png_bytes(disc("red"))).decode()
    table = AutoModelForImageTextToText.from_pretrained(model).get_input_embeddings().weight.data
    with engine(model, enable_prompt_embeds=True, max_num_batched_tokens=24) as llm:
        word = table[llm.get_tokenizer().encode("What colour is it", add_special_tokens=False)]
        parts = [
            {"type": "text", "text": "What colour is it"},
            {"type": "prompt_embeds", "data": encoded(word)},
        ]
        shown = {"type": "image_url", "image_url": {"url": image}}
        # The image never reaches the engine, so the front end must not take it for sent.
        broken = {"type": "prompt_embeds", "data": encoded(word / 0)}
        with pytest.raises(VLLMValidationError, match="NaN"):
            llm.chat([{"role": "user", "content": [shown, broken]}], greedy(6), use_tqdm=False)
        for others in ([shown], []):
            chats = [[{"role": "user", "content": [*others, part]}] for part in parts]
            text, given = llm.chat(chats, greedy(6), use_tqdm=False)
            assert given.prompt_token_ids != text.prompt_token_ids
            assert_same([given], [text])


@pytest.mark.exhaustive
def test_vllms_own_processor_matches_transformers():
    """It keeps its state in vLLM's buffer classes, and reads the whole table of tokens."""
    module = "vllm.model_executor.models.ming_v3_asr_logits_processor"
    own = pytest.importorskip(module).NoRepeatNGramLogitsProcessor
    model, prompts = special.thinking_model(), random_prompts(60, 5, 33)
    some = [special.no_repeats_case(model, prompt, "no_repeat_ngram_size") for prompt in prompts]
    with special.engine_for_everything(logits_processors=[own]) as llm:
        special.check_under_pressure(llm, some)


def serve_split(model, embedded, no_repeats):
    flags = [
        *("--enable-prompt-embeds", "--reasoning-parser=deepseek_r1", "--block-size=16"),
        *("--logits-processors", "tests.support.processors:Insistent", special.PROCESSORS[0]),
    ]
    with cluster() as servers:
        prefiller, decoder = servers.prefiller(model, *flags), servers.decoder(model, *flags)
        proxy = servers.proxy(prefiller, decoder)
        extra = {"vllm_xargs": {"key": 1, "no_repeats": 2}, "max_tokens": special.LENGTH}

        prompt = no_repeats.prompt["prompt_token_ids"]
        answer = complete(proxy, prompt, allowed_token_ids=special.FEW_TOKENS, **extra)
        assert_same_answer(answer, (no_repeats.tokens, no_repeats.logprobs))
        thinks = [*PROMPTS[2], special.START]
        answer = complete(proxy, thinks, thinking_token_budget=3, **extra)
        assert answer[0][3] == special.END
        assert_same_answer(answer, alone(decoder, thinks, thinking_token_budget=3, **extra))
        sent = len(prompt) + len(thinks) - 2
        decoder.await_metric("external_prefix_cache_hits_total", sent)

        # The decode instance computes a prompt of embeddings itself.
        body = {"prompt_embeds": encoded(embedded.prompt["prompt_embeds"]), **extra}
        response = post(proxy, {**body, "vllm_xargs": {"key": 1}})
        assert response.json()["choices"][0]["token_ids"] == embedded.tokens
        for instance in (prefiller, decoder):
            instance.await_idle()
            assert instance.metric("layerwise_failures_total") == 0, instance.log
        assert decoder.metric("external_prefix_cache_hits_total") == sent


@pytest.mark.exhaustive
def test_disaggregated_serving():
    with laboratory() as lab:
        lab(serve_split, special.thinking_model(), cases()[1], cases()[6])
