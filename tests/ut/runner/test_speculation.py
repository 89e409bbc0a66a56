import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backend_plugin.runner.request import Request, Work
from backend_plugin.runner.sampling.settings import SamplingSettings
from backend_plugin.runner.speculation.ngram import NgramProposer
from backend_plugin.runner.speculation.policy import DraftPolicy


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


def simulated_speed(acceptance_at, cost_per_draft, steps=1500):
    """Tokens per plain step, on a clock that the test keeps."""
    policy, chance = DraftPolicy(), random.Random(0)
    request = Request("id", [0, 0], 1, SamplingSettings(), [], computed=1)
    tokens = seconds = 0
    for step in range(steps):
        (count,) = policy.choose([request], 4)
        accepted = 0
        while accepted < count and chance.random() < acceptance_at(step):
            accepted += 1
        taken = (1 + count * cost_per_draft) * chance.uniform(0.95, 1.05)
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
