import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from transformers.generation import logits_process as hf

from backend_plugin.core.sampling import Draw
from backend_plugin.devices.cpu.device import CpuDevice
from backend_plugin.devices.reference.ops import ReferenceOps
from backend_plugin.devices.reference.sampling import token_weights
from backend_plugin.runner.request import Request
from backend_plugin.runner.sampler import Row, Sampler
from backend_plugin.runner.sampling.batched import BatchedSampling
from backend_plugin.runner.sampling.logprobs import ScoreMode
from backend_plugin.runner.sampling.settings import SamplingSettings
from tests.support.numerics import random_tensor

LOGITS = torch.tensor([2.0, 1.0, 0.5, 0.0, -0.5, -1.0, -3.0, 1.5])


def row(prompt=(0,), output=(), mask=None, **settings):
    request = Request("id", [*prompt, *output], len(prompt), SamplingSettings(**settings), [])
    return Row(request, grammar_mask=mask)


class AcceleratorOps(BatchedSampling, ReferenceOps):
    pass


@pytest.fixture(params=["cpu", "reference", "accelerator"])
def sample(request):
    plain = AcceleratorOps if request.param == "accelerator" else ReferenceOps
    ops = CpuDevice().ops if request.param == "cpu" else plain(torch.device("cpu"))

    def sample(rows, logits=LOGITS, mode=None, masked=()):
        sampler = Sampler(ops, mode or ScoreMode(), masked)
        tokens, _, logprobs = sampler.choose(logits.repeat(len(rows), 1), rows)
        return tokens.tolist(), logprobs

    return sample


def processed(sample, one_row, logits=LOGITS):
    """The logits that the row is sampled from."""
    _, report = sample([one_row], logits, ScoreMode(processed=True, normalised=False))
    return report.scores[0, 1:][report.token_ids[0, 1:].argsort()].tolist()


def expected_probabilities(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    warpers = [hf.TemperatureLogitsWarper(temperature), hf.MinPLogitsWarper(min_p)]
    warpers += [hf.TopKLogitsWarper(top_k or len(logits)), hf.TopPLogitsWarper(top_p)]
    return hf.LogitsProcessorList(warpers)(None, logits[None].double())[0].softmax(0)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.5},
        {"temperature": 2.0, "top_k": 3},
        {"top_p": 0.8},
        {"min_p": 0.2},
        {"temperature": 1.5, "top_k": 6, "top_p": 0.9, "min_p": 0.05},
    ],
    ids=str,
)
@pytest.mark.parametrize("varying", ["seed", "position"])
def test_draws_follow_the_distribution(sample, settings, varying):
    draws = 3000
    if varying == "seed":
        rows = [row(seed=seed, **settings) for seed in range(draws)]
    else:
        rows = [row(output=[0] * length, **settings) for length in range(draws)]
    counts = np.bincount(sample(rows)[0], minlength=len(LOGITS))
    expected = expected_probabilities(LOGITS, **settings).numpy() * draws
    assert counts[expected == 0].sum() == 0
    assert chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 0.001


@given(
    seed=st.integers(0, 99),
    spread=st.sampled_from([0.3, 2.0, 6.0]),
    top_k=st.sampled_from([0, 1, 50, 3000, 10**6]),
    top_p=st.sampled_from([1e-6, 0.3, 0.95, 1.0]),
    min_p=st.sampled_from([0.0, 0.01, 1.0]),
)
def test_truncation_agrees_with_transformers(seed, spread, top_k, top_p, min_p):
    logits = random_tensor(5000, dtype=torch.float32, seed=seed, scale=spread)
    settings = {"top_k": top_k, "top_p": top_p, "min_p": min_p}
    (weights,) = token_weights(logits[None], [Draw(1.0, **settings)])
    expected = expected_probabilities(logits, **settings)
    assert (weights / weights.sum() - expected).abs().sum() < 1e-3


def test_a_token_without_weight_is_never_drawn():
    logits = torch.tensor([[0.0, 0.5, 0.0, 0.5, 0.0]]).log().repeat(4, 1)
    draws = [Draw(1.0, uniform=number) for number in (0.0, 0.5, 1 - 2**-24, 1.0)]
    assert CpuDevice().ops.choose_tokens(logits, draws)[0].tolist() == [1, 3, 3, 3]
    tokens, _ = ReferenceOps(logits.device).choose_tokens(logits * torch.arange(5, 0, -1), draws)
    assert set(tokens.tolist()) == {1, 3}


