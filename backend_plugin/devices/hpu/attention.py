"""FusedSDPA for prefill, and flat paged attention for decode.

Whole blocks are read, including their padding and stale slots. Those are zeroed as well as masked,
because a stale NaN times an attention weight of zero is still NaN.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from backend_plugin.core.ops import AttentionOptions
from backend_plugin.core.plan import DeviceMetadata, GroupPlan, StepPlan
from backend_plugin.devices.hpu.attention_metadata import (
    AttentionMetadata,
    FlatMetadata,
    PrefillMetadata,
    plan_attention,
)
from backend_plugin.devices.hpu.fallback import note_fallback
from backend_plugin.devices.hpu.pieces import upload
from backend_plugin.devices.hpu.vendor import Bridge
from backend_plugin.devices.reference.attention import Cache
from backend_plugin.runner.padding import join

# Bounds the score matrix of a prefill in plain torch.
_QUERIES_AT_ONCE = 256
_LOWEST = torch.finfo(torch.float32).min

# Given a function that selects from [blocks, block_size, kv_heads, size], this returns the selected
# keys and values. It hides whether the cache is a pair of tensors or one tensor of latents.
_Read = Callable[[Callable[[Tensor], Tensor]], tuple[Tensor, Tensor]]


class AttentionOps:
    device: torch.device
    bridge: Bridge

    def plan_attention(self, step: StepPlan, group: GroupPlan) -> DeviceMetadata:
        return plan_attention(step, group, self.device)

    def write_kv_cache(
        self, cache: Cache, key: Tensor, value: Tensor, plan: DeviceMetadata
    ) -> None:
        for part, rows in zip(cache, (key, value), strict=True):
            part.flatten(0, 1).index_copy_(0, plan.slots, rows)

    def paged_attention(
        self,
        out: Tensor,
        query: Tensor,
        cache: Cache,
        plan: DeviceMetadata,
        options: AttentionOptions,
    ) -> None:
        keys, values = cache
        out.copy_(self._attend(query, lambda pick: (pick(keys), pick(values)), plan, options))

    def plan_encoder_attention(self, starts: NDArray[np.int32], tokens: int) -> DeviceMetadata:
        """The number of each token's sequence. The padding forms one more."""
        return upload(np.searchsorted(starts, np.arange(tokens), side="right"), self.device)

    def encoder_attention(
        self,
        out: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        plan: DeviceMetadata,
        scale: float,
        window: int = 0,
    ) -> None:
        hidden = plan[:, None] != plan
        if window:
            places = torch.arange(len(query), device=query.device)
            hidden = hidden | ((places[:, None] - places).abs() >= window)
        out.copy_(self._fused(query, key, value, hidden, scale))

    def write_latent_cache(self, cache: Tensor, latent: Tensor, plan: DeviceMetadata) -> None:
        cache.flatten(0, 2).index_copy_(0, plan.slots, latent)

    def latent_attention(
        self, query: Tensor, cache: Tensor, plan: DeviceMetadata, scale: float, value_size: int
    ) -> Tensor:
        def read(pick: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
            latents = pick(cache.transpose(1, 2))
            return latents, latents[..., :value_size]

        return self._attend(query, read, plan, AttentionOptions(scale))

    def _attend(
        self, query: Tensor, read: _Read, plan: AttentionMetadata, options: AttentionOptions
    ) -> Tensor:
        return join(
            [
                _attend_flat(query[piece.tokens], read, piece, options)
                if isinstance(piece, FlatMetadata)
                else self._prefill(query[piece.tokens], read, plan.slots, piece, options)
                for piece in plan.pieces
            ]
        )

    def _prefill(
        self,
        query: Tensor,
        read: _Read,
        slots: Tensor,
        plan: PrefillMetadata,
        options: AttentionOptions,
    ) -> Tensor:
        positions, blocks, window = plan.positions, plan.blocks, options.window
        if blocks is None:
            key, value = read(lambda part: part.flatten(0, 1).index_select(0, slots[plan.tokens]))
        else:
            key, value = read(lambda part: part.index_select(0, blocks).flatten(0, 1))
        places = torch.arange(len(key), device=key.device)
        unused = places > positions[-1:]
        if window:
            unused = unused | (places <= positions[:1] - window)
        key, value = (x.masked_fill(unused[:, None, None], 0) for x in (key, value))

        if case := _beyond_fused_sdpa(key, value, options):
            note_fallback("FusedSDPA", case)
            parts = zip(
                query.split(_QUERIES_AT_ONCE), positions.split(_QUERIES_AT_ONCE), strict=True
            )
            return join(
                [_attend_plainly(x, key, value, at[:, None] - places, options) for x, at in parts]
            )
        is_causal = blocks is None and not 0 < window < len(query)
        hidden = None if is_causal else _hidden(positions[:, None] - places, window)
        return self._fused(query, key, value, hidden, options.scale)

    def _fused(
        self, query: Tensor, key: Tensor, value: Tensor, hidden: Tensor | None, scale: float
    ) -> Tensor:
        """`hidden` is [queries, keys], or None for the causal mask."""
        mask = None
        if hidden is not None:
            hidden = hidden[None, None]
            mask = torch.zeros_like(hidden, dtype=query.dtype).masked_fill(hidden, -math.inf)
        query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
        return self.bridge.attention(query, key, value, mask, scale)[0].transpose(0, 1)


def _beyond_fused_sdpa(key: Tensor, value: Tensor, options: AttentionOptions) -> str | None:
    if options.soft_cap:
        return "attention with a soft cap"
    if options.sinks is not None:
        return "attention with sinks"
    if options.alibi_slopes is not None:
        return "attention with ALiBi"
    return None if key.shape == value.shape else "attention whose keys and values differ in size"


def _hidden(behind: Tensor, window: int) -> Tensor:
    """`behind` is how far each key lies behind each query."""
    return (behind < 0) | (behind >= window) if window else behind < 0


def _finish_scores(products: Tensor, behind: Tensor, options: AttentionOptions) -> Tensor:
    """Scale, cap, bias and mask `products`, which are [..., heads, queries, keys]."""
    scores = products * options.scale
    if options.soft_cap:
        scores = options.soft_cap * (scores / options.soft_cap).tanh()
    if options.alibi_slopes is not None:
        scores = scores - options.alibi_slopes[:, None, None] * behind
    return scores.masked_fill(_hidden(behind, options.window), -math.inf)


def _by_kv_head(x: Tensor, matrices: Tensor) -> Tensor:
    """[..., heads, rows, n] times [..., kv_heads, n, m], without repeating the latter."""
    grouped = x.float().reshape(*matrices.shape[:-2], -1, x.shape[-1])
    return (grouped @ matrices.float()).view(*x.shape[:-1], -1)


def _attend_plainly(
    query: Tensor, key: Tensor, value: Tensor, behind: Tensor, options: AttentionOptions
) -> Tensor:
    products = _by_kv_head(query.transpose(0, 1), key.permute(1, 2, 0))
    scores = _finish_scores(products, behind, options)
    if options.sinks is not None:
        scores = torch.cat([scores, options.sinks[:, None, None].expand(-1, len(query), 1)], -1)
    weights = scores.softmax(-1)[..., : len(key)]
    return _by_kv_head(weights, value.transpose(0, 1)).transpose(0, 1).to(query.dtype)


def _attend_flat(
    query: Tensor, read: _Read, plan: FlatMetadata, options: AttentionOptions
) -> Tensor:
    """Attend each block with the queries of its request, then combine each request's blocks."""
    key, value = read(lambda part: part.index_select(0, plan.blocks))
    behind = plan.distances[..., None] - torch.arange(key.shape[1], device=key.device)
    value = value.masked_fill(_hidden(behind, options.window).all(1)[..., None, None], 0)
    queries = query.index_select(0, plan.queries.flatten()).unflatten(0, plan.queries.shape)
    products = _by_kv_head(queries.transpose(1, 2), key.permute(0, 2, 3, 1))
    scores = _finish_scores(products, behind[:, None], options)  # [blocks, heads, width, keys]

    # Peaks start finite, so that a fully masked padding block gets weights of zero and not NaN.
    block_peaks = scores.amax(3, keepdim=True)
    peaks = scores.new_full((plan.requests + 1, *block_peaks.shape[1:]), _LOWEST)
    owners = plan.owners[:, None, None, None].expand_as(block_peaks)
    peaks = peaks.scatter_reduce(0, owners, block_peaks, "amax")
    weights = (scores - peaks.index_select(0, plan.owners)).exp()
    shares = torch.cat([_by_kv_head(weights, value.transpose(1, 2)), weights.sum(3, True)], 3)

    sums = _sum_by_owner(shares, plan)
    total = sums[..., -1:]
    if options.sinks is not None:
        total = total + (options.sinks[:, None, None] - peaks[:-1]).exp()
    by_cell = (sums[..., :-1] / total).transpose(1, 2).flatten(0, 1)
    return by_cell.index_select(0, plan.cells).to(query.dtype)


def _sum_by_owner(shares: Tensor, plan: FlatMetadata) -> Tensor:
    """Add up each request's blocks, as a product with a one-hot matrix.

    In that product one request's NaN would spread to all the others. So values that are not finite
    are zeroed and flagged first, and only the flagged requests get NaN afterwards.
    """
    broken = ~shares.isfinite().all(-1, keepdim=True)
    flagged = torch.cat([shares.masked_fill(broken, 0), broken.float()], -1)
    owns = torch.arange(plan.requests, device=shares.device)[:, None] == plan.owners
    sums = (owns.float() @ flagged.flatten(1)).unflatten(1, flagged.shape[1:])
    return sums[..., :-1].masked_fill(sums[..., -1:] > 0, math.nan)
