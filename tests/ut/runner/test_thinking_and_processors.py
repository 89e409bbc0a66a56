"""Thinking budgets and logits processors, where an engine cannot easily reach a case."""

import math
import re

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from backend_plugin.devices.cpu.device import CpuDevice
from backend_plugin.runner.request import Request
from backend_plugin.runner.sampler import Row, Sampler
from backend_plugin.runner.sampling.logit_parts import logits_in_parts
from backend_plugin.runner.sampling.logprobs import ScoreMode
from backend_plugin.runner.sampling.settings import SamplingSettings
from backend_plugin.runner.sampling.thinking import ThinkingBudget, ThinkingMarkers

MARKERS = ThinkingMarkers(start=[1, 2], end=[3, 4], forced_end=[5, 3, 4])
PIECES = st.lists(st.sampled_from([[1, 2], [3, 4], [5, 3], [0], [0, 0], [1], [2], [3], [4], [5]]))


def forced_by_the_text(tokens, budget):
    text = "".join(map(str, tokens))
    _, opened, reasoning = text.rpartition("12")
    if not opened or "34" in reasoning or len(reasoning) < budget:
        return None
    return {"53": 4, "5": 3, "": 5}[re.search("(53|5|)$", text)[0]]


@given(PIECES, st.integers(0, 5), st.integers(1, 4))
def test_markers_are_found_across_steps_and_in_drafts(pieces, budget, stride):
    tokens = [1, *(token for piece in pieces for token in piece)]
    thinking = ThinkingBudget(budget, MARKERS)
    for known in range(1, len(tokens) + 1, stride):
        # The first drafts end the reasoning, and are then rejected.
        for drafts in ([3, 4], [], *(tokens[known : known + count] for count in (1, 2, 3))):
            expected = forced_by_the_text(tokens[:known] + drafts, budget)
            assert thinking.forced_token(tokens[:known], drafts) == expected


def spent_request(tokens, **settings):
    sampling = SamplingSettings(thinking_budget=0, thinking_markers=MARKERS, **settings)
    return Request("id", tokens, 2, sampling, [])


def test_a_spent_budget_beats_the_requests_rules_but_waits_for_its_grammar():
    request = spent_request([1, 2], logit_bias={7: 1e30}, bad_words=[[5]])
    rows = [Row(request), Row(request, grammar_mask=np.array([0b1000_0001], np.int32))]
    tokens, _, _ = Sampler(CpuDevice().ops, ScoreMode()).choose(torch.zeros(2, 8), rows)
    assert tokens.tolist() == [5, 7]


def test_a_budget_forgets_the_tokens_that_the_scheduler_dropped():
    request = spent_request([1, 2, 3, 4])
    assert request.thinking.forced_token(request.token_ids, []) is None
    request.follow_scheduler(0, [])
    assert request.thinking.forced_token(request.token_ids, []) == 5


def test_joined_rows_stay_in_one_part():
    hidden = torch.arange(300.0).unsqueeze(1)
    joined = {row for row in range(300) if row % 5}
    parts = list(logits_in_parts(hidden, torch.neg, joined))
    assert math.gcd(*(rows.start for rows, _ in parts)) % 5 == 0
    assert all(torch.equal(logits, -hidden[rows]) for rows, logits in parts)
    assert torch.equal(torch.cat([logits for _, logits in parts]), -hidden)
