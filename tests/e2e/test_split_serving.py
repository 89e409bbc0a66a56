"""Prompts go through a real proxy, prefiller and decoder, and their caches over Mooncake.

Each scenario runs in the laboratory's private network.
"""

import base64
import json
import os
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from tests.support import drafters, scenarios
from tests.support.hub import SMOLLM, SMOLVLM, downloaded
from tests.support.installs import Environment, run
from tests.support.lab import laboratory
from tests.support.lightning import tiny_ling
from tests.support.server import wait_until
from tests.support.split import TINY, alone, assert_same_answer, cluster, complete, post
from tests.support.tiny_models import tiny_model
from tests.support.tools import ROOT, lack, require_tool
from tests.support.truth import random_prompts
from tests.support.vision import disc, png_bytes

# All but the last token are sent: less than a tile, whole blocks, and several chunks.
# The tiny draft head was trained on the last.
PROMPTS = [*random_prompts(2, 33, 65, 100, 150), scenarios.PROMPTS[1]]
PREVIOUS_RELEASE = "bc27142"
TP2, PP2 = "--tensor-parallel-size=2", "--pipeline-parallel-size=2"


@pytest.fixture(scope="module")
def lab():
    with laboratory() as call:
        yield call


def speculating(speculation):
    return (
        "--speculative-config=" + json.dumps({"num_speculative_tokens": 3, **speculation}),
        '--additional-config={"adaptive_drafting": false}',
    )


def give_one_engines_answers(model, prefiller_flags, decoder_flags, program=None, sender=None):
    """`program` and `sender` are the `vllm` of the decoder and of the prefiller, if another's."""
    with cluster() as servers:
        prefiller = servers.prefiller(model, *TINY, *prefiller_flags, program=sender)
        decoder = servers.decoder(model, *TINY, *decoder_flags, program=program)
        proxy = servers.proxy(prefiller, decoder)
        speculates = any("speculative" in flag for flag in decoder_flags)

        expected = [alone(decoder, prompt, max_tokens=24) for prompt in PROMPTS]
        decoder.await_idle()
        accepted = speculates and decoder.metric("spec_decode_num_accepted_tokens_total")
        with ThreadPoolExecutor(len(PROMPTS)) as pool:
            answers = list(pool.map(lambda one: complete(proxy, one, max_tokens=24), PROMPTS))
        for answer, wanted in zip(answers, expected, strict=True):
            assert_same_answer(answer, wanted)
        sent = sum(len(prompt) - 1 for prompt in PROMPTS)
        decoder.await_metric("external_prefix_cache_hits_total", sent)
        if speculates:
            decoder.await_metric("spec_decode_num_accepted_tokens_total", 2 * accepted)

        # Blocks that arrived serve later requests, on a short tail and under a further transfer.
        for prompt in (PROMPTS[4][:-3], PROMPTS[3] + PROMPTS[4][:120]):
            assert_same_answer(complete(proxy, prompt), alone(decoder, prompt))
        for instance in (prefiller, decoder):
            instance.await_idle()
            assert instance.metric("layerwise_failures_total") == 0, instance.log
        prefiller.await_metric("layerwise_bytes_total", decoder.metric("layerwise_bytes_total"))
        return accepted


@pytest.mark.version_sensitive
def test_gated_delta_states_from_one_rank_to_two(lab):
    lab(give_one_engines_answers, tiny_model("qwen3.5"), [], [TP2])


@pytest.mark.exhaustive
def test_mamba2_states_with_a_shared_group_from_two_ranks_to_one(lab):
    lab(give_one_engines_answers, tiny_model("granite-hybrid"), [TP2], [])


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name", ["lfm2-moe", "kimi-linear", "ling", "jamba", "glm-dsa", "olmo-hybrid"]
)
def test_other_kinds_of_cache_from_one_rank_to_two(lab, name):
    lab(give_one_engines_answers, tiny_ling() if name == "ling" else tiny_model(name), [], [TP2])


@pytest.mark.exhaustive
def test_sliding_windows_from_two_stages_to_one(lab):
    lab(give_one_engines_answers, tiny_model("gemma3"), [PP2, "--block-size=32"], [])


@pytest.mark.exhaustive
def test_rounded_weights(lab):
    flags = ["--quantization=int8"]
    lab(give_one_engines_answers, tiny_model("llama"), flags, flags)


