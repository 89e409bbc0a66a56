"""transformers, in float32, is the truth."""

import random
from functools import lru_cache

import torch

from tests.support.hub import loadable

# By folder: models that transformers can compute, but not load from that checkpoint.
ASSEMBLED = {}


@lru_cache(maxsize=2)
def true_model(model):
    from transformers import AutoModelForCausalLM

    if model in ASSEMBLED:
        return ASSEMBLED[model]
    # Only eager attention applies soft caps, but for Falcon some releases add ALiBi twice in it.
    attention = "sdpa" if "falcon-alibi" in model else "eager"
    return AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation=attention
    ).eval()


@torch.no_grad()
def true_logits(model, token_ids):
    """Row i scores the token after token_ids[i]."""
    return true_model(loadable(model))(torch.tensor([token_ids]), use_cache=False).logits[0].float()


def true_logprobs(model, token_ids):
    return true_logits(model, token_ids).log_softmax(-1)


def assert_matches_transformers(model, outputs, tolerance=1e-3):
    """Each token is the likeliest, and each reported logprob is right, within `tolerance`."""
    assert outputs
    for output in outputs:
        prompt, completion = output.prompt_token_ids, output.outputs[0]
        truth = true_logprobs(model, [*prompt, *completion.token_ids])
        assert len(completion.logprobs) == len(completion.token_ids) > 0
        for row, token in zip(truth[len(prompt) - 1 :], completion.token_ids, strict=False):
            assert row.max() - row[token] <= tolerance
        reported = list(enumerate(completion.logprobs, len(prompt) - 1))
        reported += enumerate((output.prompt_logprobs or [None])[1:])
        errors = [
            abs(score.logprob - truth[position, token].item())
            for position, scores in reported
            for token, score in scores.items()
        ]
        # Python's own max() would pass over a NaN.
        worst = torch.tensor(errors).max().item()
        assert worst <= tolerance, worst


def random_prompts(*lengths, vocab=500, seed=0):
    generator = random.Random(seed)
    return [[generator.randrange(10, vocab) for _ in range(length)] for length in lengths]
