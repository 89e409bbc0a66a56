import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare
from transformers import TopPLogitsWarper

from backend_plugin.devices.cpu.device import CpuDevice
from backend_plugin.runner.batch import plan_step
from backend_plugin.runner.request import Request, Work
from backend_plugin.runner.sampler import Sampler
from backend_plugin.runner.sampling.logprobs import ScoreMode
from backend_plugin.runner.sampling.settings import SamplingSettings
from backend_plugin.runner.speculation.ngram import NgramProposer
from backend_plugin.runner.speculation.policy import DraftPolicy
from backend_plugin.runner.step import ForwardPass, finish_step
from tests.support.numerics import random_tensor


@settings(max_examples=200)
@given(
    # These ids share bytes, so the packed text also matches across token boundaries.
    tokens=st.lists(st.sampled_from([0, 1, 256, 65536]), min_size=1, max_size=14),
    shortest=st.integers(1, 2),
)
def test_ngram_continues_the_latest_longest_match(tokens, shortest):
    matches = [
        (size, end)
        for size in range(shortest, 4)
        for end in range(size, len(tokens))
        if tokens[end - size : end] == tokens[-size:]
    ]
    expected = (tokens[max(matches)[1] :] * 3)[:3] if matches else []
    assert NgramProposer(shortest, 3).continuation(tokens, 3) == expected


def simulated_speed(acceptance_at, cost_per_draft, steps=1500, catch_up=0.0, noise=0.05):
    """Tokens per plain step, on a clock that the test keeps. `catch_up` follows each pause."""
    policy, chance = DraftPolicy(), random.Random(0)
    request = Request("id", [0, 0], 1, SamplingSettings(), [], computed=1)
    tokens = seconds = count = 0
    for step in range(steps):
        paused = not count
        (count,) = policy.choose([request], 4)
        accepted = 0
        while accepted < count and chance.random() < acceptance_at(step):
            accepted += 1
        taken = (1 + count * cost_per_draft) * chance.uniform(1 - noise, 1 + noise)
        taken += catch_up if paused and count else 0
        policy.record([Work(request, 1 + count, [0] * count)], [[0] * (accepted + 1)], taken)
        tokens, seconds = tokens + accepted + 1, seconds + taken
    return tokens / seconds


@pytest.mark.parametrize("cost", [0.05, 0.3, 1.2])
@pytest.mark.parametrize("acceptance", [0.0, 0.2, 0.5, 0.9])
def test_the_policy_comes_near_the_best_fixed_count(acceptance, cost):
    best = max(sum(acceptance**i for i in range(k + 1)) / (1 + k * cost) for k in range(5))
    assert simulated_speed(lambda _: acceptance, cost) > max(0.96, 0.88 * best)


def test_drafting_resumes_when_it_pays_again():
    assert simulated_speed(lambda step: 0.0 if step < 300 else 0.95, 0.15) > 2


def test_catching_up_after_a_pause_does_not_pass_for_the_cost_of_a_draft():
    assert simulated_speed(lambda step: 0.0 if step < 100 else 0.75, 0.4, catch_up=3.0) > 1.15


def test_noise_does_not_pass_for_the_cost_of_a_draft():
    assert simulated_speed(lambda _: 0.8, 0.55, noise=0.2) > 1.12


def test_verified_pairs_follow_the_targets_distribution():
    """A two-token answer from a Markov chain, under top-p and a penalty, with a fixed draft."""
    chain, draws = random_tensor(6, 6, dtype=torch.float32), 4000
    settings = {"top_p": 0.85, "presence_penalty": 1.0}

    def distribution(last, output):
        logits = chain[last].clone()
        logits[output] -= 1.0
        return TopPLogitsWarper(0.85)(None, logits[None].double())[0].softmax(0)

    def step(requests, drafts):
        batch = [Work(request, 1 + len(drafts), drafts) for request in requests]
        plan = plan_step(batch, {})
        hidden = torch.from_numpy(plan.token_ids)
        finish_step(
            ForwardPass(batch, plan, hidden, hidden),
            chain.__getitem__,
            Sampler(CpuDevice().ops, ScoreMode()),
            {},
        )

    requests = [Request(str(i), [0], 1, SamplingSettings(i, **settings), []) for i in range(draws)]
    first = distribution(0, [])
    step(requests, [int(first.argmax())])
    rejected = [request for request in requests if request.output_len == 1]
    assert 1 - len(rejected) / draws == pytest.approx(first.max().item(), abs=0.03)
    for request in rejected:
        request.computed = 1
    step(rejected, [])

    counts = np.bincount([6 * r.token_ids[1] + r.token_ids[2] for r in requests], minlength=36)
    expected = torch.cat([first[a] * distribution(a, [a]) for a in range(6)]).numpy() * draws
    assert counts[expected == 0].sum() == 0
    assert chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 0.001
