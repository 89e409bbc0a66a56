"""`vllm serve`, driven by the `openai` client."""

import asyncio

import openai
import pytest

from backend_plugin.compat.probes import has_symbol
from tests.support.hub import SMOLLM, downloaded
from tests.support.server import serve, wait_until
from tests.support.tiny_models import tiny_model
from tests.support.truth import random_prompts

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """No flags and no variables, as on a user's first try."""
    log = tmp_path_factory.mktemp("server") / "log"
    with serve(downloaded(SMOLLM), log=log) as server:
        assert "Serving on the cpu device" in log.read_text()
        yield openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)


def chat(client, **settings):
    defaults = {"messages": QUESTION, "temperature": 0, "max_tokens": 12}
    return client.chat.completions.create(model=downloaded(SMOLLM), **{**defaults, **settings})


@pytest.mark.version_sensitive
def test_chat_streams_what_it_returns(client):
    answer = chat(client, logprobs=True, top_logprobs=2).choices[0]
    assert "Paris" in answer.message.content
    assert all(len(entry.top_logprobs) == 2 for entry in answer.logprobs.content)
    chunks = chat(client, stream=True)
    assert (
        "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == answer.message.content
    )


@pytest.mark.version_sensitive
def test_completion_echoes_a_scored_prompt(client):
    answer = client.completions.create(
        model=downloaded(SMOLLM),
        prompt="The capital of France is",
        max_tokens=0,
        echo=True,
        logprobs=1,
    )
    first, *scores = answer.choices[0].logprobs.token_logprobs
    assert first is None
    assert len(scores) == 4
    assert all(score < 0 for score in scores)


def test_a_choice_is_enforced(client):
    answer = chat(client, extra_body={"structured_outputs": {"choice": ["Lyon", "Nice"]}})
    assert answer.choices[0].message.content in ("Lyon", "Nice")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"extra_body": {"vllm_xargs": {"mirostat": 2}}}, "extra_args"),
        # A greedy request's top_k never reaches us, because vLLM resets it.
        ({"extra_body": {"top_k": 2**70, "temperature": 1}}, "top_k"),
        ({"logit_bias": {"999999": 5}}, "logit_bias"),
        ({"messages": [{"role": "user", "content": "word " * 9000}]}, "context length"),
        ({"extra_body": {"structured_outputs": {"regex": "(unclosed"}}}, "(?i)regex"),
    ],
)
def test_a_bad_request_fails_alone(client, settings, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        chat(client, **settings)
    assert "Paris" in chat(client).choices[0].message.content


def test_allowed_tokens_that_the_grammar_forbids(client):
    conflict = {"allowed_token_ids": [5], "structured_outputs": {"choice": ["Lyon"]}}
    # Before 0.33, vLLM lets an engine give no reason for a request's failure.
    explains = has_symbol("vllm.v1.engine:EngineCoreOutput.error")
    with pytest.raises(openai.APIStatusError) as caught:
        chat(client, extra_body=conflict)
    assert caught.value.status_code == (400 if explains else 500)
    assert ("allowed_token_ids" in caught.value.message) == explains
    assert "Paris" in chat(client).choices[0].message.content


@pytest.mark.exhaustive
def test_64_clients_on_a_tiny_cache_with_disconnects(tmp_path):
    model = tiny_model("llama")
    flags = ["--skip-tokenizer-init", "--max-model-len=256", "--block-size=16"]
    prompts = random_prompts(*(10 + index for index in range(64)))

    async def request(client, index):
        stream = await client.completions.create(
            model=model,
            prompt=prompts[index],
            max_tokens=60,
            stream=True,
            extra_body={"ignore_eos": True, "return_token_ids": True},
        )
        received = 0
        async with stream:
            async for chunk in stream:
                received += len(chunk.choices[0].token_ids)
                if index % 3 == 0:
                    return "left"
        return received

    async def load(url):
        async with openai.AsyncOpenAI(base_url=url, api_key="unused", max_retries=0) as client:
            requests = asyncio.gather(*(request(client, index) for index in range(64)))
            return await asyncio.wait_for(requests, 240)

    with serve(model, *flags, "--num-gpu-blocks-override=24", log=tmp_path / "log") as server:
        assert asyncio.run(load(f"{server.url}/v1")) == [60 if i % 3 else "left" for i in range(64)]
        assert server.metric("num_preemptions_total") > 0
        gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        wait_until(lambda: not any(map(server.metric, gauges)), 30, "every block to be freed")
