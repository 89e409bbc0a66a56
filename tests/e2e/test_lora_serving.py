"""LoRA adapters through real servers and the proxy, in the laboratory's private network."""

import os
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.adapters import altered, overwrite, three_adapters
from tests.support.lab import laboratory
from tests.support.scenarios import PROMPTS
from tests.support.split import TINY, assert_same_answer, cluster, complete, post
from tests.support.tiny_models import tiny_model
from tests.support.truth import true_logprobs

PROMPT = PROMPTS[2]


def true_answer(truth):
    tokens, scores = [], []
    for _ in range(12):
        score, token = true_logprobs(truth, PROMPT + tokens)[-1].max(0)
        tokens.append(token.item())
        scores.append(score.item())
    return tokens, scores


def load(server, name, path, **settings):
    body = {"lora_name": name, "lora_path": path, **settings}
    return httpx.post(f"{server.url}/v1/load_lora_adapter", json=body, timeout=60)


def serve_adapters(model, folders, broken, own_copies, answers):
    """`answers` are those of the three adapters, and then the base model's."""
    os.environ["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    flags = [*TINY, "--enable-lora", "--max-loras=2", "--lora-modules", f"first={folders[0]}"]
    with cluster() as servers:
        instances = prefiller, decoder = (
            servers.prefiller(model, *flags),
            servers.decoder(model, *flags),
        )
        proxy = servers.proxy(prefiller, decoder)

        # The same weights may lie at another path on each instance.
        for instance, path in zip(instances, own_copies, strict=True):
            assert load(instance, "second", path).is_success
        listed = httpx.get(f"{proxy.url}/v1/models").json()["data"]
        assert [card["id"] for card in listed] == [model, "first", "second"]
        with ThreadPoolExecutor(3) as pool:
            names = ["first", "second", model]
            given = list(pool.map(lambda name: complete(proxy, PROMPT, model=name), names))
        for actual, expected in zip(given, [*answers[:2], answers[3]], strict=True):
            assert_same_answer(actual, expected)
        decoder.await_metric("external_prefix_cache_hits_total", 3 * (len(PROMPT) - 1))

        # While only the decoder has the new weights, it takes no cache from the prefiller.
        overwrite(own_copies[1], folders[2])
        assert load(decoder, "second", own_copies[1], load_inplace=True).is_success
        mixed = post(proxy, {"prompt": PROMPT, "model": "second"})
        assert mixed.is_server_error
        assert "LoRA adapter has other weights" in mixed.text, mixed.text
        assert load(prefiller, "second", folders[2], load_inplace=True).is_success
        assert_same_answer(complete(proxy, PROMPT, model="second"), answers[2])
        decoder.await_metric("layerwise_failures_total", 1)

        missing, bad = load(decoder, "third", f"{broken}/gone"), load(decoder, "third", broken)
        assert missing.status_code == 404, missing.text
        assert bad.is_error
        assert "DoRA" in bad.text, bad.text
        unload = {"lora_name": "second"}
        assert httpx.post(f"{decoder.url}/v1/unload_lora_adapter", json=unload).is_success
        for name in ("second", "third"):
            assert post(proxy, {"prompt": PROMPT, "model": name}).status_code == 404
        assert_same_answer(complete(decoder, PROMPT, model="first"), answers[0])


@pytest.fixture(scope="module")
def lab():
    with laboratory() as call:
        yield call


def test_the_routes_and_disaggregated_serving(lab):
    model = tiny_model("llama")
    folders = three_adapters(model)
    answers = [true_answer(truth) for truth in (*folders, model)]
    copies = [altered(folders[1]), altered(folders[1])]
    lab(serve_adapters, model, folders, altered(folders[0], use_dora=True), copies, answers)
