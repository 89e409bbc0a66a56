"""One request of each kind in docs/requests.md, and what transformers answers to it."""

import base64
import io
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoTokenizer, NoRepeatNGramLogitsProcessor
from vllm.config import ReasoningConfig

from backend_plugin.compat.versions import VLLM, is_open
from tests.support.engine import chosen_logprobs, counter, greedy
from tests.support.hub import SMOLLM, downloaded
from tests.support.scenarios import small_engine
from tests.support.scripted import Scripted
from tests.support.tiny_models import tiny_model
from tests.support.truth import random_prompts, true_model

START, END = 49152, 49153  # <think> and </think>, after SmolLM2's own tokens
FORCED_END = "Time is up.</think>"
FEW_TOKENS = list(range(20, 28))  # so few that a text of them soon repeats itself
LENGTH = 16
PROCESSORS = ["tests.support.processors:NoRepeats", "tests.support.processors:Faulty"]
TAKES_ROWS = is_open(VLLM.at_least("0.32"))  # before, one list of ids serves every position


@cache
def thinking_model():
    """A tiny Llama whose chat template opens the reasoning, as DeepSeek-R1's does."""
    model = tiny_model("llama", vocab_size=END + 1)
    tokenizer = AutoTokenizer.from_pretrained(downloaded(SMOLLM))
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}\n{% endfor %}<think>"
    tokenizer.save_pretrained(model)
    return model


@cache
def tokens_of(text):
    return AutoTokenizer.from_pretrained(thinking_model()).encode(text, add_special_tokens=False)


def engine_for_everything(**settings):
    defaults = {
        "skip_tokenizer_init": False,
        "enable_prompt_embeds": True,
        "logits_processors": PROCESSORS,
        "reasoning_parser": "deepseek_r1",
        "reasoning_config": ReasoningConfig(reasoning_end_str=FORCED_END),
    }
    return small_engine(thinking_model(), **{**defaults, **settings})


@torch.no_grad()
def embed(model, tokens):
    return true_model(model).get_input_embeddings()(torch.tensor(tokens))


def soft_prompt(rows, seed=0):
    """Embeddings that belong to no token."""
    return 0.2 * torch.randn(rows, 64, generator=torch.Generator().manual_seed(seed))


def encoded(tensor):
    """Embeddings as a client sends them."""
    torch.save(tensor, buffer := io.BytesIO())
    return base64.b64encode(buffer.getvalue()).decode()


@torch.no_grad()
def true_answer(model, embeddings, adjust=lambda output, logits: logits, length=LENGTH):
    """Greedy tokens from the logits that `adjust` returns, and their unadjusted logprobs."""
    tokens, logprobs = [], []
    for _ in range(length):
        out = true_model(model)(inputs_embeds=embeddings[None], use_cache=False, logits_to_keep=1)
        logits = out.logits[0, -1]
        tokens.append(int(adjust(tokens, logits.clone()).argmax()))
        logprobs.append(logits.log_softmax(0)[tokens[-1]].item())
        embeddings = torch.cat([embeddings, embed(model, tokens[-1:])])
    return tokens, logprobs


@dataclass
class Case:
    prompt: dict
    params: object
    tokens: list
    logprobs: list
    candidate_scores: torch.Tensor | None = None

    def check(self, output):
        completion = output.outputs[0]
        assert list(completion.token_ids) == self.tokens, completion.stop_reason
        assert chosen_logprobs(completion) == pytest.approx(self.logprobs, abs=1e-3)
        if self.candidate_scores is not None:
            scores = torch.tensor(output.prompt_token_id_logprobs)
            torch.testing.assert_close(scores, self.candidate_scores, atol=1e-3, rtol=0)


def token_case(model, prompt, *adjust, **settings):
    answer = true_answer(model, embed(model, prompt), *adjust)
    return Case({"prompt_token_ids": prompt}, greedy(LENGTH, **settings), *answer)


def budget_case(model, prompt, budget):
    """The prompt's last three tokens are already reasoning."""
    forced = dict(enumerate(tokens_of(FORCED_END), max(budget - 3, 0)))

    def force(output, logits):
        logits[forced.get(len(output), [])] = torch.inf
        return logits

    prompt = [*prompt[:-3], START, *prompt[-3:]]
    return token_case(model, prompt, force, thinking_token_budget=budget)