@pytest.mark.exhaustive
def test_an_8_bit_cache_arrives_with_its_scales(lab):
    flags = ["--kv-cache-dtype=int8_per_token_head"]
    lab(give_one_engines_answers, tiny_model("llama"), [*flags, "--block-size=32"], flags)


def test_latents_and_mtp_from_one_stage_to_two(lab):
    checkpoint = drafters.tiny_deepseek_mtp()
    flags = speculating(checkpoint.speculation)
    lab(give_one_engines_answers, checkpoint.folder, flags, [*flags, PP2])


@pytest.mark.version_sensitive
def test_a_draft_heads_cache_arrives_and_keeps_its_acceptance(lab):
    checkpoint = drafters.tiny_eagle3()
    flags = speculating(checkpoint.speculation)
    assert lab(give_one_engines_answers, checkpoint.folder, [*flags, TP2], flags) >= 3


@pytest.mark.exhaustive
def test_a_draft_model_with_fewer_heads_than_its_target(lab):
    speculation = {"method": "draft_model", "model": tiny_model("llama")}
    flags = speculating(speculation)
    lab(give_one_engines_answers, tiny_model("llama", num_key_value_heads=4), flags, [*flags, TP2])


def across_instruction_sets(*arguments):
    os.environ["BACKEND_PLUGIN_ISA"] = "portable"
    try:
        give_one_engines_answers(*arguments)
    finally:
        del os.environ["BACKEND_PLUGIN_ISA"]


@pytest.mark.cross_release
def test_from_the_oldest_release_to_the_newest_on_another_instruction_set(lab, tmp_path):
    newest = os.environ.get("NEWEST_VLLM", "")
    if not os.access(newest, os.X_OK):
        lack("NEWEST_VLLM does not name the newest release's `vllm`: run `make env` first")
    program = tmp_path / "vllm"
    program.write_text(f'#!/bin/sh\nunset BACKEND_PLUGIN_ISA\nexec "{newest}" "$@"\n')
    program.chmod(0o755)
    lab(across_instruction_sets, tiny_model("qwen3.5"), [], [], str(program))


@pytest.fixture(scope="module")
def previous_vllm(tmp_path_factory):
    """A `vllm` with the plugin's previous release, which is built from the repository's history."""
    git, folder = require_tool("git"), tmp_path_factory.mktemp("previous")
    archive = folder / "previous.tar"
    options = ["--prefix=previous/", f"--output={archive}"]
    if run(git, "archive", *options, PREVIOUS_RELEASE, cwd=ROOT, check=False).returncode:
        lack(f"this clone lacks the commit {PREVIOUS_RELEASE}: run `git fetch --unshallow`")
    return str(Environment(folder / "environment").install(archive).vllm())


@pytest.mark.exhaustive
@pytest.mark.packaging
@pytest.mark.parametrize("older", ["sender", "program"], ids=["prefiller", "decoder"])
@pytest.mark.parametrize("name", ["llama", "qwen3.5", "deepseek-v3"])
def test_a_rolling_upgrade_from_the_previous_release(lab, previous_vllm, name, older):
    programs = [previous_vllm if side == older else None for side in ("program", "sender")]
    lab(give_one_engines_answers, tiny_model(name), [], [], *programs)


