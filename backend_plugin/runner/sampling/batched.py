"""The sampling ops in plain torch, for an accelerator.

All rows are handled at once, nothing is read back, and every shape follows from that of the logits.
The logits may have rows of padding after those that are sampled.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from backend_plugin.core.sampling import LARGEST_LOGIT, Draw, Penalties

# The penalised tokens of all rows form one list, which is sent in pieces of this length.
_PENALTIES_AT_ONCE = 8192


class BatchedSampling:
    upload: Callable[[NDArray[Any]], Tensor]

    def mask_logits(self, logits: Tensor, bitmasks: Mapping[int, NDArray[np.int32]]) -> None:
        if not bitmasks:
            return
        rows, vocab = logits.shape
        words = np.full((rows, -(-vocab // 32), 1), -1, np.int32)
        for row, own in bitmasks.items():
            words[row] = 0
            words[row, : len(own), 0] = own[: words.shape[1]]
        bits = self.upload(words) & self.upload(np.int32(1) << np.arange(32, dtype=np.int32))
        logits.masked_fill_((bits == 0).flatten(1)[:, :vocab], -math.inf)

    def penalise_logits(self, logits: Tensor, penalties: Mapping[int, Penalties]) -> None:
        if not penalties:
            return
        places, terms = _penalty_list(penalties, logits.shape[1])
        flat = logits.flatten()  # a copy, if the vocabulary's padding has been cut off
        for start in range(0, len(places), _PENALTIES_AT_ONCE):
            # Padding repeats the last entry, and so writes the same value to the same place.
            piece = np.arange(start, start + _PENALTIES_AT_ONCE).clip(max=len(places) - 1)
            indices, (factors, losses) = self.upload(places[piece]), self.upload(terms[:, piece])
            values = flat.index_select(0, indices)
            scaled = torch.where(values > 0, values / factors, values * factors)
            is_left_alone = (values == -math.inf) | (factors == 1)
            values = torch.where(is_left_alone, values, scaled.clamp(-LARGEST_LOGIT, LARGEST_LOGIT))
            flat.index_copy_(0, indices, values - losses)
        if not logits.is_contiguous():
            logits.copy_(flat.view(logits.shape))

    def choose_tokens(
        self, logits: Tensor, draws: Sequence[Draw], keep_processed: bool = False
    ) -> tuple[Tensor, Tensor]:
        best, likeliest = logits.max(1)
        if not any(draw.temperature for draw in draws):
            return likeliest, best
        draws = [*draws, *[Draw()] * (len(logits) - len(draws))]
        samples, temperatures, min_p, uniforms = self._columns(
            [(one.temperature, one.temperature or 1, one.min_p, one.uniform) for one in draws]
        )
        # Huge logits would overflow the division, and infinite ones the subtraction.
        largest = torch.finfo(logits.dtype).max
        cooled = (logits.clamp(max=largest) - best[:, None].clamp(max=largest)) / temperatures
        if any(draw.min_p for draw in draws):
            cooled = cooled.masked_fill(cooled < min_p.log(), -math.inf)
        if any(draw.top_k or draw.top_p < 1 for draw in draws):
            cooled = cooled.masked_fill(cooled < self.least_kept(cooled, draws), -math.inf)
        weights = cooled.exp()
        cumulative = weights.cumsum(1)
        passed = (cumulative <= uniforms * cumulative[:, -1:]).sum(1, True, dtype=torch.int32)
        tokens = passed.long().clamp(max=logits.shape[1] - 1)
        # Rounding can land on a token that has no weight.
        is_drawn = (weights.gather(1, tokens) > 0) & (samples > 0)
        if keep_processed:
            processed = (logits / temperatures).masked_fill(weights == 0, -math.inf)
            logits.copy_(torch.where(samples > 0, processed, logits))
        return torch.where(is_drawn[:, 0], tokens[:, 0], likeliest), best

    def least_kept(self, cooled: Tensor, draws: Sequence[Draw]) -> Tensor:
        """[rows, 1]: the lowest logit that top-k and top-p keep. Each row's highest is 0."""
        vocab = cooled.shape[1]
        last = np.array([[min(draw.top_k or vocab, vocab) - 1] for draw in draws], np.int64)
        (top_p,) = self._columns([(draw.top_p,) for draw in draws])
        ordered = cooled.sort(1, descending=True).values
        by_count = ordered.gather(1, self.upload(last))
        cumulative = ordered.exp().masked_fill(ordered < by_count, 0).cumsum(1)
        short = (cumulative < top_p * cumulative[:, -1:]).sum(1, True, dtype=torch.int32)
        by_share = ordered.gather(1, short.long().clamp(max=vocab - 1))
        return torch.where(top_p < 1, torch.maximum(by_share, by_count), by_count)

    def _columns(self, rows: Sequence[Sequence[float]]) -> Sequence[Tensor]:
        """One upload for all of a table's columns. Each is float32 [rows, 1]."""
        return self.upload(np.array(rows, np.float32).T[..., None].copy()).unbind(0)


def _penalty_list(
    penalties: Mapping[int, Penalties], vocab: int
) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """Each seen token's place in the flat logits, and [2, tokens] of its factor and its loss."""
    places, terms = [], []
    for row, (seen, repetition, frequency, presence) in penalties.items():
        tokens, counts = seen.T
        places.append(tokens.astype(np.int64) + row * vocab)
        losses = (counts * frequency + presence) * (counts > 0)
        terms.append(np.stack([np.full(len(seen), repetition), losses]))
    return np.concatenate(places), np.concatenate(terms, 1).astype(np.float32)