@given(
    prompt=st.lists(st.integers(0, 7), min_size=1, max_size=5),
    steps=st.lists(st.tuples(*[st.lists(st.integers(0, 7), max_size=4)] * 2, st.integers(0, 2))),
)
def test_counts_follow_new_tokens_drafts_and_dropped_tokens(prompt, steps):
    request = row(prompt, repetition_penalty=2.0).request
    for new, drafts, dropped in steps:
        request.follow_scheduler(max(request.output_len - dropped, 0), [])
        request.token_ids += new
        seen = request.rules.penalties(request.token_ids, drafts).seen.tolist()
        expected = dict.fromkeys(prompt, 0) | Counter(request.token_ids[len(prompt) :] + drafts)
        assert sorted(map(tuple, seen)) == sorted(expected.items())


def test_penalties_count_the_right_tokens(sample):
    penalties = {"repetition_penalty": 2.0, "frequency_penalty": 0.25, "presence_penalty": 0.5}
    logits = processed(sample, row([0, 5], [1, 1, 4], temperature=0, logprobs=8, **penalties))
    assert logits == [1.0, 0.5 - 1.0, 0.5, 0.0, -1.0 - 0.75, -2.0, -3.0, 1.5]


@pytest.mark.parametrize(
    ("settings", "output", "token"),
    [
        ({}, [], 0),
        ({"logit_bias": {6: 5.5}}, [], 6),
        ({"allowed_token_ids": [3, 2]}, [], 2),
        ({"bad_words": [[0], [4, 7]]}, [3], 7),
        ({"bad_words": [[0], [4, 7]]}, [3, 4], 1),
        ({"min_tokens": 2, "stop_token_ids": [0]}, [3], 7),
        ({"min_tokens": 2, "stop_token_ids": [0]}, [3, 3], 0),
        ({"mask": np.array([0b00101000], np.int32)}, [], 3),
        ({"mask": np.array([0b1000], np.int32), "min_tokens": 2, "stop_token_ids": [3]}, [], 3),
    ],
)
def test_greedy_choice_under_rules(sample, settings, output, token):
    tokens, _ = sample([row(temperature=0), row(output=output, temperature=0, **settings)])
    assert tokens == [0, token]


def test_extreme_rules_still_choose_the_likeliest(sample):
    tiny_penalty = row([1], repetition_penalty=1e-45, temperature=0.01)
    assert sample([tiny_penalty, row(logit_bias={4: math.inf})])[0] == [1, 4]


@pytest.mark.parametrize("penalty", [1e-320, 1e-45, 1e38, 1e308])
@pytest.mark.parametrize("temperature", [0, 0.01, 2])
@pytest.mark.parametrize("allowed", [[3], [1, 2], [4, 5]])
def test_no_penalty_lifts_a_ban_or_bans_everything(sample, penalty, temperature, allowed):
    rules = {"allowed_token_ids": allowed, "repetition_penalty": penalty}
    tokens, _ = sample([row(range(8), seed=n, temperature=temperature, **rules) for n in range(9)])
    assert set(tokens) <= set(allowed)


def test_broken_logits_yield_a_token_in_range(sample):
    tokens, _ = sample([row(), row(top_p=0.5, top_k=3), row(temperature=0)], LOGITS * math.nan)
    assert all(0 <= token < len(LOGITS) for token in tokens)


def test_raw_logprobs_ignore_the_rules(sample):
    rows = [row(), row(temperature=0, logit_bias={2: 9.0}, logprobs=2)]
    _, report = sample(rows)
    assert report.token_ids[1].tolist() == [2, 0, 7]
    assert report.scores[1] == pytest.approx(LOGITS.log_softmax(0)[[2, 0, 7]].numpy())
    assert report.ranks[1] == 4


def test_processed_logprobs_are_those_sampled_from(sample):
    _, report = sample([row(temperature=0.5, top_k=2, logprobs=3)], mode=ScoreMode(processed=True))
    expected = expected_probabilities(LOGITS, temperature=0.5, top_k=2)
    assert np.exp(report.scores[0, 1:]) == pytest.approx(expected[[0, 7, 1]].tolist())


def test_masked_tokens_are_never_sampled(sample):
    tokens, _ = sample([row(temperature=0)], masked=[0, 7])
    assert tokens == [1]