def chat_with_smollm(model):
    with cluster() as servers:
        flags = ("--dtype=bfloat16", "--served-model-name=smol", "--api-key=key")
        prefiller, decoder = servers.prefiller(model, *flags), servers.decoder(model, *flags)
        proxy = servers.proxy(prefiller, decoder)

        def chat(server, text, **settings):
            client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="key", max_retries=0)
            messages = [{"role": "user", "content": text}]
            settings = {"max_tokens": 8, "temperature": 0, **settings}
            return client.chat.completions.create(model="smol", messages=messages, **settings)

        story = "A fox ran through the wood. " * 8
        expected = chat(prefiller, story, logprobs=True, extra_body={"cache_salt": "alone"})
        answer = chat(proxy, story, logprobs=True)
        assert answer.choices[0] == expected.choices[0], "bfloat16 logprobs are equal, bit for bit"
        tokens = answer.usage.prompt_tokens
        decoder.await_metric("external_prefix_cache_hits_total", tokens - 1)
        tile_bytes = 16 * 30 * 3 * 128 * 2  # tokens, layers, heads, key and value, bfloat16
        whole = -(-(tokens - 1) // 16) * tile_bytes
        decoder.await_metric("layerwise_bytes_total", whole)
        prefiller.await_metric("layerwise_wait_seconds_count", 1)

        longer = story + "A hare sat by the old stream. " * 9
        chunks = list(chat(proxy, longer, stream=True, stream_options={"include_usage": True}))
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)
        assert text == chat(prefiller, longer).choices[0].message.content
        tiles = -(-(chunks[-1].usage.prompt_tokens - 1) // 16) - 4  # it has the first block
        decoder.await_metric("layerwise_bytes_total", whole + tiles * tile_bytes)

        choice = {"structured_outputs": {"choice": ["red", "blue"]}, "cache_salt": "new"}
        hits = decoder.metric("prefix_cache_hits_total")
        both = chat(proxy, story, n=2, temperature=1, extra_body=choice)
        decoder.await_metric("prefix_cache_hits_total", hits + 64)  # the second one waited
        assert {one.message.content for one in both.choices} <= {"red", "blue"}
        decoder.await_metric("layerwise_wait_seconds_count", 3)

        steering = {"kv_transfer_params": {"remote_host": "127.0.0.1", "remote_port": 1}}
        for server in (proxy, prefiller, decoder):
            with pytest.raises(openai.BadRequestError, match="kv_transfer_params"):
                chat(server, "Hello", extra_body=steering)
        assert httpx.get(f"{proxy.url}/v1/models").status_code == 401
        assert "listens on all interfaces without authentication" in decoder.log.read_text()


def test_smollm_through_the_openai_client(lab):
    lab(chat_with_smollm, downloaded(SMOLLM))


def look_with_smolvlm(model, image):
    with cluster() as servers:
        flags = (
            '--mm-processor-kwargs={"do_image_splitting": false, "size": {"longest_edge": 512}}',
            '--limit-mm-per-prompt={"image": 1}',
        )
        prefiller, decoder = servers.prefiller(model, *flags), servers.decoder(model, *flags)
        proxy = servers.proxy(prefiller, decoder)
        url = "data:image/png;base64," + base64.b64encode(image).decode()
        content = [
            {"type": "image_url", "image_url": {"url": url}},
            {"type": "text", "text": "What colour is it?"},
        ]
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": 6}
        answer, expected = (
            post(server, body | salt, "chat/completions").json()
            for server, salt in ((proxy, {}), (prefiller, {"cache_salt": "alone"}))
        )
        assert answer["choices"] == expected["choices"], (answer, expected)
        assert "red" in answer["choices"][0]["message"]["content"].lower(), answer
        sent = answer["usage"]["prompt_tokens"] - 1
        decoder.await_metric("external_prefix_cache_hits_total", sent)


@pytest.mark.exhaustive
def test_smolvlm(lab):
    lab(look_with_smolvlm, downloaded(SMOLVLM), png_bytes(disc("red")))


def serve_over_ipv6(model):
    with cluster() as servers:
        prefiller = servers.prefiller(model, *TINY, host="::1")
        decoder = servers.decoder(model, *TINY, host="[::1]")
        proxy = servers.proxy(prefiller, decoder, host="[::1]")
        assert_same_answer(complete(proxy, PROMPTS[4]), alone(decoder, PROMPTS[4]))
        decoder.await_metric("external_prefix_cache_hits_total", len(PROMPTS[4]) - 1)
        assert 'layerwise_kv_port{host="::1"' in httpx.get(f"{decoder.url}/metrics").text


@pytest.mark.exhaustive
def test_ipv6_addresses_with_and_without_brackets(lab):
    lab(serve_over_ipv6, tiny_model("llama"))


def refuse_another_model(model, other):
    with cluster() as servers:
        flags = (*TINY, "--served-model-name=same")
        prefiller, decoder = servers.prefiller(model, *flags), servers.decoder(other, *flags)
        response = post(servers.proxy(prefiller, decoder), {"prompt": PROMPTS[1]})
        reason = f"the prefiller runs {model} and the decoder {other}, and their weights differ"
        assert response.status_code >= 500, response.text
        assert reason in response.text, response.text
        wait_until(lambda: reason in decoder.log.read_text(), 10, "the reason in the log")


def test_another_model_of_the_same_shape_and_name_is_refused(lab):
    lab(refuse_another_model, tiny_model("llama"), tiny_model("llama", seed=1))
