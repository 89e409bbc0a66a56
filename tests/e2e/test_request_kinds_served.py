"""Thinking budgets, logits processors and prompt embeddings, through `vllm serve`."""

import json
import os

import httpx
import pytest
import torch

from backend_plugin.compat.probes import has_symbol
from tests.support import special_requests as special
from tests.support.cgroups import write_files
from tests.support.server import serve
from tests.support.special_requests import START, cases, encoded, soft_prompt, tokens_of
from tests.support.tools import ROOT

EMBEDDED, NO_REPEATS = 1, 3  # indices of cases


@pytest.fixture(scope="module")
def post(tmp_path_factory):
    """One processor is installed under its entry point, and the other is named by the flag."""
    folder, (installed, named) = tmp_path_factory.mktemp("server"), special.PROCESSORS
    files = {
        "METADATA": "Name: fresh\nVersion: 1",
        "entry_points.txt": f"[vllm.logits_processors]\nfresh = {installed}",
    }
    write_files(folder, {f"fresh-1.dist-info/{name}": text for name, text in files.items()})
    flags = [
        *("--served-model-name=tiny", "--dtype=float32", "--max-num-seqs=4"),
        *("--max-model-len=1100", "--hf-overrides", '{"max_position_embeddings": 2048}'),
        *("--enable-prompt-embeds", "--logits-processors", named, "--reasoning-parser=deepseek_r1"),
        *("--reasoning-config", json.dumps({"reasoning_end_str": special.FORCED_END})),
    ]
    variables = {"PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)])}
    with serve(special.thinking_model(), *flags, log=folder / "log", variables=variables) as server:

        def send(route, **body):
            body = {"model": "tiny", "temperature": 0, "max_tokens": special.LENGTH, **body}
            return httpx.post(f"{server.url}/v1/{route}", json=body, timeout=120)

        yield send


def tokens_in(response):
    assert response.is_success, response.text
    return response.json()["choices"][0]["token_ids"]


def test_anthropic_extended_thinking_ends_at_its_budget(post):
    messages, ending = [{"role": "user", "content": "Why?"}], tokens_of(special.FORCED_END)
    length = 1024 + len(ending) + 4  # the route takes no smaller budget than 1024
    thinking = {"type": "enabled", "budget_tokens": 1024}
    response = post("messages", messages=messages, thinking=thinking, max_tokens=length)
    assert response.is_success, response.text
    reasoning, answer = response.json()["content"]
    assert reasoning["thinking"].endswith("Time is up.")
    assert 0 < len(tokens_of(answer["text"])) <= 8  # the four that were left, tokenized anew

    chat = post(
        "chat/completions", messages=messages, thinking_token_budget=5, return_token_ids=True
    )
    assert tokens_in(chat)[5 : 5 + len(ending)] == ending


def test_vllm_xargs_reach_an_installed_processor(post):
    case = cases()[NO_REPEATS]
    body = {
        "prompt": case.prompt["prompt_token_ids"],
        "allowed_token_ids": special.FEW_TOKENS,
        "return_token_ids": True,
    }
    invalid = post("completions", vllm_xargs={"no_repeats": "two"}, **body)
    assert (invalid.status_code, "must be an integer" in invalid.text) == (400, True)
    # Before 0.33, vLLM lets an engine give no reason for a request's failure.
    explains = has_symbol("vllm.v1.engine:EngineCoreOutput.error")
    failed = post("completions", vllm_xargs={"fault": "raise"}, **body)
    assert failed.status_code == (400 if explains else 500)
    assert ("a bug in apply" in failed.text) == explains
    assert tokens_in(post("completions", vllm_xargs={"no_repeats": 2}, **body)) == case.tokens


def test_embeddings_in_a_completion(post):
    case = cases()[EMBEDDED]
    for bad in (torch.zeros(4, 63), torch.zeros(4, 64).long(), torch.full((4, 64), torch.nan)):
        refused = post("completions", prompt_embeds=encoded(bad))
        assert (refused.status_code, "prompt_embeds" in refused.text) == (400, True)
    good = encoded(case.prompt["prompt_embeds"].double())
    assert tokens_in(post("completions", prompt_embeds=good, return_token_ids=True)) == case.tokens


def test_embeddings_among_a_chats_text(post):
    model, given = special.thinking_model(), soft_prompt(7, 4)
    content = [
        {"type": "text", "text": "Look:"},
        {"type": "prompt_embeds", "data": encoded(given)},
        {"type": "text", "text": "Why?"},
    ]
    messages = [{"role": "user", "content": content}]
    response = post("chat/completions", messages=messages, return_token_ids=True)
    before, after = tokens_of("Look:\n"), [*tokens_of("\nWhy?\n"), START]
    whole = torch.cat([special.embed(model, before), given, special.embed(model, after)])
    assert tokens_in(response) == special.true_answer(model, whole)[0]
