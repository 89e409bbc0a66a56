"""The definition of the sampling ops."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from backend_plugin.core.sampling import LARGEST_LOGIT, Draw, Penalties

# Sorting the whole vocabulary is slow, so top-p first looks among this many likeliest tokens.
_NUCLEUS_SIZES = (128, 2048)


class SamplingOps:
    def mask_logits(self, logits: Tensor, bitmasks: Mapping[int, NDArray[np.int32]]) -> None:
        for row, words in bitmasks.items():
            allowed = np.unpackbits(words.view(np.uint8), count=logits.shape[1], bitorder="little")
            logits[row].masked_fill_(torch.from_numpy(allowed == 0).to(logits.device), -math.inf)

    def penalise_logits(self, logits: Tensor, penalties: Mapping[int, Penalties]) -> None:
        for row, (seen, repetition, frequency, presence) in penalties.items():
            tokens, counts = torch.from_numpy(seen).to(logits.device, torch.int64).T
            values = logits[row, tokens]
            if repetition != 1:
                scaled = torch.where(values > 0, values / repetition, values * repetition)
                bounded = scaled.clamp_(-LARGEST_LOGIT, LARGEST_LOGIT)
                values = torch.where(values == -math.inf, values, bounded)
            logits[row, tokens] = values - (counts * frequency + presence) * (counts > 0)

    def choose_tokens(
        self, logits: Tensor, draws: Sequence[Draw], keep_processed: bool = False
    ) -> tuple[Tensor, Tensor]:
        best, tokens = logits.max(1)
        if rows := [row for row, draw in enumerate(draws) if draw.temperature > 0]:
            own = [draws[row] for row in rows]
            weights = token_weights(logits if len(rows) == len(draws) else logits[rows], own)
            tokens[rows] = _invert(weights, [draw.uniform for draw in own])
            if keep_processed:
                cooled = logits[rows] / _column([draw.temperature for draw in own], logits)
                logits[rows] = cooled.masked_fill(weights == 0, -math.inf)
        return tokens, best


def token_weights(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """Each row's probabilities, not renormalised after min-p, top-k and top-p."""
    vocab = logits.shape[1]
    # Huge logits would overflow the division, and infinite ones the softmax.
    finite = logits.clamp(max=torch.finfo(logits.dtype).max)
    shifted = finite.sub_(finite.amax(1, keepdim=True))
    temperatures = _column([row.temperature for row in draws], logits)
    weights = shifted.div_(temperatures).softmax(1)
    if any(row.min_p for row in draws):
        min_p = _column([row.min_p for row in draws], logits)
        weights.masked_fill_(weights < weights.amax(1, keepdim=True) * min_p, 0)
    for row, draw in zip(weights, draws, strict=True):
        if 0 < draw.top_k < vocab:
            row.masked_fill_(row < row.topk(draw.top_k).values[-1], 0)
        if draw.top_p < 1:
            row.masked_fill_(row < _least_in_nucleus(row, draw.top_p), 0)
    return weights


def _invert(weights: Tensor, uniforms: Sequence[float]) -> Tensor:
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
