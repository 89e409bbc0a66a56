"""The definition of every op, in plain torch. Arithmetic is in float32."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from backend_plugin.core.ops import Activation, AttentionOptions
from backend_plugin.core.plan import GroupPlan, StepPlan

_ACTIVATIONS = {
    Activation.SILU: partial(functional.silu),
    Activation.GELU: partial(functional.gelu),
    Activation.GELU_TANH: partial(functional.gelu, approximate="tanh"),
}

# Bounds the score matrix of a long prompt.
_QUERIES_AT_ONCE = 256


@dataclass(frozen=True)
class PagedBatch:
    """A step's plan for one cache group, with its arrays on the device."""

    step: StepPlan
    block_table: Tensor
    slots: Tensor
    query_starts: Tensor
    seq_lens: Tensor


class ReferenceOps:
    """In the cache, each token's row is its key and then its value."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def plan_attention(self, step: StepPlan, group: GroupPlan) -> PagedBatch:
        arrays = (group.block_table, group.slots, step.query_starts, step.seq_lens)
        return PagedBatch(step, *(torch.from_numpy(array).to(self.device) for array in arrays))

    def write_kv_cache(self, cache: Tensor, key: Tensor, value: Tensor, plan: PagedBatch) -> None:
        block_size = cache.shape[2]
        cache[plan.slots // block_size, :, plan.slots % block_size] = torch.cat([key, value], -1)

    def paged_attention(
        self, out: Tensor, query: Tensor, cache: Tensor, plan: PagedBatch, options: AttentionOptions
    ) -> None:
        block_size, starts = cache.shape[2], plan.step.query_starts.tolist()
        for request, seq_len in enumerate(plan.step.seq_lens.tolist()):
            end = starts[request + 1]
            for start in range(starts[request], end, _QUERIES_AT_ONCE):
                stop = min(start + _QUERIES_AT_ONCE, end)
                first_query, end_query = seq_len - (end - start), seq_len - (end - stop)
                # Blocks behind the window may have gone to another request.
                first_key = max(0, first_query - options.window + 1) if options.window else 0
                keys = torch.arange(first_key, end_query, device=self.device)
                rows = cache[plan.block_table[request, keys // block_size], :, keys % block_size]
                distances = keys[first_query - first_key :, None] - keys
                out[start:stop] = _attend(query[start:stop], rows, distances, options)

    def rms_norm(
        self,
        x: Tensor,
        weight: Tensor | None,
        epsilon: float,
        residual: Tensor | None = None,
        weight_offset: float = 0.0,
    ) -> Tensor:
        wide = (x if residual is None else residual.add_(x)).float()
        normal = wide * (wide.square().mean(-1, keepdim=True) + epsilon).rsqrt()
        return (normal if weight is None else normal * (weight.float() + weight_offset)).to(x.dtype)

    def rotary_embedding(
        self,
        positions: Tensor,
        query: Tensor,
        key: Tensor | None,
        cos_sin: Tensor,
        head_size: int,
        neox_style: bool,
    ) -> None:
        size = cos_sin.shape[1]
        cos, sin = cos_sin[positions, None].float().chunk(2, -1)
        if neox_style:
            first, second = slice(0, size // 2), slice(size // 2, size)
        else:
            first, second = slice(0, size, 2), slice(1, size, 2)
        for tensor in (query,) if key is None else (query, key):
            heads = tensor if tensor.dim() == 3 else tensor.unflatten(1, (-1, head_size))
            x, y = heads[..., first].float(), heads[..., second].float()
            heads[..., first], heads[..., second] = x * cos - y * sin, y * cos + x * sin

    def gated_activation(self, x: Tensor, activation: Activation) -> Tensor:
        gate, up = x.float().chunk(2, -1)
        return (_ACTIVATIONS[activation](gate) * up).to(x.dtype)


def _attend(query: Tensor, rows: Tensor, distances: Tensor, options: AttentionOptions) -> Tensor:
    """`rows` are cache rows, and `distances` is [queries, keys]: how far back each key lies."""
    head_size, kv_heads = query.shape[2], rows.shape[1]
    key, value = rows[..., :head_size].float(), rows[..., head_size:].float()
    grouped = query.float().unflatten(1, (kv_heads, -1))
    scores = torch.einsum("qhgd,khd->hgqk", grouped, key).flatten(0, 1) * options.scale
    if options.soft_cap:
        scores = options.soft_cap * (scores / options.soft_cap).tanh()
    if options.alibi_slopes is not None:
        scores -= options.alibi_slopes[:, None, None] * distances
    hidden = (distances < 0) | (distances >= (options.window or math.inf))
    scores.masked_fill_(hidden, -math.inf)
    if options.sinks is not None:
        scores = torch.cat([scores, options.sinks[:, None, None].expand(-1, len(query), 1)], -1)
    weights = scores.softmax(-1)[..., : len(rows)].unflatten(0, (kv_heads, -1))
    return torch.einsum("hgqk,khd->qhgd", weights, value).flatten(1, 2)
