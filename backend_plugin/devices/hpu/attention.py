"""FusedSDPA for prefill, and flat paged attention for decode.

Whole blocks are read, including their padding and stale slots. Those are zeroed as well as masked,
because a stale NaN times an attention weight of zero is still NaN.

A cache is flat, [slots, kv_heads, size], and is written as it is. Intel's compiler would copy all
of it for a write through a view. The ops also take a cache in blocks, as the self-test's is.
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
    EncoderMetadata,
    FlatMetadata,
    PrefillMetadata,
    plan_attention,
)
from backend_plugin.devices.hpu.fallback import note_fallback
from backend_plugin.devices.hpu.masks import FlatMasks, PrefillMasks
from backend_plugin.devices.hpu.pieces import upload
from backend_plugin.devices.hpu.vendor import Bridge
from backend_plugin.devices.reference.attention import Cache
from backend_plugin.runner.padding import join

# Bounds the score matrix of a prefill in plain torch.
_QUERIES_AT_ONCE = 256
_LOWEST = torch.finfo(torch.float32).min

# Given a function that selects from [slots, kv_heads, size], this returns the selected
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
            _by_slot(part).index_copy_(0, plan.slots, rows)

    def paged_attention(
        self,
        out: Tensor,
        query: Tensor,
        cache: Cache,
        plan: DeviceMetadata,
        options: AttentionOptions,
    ) -> None:
        keys, values = map(_by_slot, cache)
        out.copy_(self._attend(query, lambda pick: (pick(keys), pick(values)), plan, options))

    def plan_encoder_attention(self, starts: NDArray[np.int32], tokens: int) -> DeviceMetadata:
        sequences = np.searchsorted(starts, np.arange(tokens), side="right")
        return EncoderMetadata(upload(sequences, self.device))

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
        out.copy_(self._fused(query, key, value, plan.masks(window, query.dtype), scale))

    def write_latent_cache(self, cache: Tensor, latent: Tensor, plan: DeviceMetadata) -> None:
        _latents_by_slot(cache).index_copy_(0, plan.slots, latent[:, None])

    def latent_attention(
        self, query: Tensor, cache: Tensor, plan: DeviceMetadata, scale: float, value_size: int
    ) -> Tensor:
        def read(pick: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
            latents = pick(_latents_by_slot(cache))
            return latents, latents[..., :value_size]

        return self._attend(query, read, plan, AttentionOptions(scale))

    def _attend(
        self, query: Tensor, read: _Read, plan: AttentionMetadata, options: AttentionOptions
    ) -> Tensor:
        pieces = zip(plan.pieces, plan.masks(options.window, query.dtype), strict=True)
        return join(
            [
                _attend_flat(query[piece.tokens], read, piece, masks, options)
                if isinstance(piece, FlatMetadata)
                else self._prefill(query[piece.tokens], read, plan, piece, masks, options)
                for piece, masks in pieces
            ]
        )

    def _prefill(
        self,
        query: Tensor,
        read: _Read,
        plan: AttentionMetadata,
        piece: PrefillMetadata,
        masks: PrefillMasks,
        options: AttentionOptions,
    ) -> Tensor:
        if (blocks := piece.blocks) is None:
            key, value = read(lambda part: part.index_select(0, plan.slots[piece.tokens]))
        else:
            key, value = read(lambda part: _gather(part, blocks, plan.block_size).flatten(0, 1))
        key, value = (x.masked_fill(masks.unused, 0) for x in (key, value))

        if case := _beyond_fused_sdpa(key, value, options):
            note_fallback("FusedSDPA", case)
            by_query = (query, piece.positions, masks.bias[0, 0])
            parts = zip(*(x.split(_QUERIES_AT_ONCE) for x in by_query), strict=True)
            return join(
                [_attend_plainly(x, key, value, at, bias, options) for x, at, bias in parts]
            )
        is_causal = blocks is None and not 0 < options.window < len(query)
        return self._fused(query, key, value, None if is_causal else masks.bias, options.scale)

    def _fused(
        self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float
    ) -> Tensor:
        """Without a `bias`, the mask is the causal one."""
        query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
        return self.bridge.attention(query, key, value, bias, scale)[0].transpose(0, 1)


def _by_slot(part: Tensor) -> Tensor:
    return part if part.dim() == 3 else part.flatten(0, 1)


def _latents_by_slot(cache: Tensor) -> Tensor:
    return cache if cache.dim() == 3 else cache.view(-1, 1, cache.shape[-1])


def _gather(part: Tensor, blocks: Tensor, block_size: int) -> Tensor:
    return part.view(-1, block_size, *part.shape[1:]).index_select(0, blocks)


def _beyond_fused_sdpa(key: Tensor, value: Tensor, options: AttentionOptions) -> str | None:
    if options.soft_cap:
        return "attention with a soft cap"
    if options.sinks is not None:
        return "attention with sinks"
    if options.alibi_slopes is not None:
        return "attention with ALiBi"
    return None if key.shape == value.shape else "attention whose keys and values differ in size"


def _scale_and_cap(products: Tensor, options: AttentionOptions) -> Tensor:
    scores = products.float() * options.scale
    return options.soft_cap * (scores / options.soft_cap).tanh() if options.soft_cap else scores


def _by_kv_head(x: Tensor, matrices: Tensor) -> Tensor:
    """[..., heads, rows, n] times [..., kv_heads, n, m], without repeating the latter."""
    grouped = x.reshape(*matrices.shape[:-2], -1, x.shape[-1])
    return (grouped @ matrices).view(*x.shape[:-1], -1)


def _attend_plainly(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    positions: Tensor,
    bias: Tensor,
    options: AttentionOptions,
) -> Tensor:
    products = _by_kv_head(query.transpose(0, 1).float(), key.permute(1, 2, 0).float())
    scores = _scale_and_cap(products, options) + bias
    if options.alibi_slopes is not None:
        behind = positions[:, None] - torch.arange(len(key), device=key.device)
        scores = scores - options.alibi_slopes[:, None, None] * behind
    if options.sinks is not None:
        scores = torch.cat([scores, options.sinks[:, None, None].expand(-1, len(query), 1)], -1)
    weights = scores.softmax(-1)[..., : len(key)]
    return _by_kv_head(weights, value.transpose(0, 1).float()).transpose(0, 1).to(query.dtype)


def _attend_flat(
    query: Tensor, read: _Read, plan: FlatMetadata, masks: FlatMasks, options: AttentionOptions
) -> Tensor:
    """Attend each block with the queries of its request, then combine each request's blocks.

    The products with the keys and the values are in the cache's dtype, since a float32 copy of
    those would be twice their size. The rest is in float32.
    """
    key, value = read(lambda part: _gather(part, plan.blocks, plan.block_size))
    value = value.masked_fill(masks.unused, 0)
    queries = query.index_select(0, plan.queries.flatten()).unflatten(0, plan.queries.shape)
    products = _by_kv_head(queries.transpose(1, 2), key.permute(0, 2, 3, 1))
    scores = _scale_and_cap(products, options)  # [blocks, heads, width, keys]
    if options.alibi_slopes is not None:
        scores = scores - options.alibi_slopes[:, None, None] * plan.behind()[:, None]
    scores = scores.masked_fill(masks.hidden, -math.inf)

    # Peaks start finite, so that a fully masked padding block gets weights of zero and not NaN.
    block_peaks = scores.amax(3, keepdim=True)
    peaks = scores.new_full((plan.requests + 1, *block_peaks.shape[1:]), _LOWEST)
    owners = plan.owners[:, None, None, None].expand_as(block_peaks)
    peaks = peaks.scatter_reduce(0, owners, block_peaks, "amax")
    weights = (scores - peaks.index_select(0, plan.owners)).exp()
    mixed = _by_kv_head(weights.to(value.dtype), value.transpose(1, 2))
    shares = torch.cat([mixed.float(), weights.sum(3, True)], 3)

    sums = _sum_by_owner(shares, masks.owns)
    total = sums[..., -1:]
    if options.sinks is not None:
        total = total + (options.sinks[:, None, None] - peaks[:-1]).exp()
    by_cell = (sums[..., :-1] / total).transpose(1, 2).flatten(0, 1)
    return by_cell.index_select(0, plan.cells).to(query.dtype)


def _sum_by_owner(shares: Tensor, owns: Tensor) -> Tensor:
    """Add up each request's blocks, as a product with a one-hot matrix.

    In that product one request's NaN would spread to all the others. So values that are not finite
    are zeroed and flagged first, and only the flagged requests get NaN afterwards.
    """
    broken = ~shares.isfinite().all(-1, keepdim=True)
    flagged = torch.cat([shares.masked_fill(broken, 0), broken.float()], -1)
    sums = (owns @ flagged.flatten(1)).unflatten(1, flagged.shape[1:])
    return sums[..., :-1].masked_fill(sums[..., -1:] > 0, math.nan)
