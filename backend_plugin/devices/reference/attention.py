"""The definition of attention over the paged cache."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from backend_plugin.core.masks import full_mask
from backend_plugin.core.ops import AttentionOptions
from backend_plugin.core.plan import GroupPlan, StepPlan

# A long prompt is attended in pieces of this many queries, which bounds its score matrix.
_QUERIES_AT_ONCE = 256

Cache = Tensor | Sequence[Tensor]


@dataclass(frozen=True)
class PagedBatch:
    """The attention metadata of one cache group: the step plan's arrays, on the device."""

    step: StepPlan  # as the group sees it
    block_table: Tensor
    slots: Tensor
    query_starts: Tensor
    seq_lens: Tensor


class AttentionOps:
    """If the KV cache is one tensor, each token's row holds its key and then its value."""

    device: torch.device

    def cache_tiles(self, cache: Cache, tokens: int) -> tuple[Tensor, ...]:
        if isinstance(cache, Tensor):
            return (cache.unflatten(2, (-1, tokens)).transpose(1, 2),)
        return tuple(part.unflatten(1, (-1, tokens)).transpose(2, 3) for part in cache)

    def plan_attention(self, step: StepPlan, group: GroupPlan) -> PagedBatch:
        step = step.seen_by(group)
        arrays = (group.block_table, group.slots, step.query_starts, step.seq_lens)
        return PagedBatch(step, *(torch.from_numpy(array).to(self.device) for array in arrays))

    def write_kv_cache(self, cache: Cache, key: Tensor, value: Tensor, plan: PagedBatch) -> None:
        for part, rows in zip(_keys_and_values(cache, key.shape[2]), (key, value), strict=True):
            part[plan.slots // part.shape[1], plan.slots % part.shape[1]] = rows

    def paged_attention(
        self, out: Tensor, query: Tensor, cache: Cache, plan: PagedBatch, options: AttentionOptions
    ) -> None:
        self._attend_in_pieces(out, query, _keys_and_values(cache, query.shape[2]), plan, options)

    def lookahead_attention(
        self,
        out: Tensor,
        query: Tensor,
        cache: Cache,
        lookahead: Tensor,
        plan: PagedBatch,
        options: AttentionOptions,
    ) -> None:
        parts = _keys_and_values(cache, query.shape[2])
        self._attend_in_pieces(out, query, parts, plan, options, lookahead)

    def write_latent_cache(self, cache: Tensor, latent: Tensor, plan: PagedBatch) -> None:
        block_size = cache.shape[2]
        cache[plan.slots // block_size, 0, plan.slots % block_size] = latent

    def latent_attention(
        self, query: Tensor, cache: Tensor, plan: PagedBatch, scale: float, value_size: int
    ) -> Tensor:
        out = query.new_empty(*query.shape[:2], value_size)
        latents = cache.transpose(1, 2)
        parts = (latents, latents[..., :value_size])
        self._attend_in_pieces(out, query, parts, plan, AttentionOptions(scale))
        return out

    def _attend_in_pieces(
        self,
        out: Tensor,
        query: Tensor,
        parts: Sequence[Tensor],
        plan: PagedBatch,
        options: AttentionOptions,
        lookahead: Tensor | None = None,
    ) -> None:
        block_size, starts = parts[0].shape[1], plan.step.query_starts.tolist()
        for request, seq_len in enumerate(plan.step.seq_lens.tolist()):
            end = starts[request + 1]
            for start in range(starts[request], end, _QUERIES_AT_ONCE):
                stop = min(start + _QUERIES_AT_ONCE, end)
                first_query, end_query = seq_len - (end - start), seq_len - (end - stop)
                # Blocks behind the window may have gone to another request.
                first_key = max(0, first_query - options.window + 1) if options.window else 0
                ahead = None if lookahead is None else lookahead[start:stop]
                end_key = end_query if ahead is None else end_query + int(ahead[-1])
                keys = torch.arange(first_key, end_key, device=self.device)
                blocks = plan.block_table[request, keys // block_size]
                key, value = (part[blocks, keys % block_size] for part in parts)
                # Counted from the first key that is read.
                positions = range(first_query - first_key, end_query - first_key)
                out[start:stop] = _attend(query[start:stop], key, value, positions, options, ahead)


def _keys_and_values(cache: Cache, key_size: int) -> Sequence[Tensor]:
    """Views of the keys and of the values, each [blocks, block_size, kv_heads, size]."""
    if isinstance(cache, Tensor):
        return cache.transpose(1, 2).tensor_split([key_size], 3)
    return cache


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    positions: range,
    options: AttentionOptions,
    lookahead: Tensor | None,
) -> Tensor:
    """`positions` are the queries' places among the keys."""
    kv_heads, key, value = key.shape[1], key.float(), value.float()
    grouped = query.float().unflatten(1, (kv_heads, -1))
    scores = torch.einsum("qhgd,khd->hgqk", grouped, key).flatten(0, 1) * options.scale
    if options.soft_cap:
        scores = options.soft_cap * (scores / options.soft_cap).tanh()
    if options.alibi_slopes is not None:
        places = torch.arange(len(key), device=key.device)
        scores -= options.alibi_slopes[:, None, None] * (places[positions, None] - places)
    scores += full_mask(
        positions,
        [len(key)],
        scores.dtype,
        window=options.window,
        lookahead=lookahead,
        device=key.device,
    )
    if options.sinks is not None:
        scores = torch.cat([scores, options.sinks[:, None, None].expand(-1, len(query), 1)], -1)
    weights = scores.softmax(-1)[..., : len(key)].unflatten(0, (kv_heads, -1))
    return torch.einsum("hgqk,khd->qhgd", weights, value).flatten(1, 2)
