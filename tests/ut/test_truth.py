"""The comparison that most end-to-end tests rest on can fail."""

import math
from types import SimpleNamespace

import pytest
import torch

from tests.support import truth

ROW = torch.tensor([2.0, 0.0]).log_softmax(0)


@pytest.mark.parametrize("error", [0.01, math.nan])
def test_one_wrong_logprob_among_right_ones_is_noticed(monkeypatch, error):
    monkeypatch.setattr(truth, "true_logprobs", lambda _, tokens: ROW.repeat(len(tokens), 1))
    scores = [{0: SimpleNamespace(logprob=ROW[0].item())} for _ in range(3)]
    completion = SimpleNamespace(token_ids=[0, 0, 0], logprobs=scores)
    output = SimpleNamespace(prompt_token_ids=[1], prompt_logprobs=None, outputs=[completion])
    truth.assert_matches_transformers("any", [output])
    scores[1][0].logprob += error
    with pytest.raises(AssertionError, match=r"nan|0\.01|0\.009"):
        truth.assert_matches_transformers("any", [output])
