"""The definition of sparse latent attention, one token at a time."""

import math
from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from backend_plugin.core.ops import NO_KEY
from backend_plugin.devices.reference.attention import PagedBatch


class SparseOps:
    def choose_keys(
        self, query: Tensor, weights: Tensor, cache: Tensor, plan: PagedBatch, count: int
    ) -> Tensor:
        chosen = query.new_full((len(query), count), NO_KEY, dtype=torch.int32)
        for token, keys in _visible_rows(cache, plan):
            scores = weights[token].float() @ (query[token].float() @ keys.T).relu()
            scores = scores.masked_fill(scores.isnan(), -math.inf)
            best = scores.argsort(descending=True, stable=True)[:count]
            chosen[token, : len(best)] = best.sort().values
        return chosen

    def sparse_latent_attention(
        self,
        query: Tensor,
        cache: Tensor,
        chosen: Tensor,
        plan: PagedBatch,
        scale: float,
        value_size: int,
    ) -> Tensor:
        out = query.new_empty(*query.shape[:2], value_size)
        for token, visible in _visible_rows(cache, plan):
            latents = visible[chosen[token][chosen[token] != NO_KEY]]
            scores = query[token].float() @ latents.T * scale
            out[token] = scores.softmax(-1) @ latents[:, :value_size]
        return out


def _visible_rows(cache: Tensor, plan: PagedBatch) -> Iterator[tuple[int, Tensor]]:
    """Each token's index in the step, and its request's cached rows up to its own, in float32."""
    spans, lengths = pairwise(plan.step.query_starts.tolist()), plan.step.seq_lens.tolist()
    for blocks, (start, stop), length in zip(plan.block_table, spans, lengths, strict=True):
        rows = cache[blocks[: math.ceil(length / cache.shape[2])], 0].flatten(0, 1).float()
        for token in range(start, stop):
            yield token, rows[: length - (stop - token) + 1]