def no_repeats_case(model, prompt, name="no_repeats"):
    def ban(output, logits):
        allowed = torch.full_like(logits, -torch.inf)
        allowed[FEW_TOKENS] = logits[FEW_TOKENS]
        return NoRepeatNGramLogitsProcessor(2)(torch.tensor([prompt + output]), allowed[None])[0]

    prompt = prompt + FEW_TOKENS
    return token_case(model, prompt, ban, allowed_token_ids=FEW_TOKENS, extra_args={name: 2})


@torch.no_grad()
def with_candidates(case, model, embeddings, start):
    truth = true_model(model)(inputs_embeds=embeddings[None]).logits[0, start:-1].log_softmax(1)
    ids = torch.tensor(random_prompts(*[3] * len(truth)) if TAKES_ROWS else [[7, 400, 31]])
    case.candidate_scores = truth.gather(1, ids.expand(len(truth), 3))
    if TAKES_ROWS:
        ids[1, 2], case.candidate_scores[1, 2] = -1, -torch.inf
    case.params = greedy(
        LENGTH,
        prompt_logprob_token_ids=ids.tolist() if TAKES_ROWS else ids[0].tolist(),
        prompt_logprob_start=start,
    )
    return case


def embeddings_case(model, embeddings):
    return Case({"prompt_embeds": embeddings}, greedy(LENGTH), *true_answer(model, embeddings))


def mixed_case(model, prompt):
    """Two runs of embeddings lie among the tokens, and the second one ends the prompt."""
    is_token = [not 20 <= index < 50 and index < len(prompt) - 2 for index in range(len(prompt))]
    given, prompt = soft_prompt(len(prompt), 1), (torch.tensor(prompt) * torch.tensor(is_token))
    whole = torch.where(torch.tensor(is_token)[:, None], embed(model, prompt.tolist()), given)
    case = embeddings_case(model, whole)
    case.prompt = {
        "prompt_embeds": given,
        "prompt_token_ids": prompt.tolist(),
        "prompt_is_token_ids": is_token,
    }
    return case


@cache
def cases():
    model = thinking_model()
    scored, plain, mixed, first, second, spent, thinks = random_prompts(130, 9, 70, 5, 40, 8, 35)
    short = soft_prompt(21, 2)
    return [
        with_candidates(token_case(model, scored), model, embed(model, scored), 60),
        embeddings_case(model, soft_prompt(90)),
        budget_case(model, thinks, 9),
        no_repeats_case(model, first),
        token_case(model, plain),
        mixed_case(model, mixed),
        no_repeats_case(model, second),
        budget_case(model, spent, 0),
        with_candidates(embeddings_case(model, short), model, short, 0),
    ]


def scripted_drafter(some):
    """It drafts the true answers, some of them with mistakes."""
    return Scripted(
        SimpleNamespace(
            prompt_token_ids=case.prompt.get("prompt_token_ids")
            or [0] * len(case.prompt["prompt_embeds"]),
            outputs=[SimpleNamespace(token_ids=case.tokens)],
        )
        for case in some
    )


def run(llm, some):
    prompts, params = [case.prompt for case in some], [case.params for case in some]
    return llm.generate(prompts, params, use_tqdm=False)


def check_under_pressure(llm, some):
    """In chunks and with preemptions, and then again from the prefix cache. Returns both runs."""
    core, finished, preemptions = llm.llm_engine, {}, counter(llm, "num_preemptions")
    assert llm.reset_prefix_cache()
    for index, case in enumerate(some):
        core.add_request(str(index), case.prompt, case.params)
    for step in range(2000):
        if step in (2, 9, 14):  # in the middle of a prompt, and then of several answers
            core.reset_prefix_cache(reset_running_requests=True)
        finished |= {out.request_id: out for out in core.step() if out.finished}
        if not core.has_unfinished_requests():
            break
    assert counter(llm, "num_preemptions") > preemptions
    run(llm, some)
    runs = [finished[str(index)] for index in range(len(some))], run(llm, some)
    assert any(output.num_cached_tokens for output in runs[1])
    for outputs in runs:
        for case, output in zip(some, outputs, strict=True):
            case.check(output)
    return runs
