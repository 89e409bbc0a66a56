"""Temperature, truncation and the random draw."""

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor

from backend_plugin.runner.sampling.settings import SamplingSettings

# Sorting the whole vocabulary is slow, so top-p first looks among this many likeliest tokens.
_NUCLEUS_SIZES = (128, 2048)


def uniform(seed: int, index: int) -> float:
    """The random number for a request's `index`th token.

    It depends on nothing else, so batching, preemption and speculation cannot shift the stream.
    """
    digest = hashlib.blake2b(f"{seed}:{index}".encode(), digest_size=4).digest()
    return (int.from_bytes(digest, "little") >> 8) / 2**24


def token_weights(logits: Tensor, settings: Sequence[SamplingSettings]) -> Tensor:
    """Each row's probabilities, not renormalised after min-p, top-k and top-p, in that order.

    A token that ties with one that is kept is kept too.
    """
    vocab = logits.shape[1]
    # Huge logits would overflow the division, and infinite ones the softmax.
    finite = logits.clamp(max=torch.finfo(logits.dtype).max)
    shifted = finite.sub_(finite.amax(1, keepdim=True))
    temperatures = _column([row.temperature for row in settings], logits)
    weights = shifted.div_(temperatures).softmax(1)
    if any(row.min_p for row in settings):
        min_p = _column([row.min_p for row in settings], logits)
        weights.masked_fill_(weights < weights.amax(1, keepdim=True) * min_p, 0)
    for row, setting in zip(weights, settings, strict=True):
        if 0 < setting.top_k < vocab:
            row.masked_fill_(row < row.topk(setting.top_k).values[-1], 0)
        if setting.top_p < 1:
            row.masked_fill_(row < _least_in_nucleus(row, setting.top_p), 0)
    return weights


def draw(weights: Tensor, uniforms: Sequence[float]) -> Tensor:
    """One token per row, by inverting the cumulative distribution."""
    cumulative = weights.cumsum(1)
    targets = _column(uniforms, weights) * cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, targets, right=True).clamp_(max=weights.shape[1] - 1)
    # Rounding can land on a token that has no weight.
    return torch.where(weights.gather(1, tokens)[:, 0] > 0, tokens[:, 0], weights.argmax(1))


def _least_in_nucleus(weights: Tensor, top_p: float) -> Tensor:
    needed = weights.sum() * top_p
    for size in (*_NUCLEUS_SIZES, len(weights)):
        likeliest = weights.topk(min(size, len(weights))).values
        short = int((likeliest.cumsum(0) < needed).sum())
        if short < len(likeliest):
            return likeliest[short]
    return likeliest[-1]


def _column(values: Sequence[float], like: Tensor) -> Tensor:
    return like.new_tensor(values).unsqueeze(1)


def likeliest_tokens(logits: Tensor) -> Tensor:
    """Each row's argmax. Of equal logits, the one with the lowest token id wins."""
    if logits.is_cpu:  # NumPy's argmax is faster than torch's
        return torch.from_numpy(logits.numpy().argmax(1))
    return logits.max(1).indices
