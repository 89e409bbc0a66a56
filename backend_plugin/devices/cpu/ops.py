"""The CPU's ops. Each allocates its output and makes one call to C++."""

from typing import Any

import torch
from torch import Tensor

from backend_plugin.core.ops import Activation, AttentionOptions, Gating, Routing
from backend_plugin.devices.cpu.linear import CpuLinearOps
from backend_plugin.devices.cpu.low_rank import CpuLowRankOps
from backend_plugin.devices.cpu.recurrent import CpuRecurrentOps
from backend_plugin.devices.cpu.sampling import CpuSamplingOps
from backend_plugin.devices.reference.attention import Cache, PagedBatch
from backend_plugin.devices.reference.encoder import RaggedBatch
from backend_plugin.devices.reference.ops import ReferenceOps


class CpuOps(CpuLinearOps, CpuLowRankOps, CpuRecurrentOps, CpuSamplingOps, ReferenceOps):
    """The KV cache has the layout of csrc/kv_cache/layout.h, so only these ops can read it."""

    def __init__(self, library: Any) -> None:
        """`library` is torch.ops.backend_plugin."""
        ReferenceOps.__init__(self, torch.device("cpu"))
        CpuLinearOps.__init__(self, library)
        CpuLowRankOps.__init__(self, library)
        CpuRecurrentOps.__init__(self, library)
        CpuSamplingOps.__init__(self, library)
        # Naming the overload saves resolving it on every call.
        self._write_kv_cache = library.write_kv_cache.default
        self._paged_attention = library.paged_attention.default
        self._lookahead_attention = library.lookahead_attention.default
        self._encoder_attention = library.encoder_attention.default
        self._write_latent_cache = library.write_latent_cache.default
        self._latent_attention = library.latent_attention.default
        self._choose_keys = library.choose_keys.default
        self._sparse_latent_attention = library.sparse_latent_attention.default
        self._layer_norm = library.layer_norm.default
        self._rms_norm = library.rms_norm.default
        self._rotary_embedding = library.rotary_embedding.default
        self._gated_rms_norm = library.gated_rms_norm.default
        self._multi_axis_rotary_embedding = library.multi_axis_rotary_embedding.default
        self._choose_experts = library.choose_experts.default
        self._gated_activation = library.gated_activation.default

    def write_kv_cache(self, cache: Cache, key: Tensor, value: Tensor, plan: PagedBatch) -> None:
        self._write_kv_cache(cache, key, value, plan.slots)

    def paged_attention(
        self, out: Tensor, query: Tensor, cache: Cache, plan: PagedBatch, options: AttentionOptions
    ) -> None:
        self._paged_attention(out, query, cache, *_attention_arguments(plan, options))

    def lookahead_attention(
        self,
        out: Tensor,
        query: Tensor,
        cache: Cache,
        lookahead: Tensor,
        plan: PagedBatch,
        options: AttentionOptions,
    ) -> None:
        self._lookahead_attention(
            out, query, cache, lookahead, *_attention_arguments(plan, options)
        )

    def encoder_attention(
        self,
        out: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        plan: RaggedBatch,
        scale: float,
        window: int = 0,
    ) -> None:
        self._encoder_attention(out, query, key, value, plan.starts, scale, window)

    def write_latent_cache(self, cache: Tensor, latent: Tensor, plan: PagedBatch) -> None:
        self._write_latent_cache(cache, latent, plan.slots)

    def latent_attention(
        self, query: Tensor, cache: Tensor, plan: PagedBatch, scale: float, value_size: int
    ) -> Tensor:
        out = query.new_empty(*query.shape[:2], value_size)
        self._latent_attention(
            out, query, cache, plan.block_table, plan.query_starts, plan.seq_lens, scale
        )
        return out

    def choose_keys(
        self, query: Tensor, weights: Tensor, cache: Tensor, plan: PagedBatch, count: int
    ) -> Tensor:
        chosen = query.new_empty(len(query), count, dtype=torch.int32)
        self._choose_keys(
            chosen, query, weights, cache, plan.block_table, plan.query_starts, plan.seq_lens
        )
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
        self._sparse_latent_attention(
            out, query, cache, chosen, plan.block_table, plan.query_starts, plan.seq_lens, scale
        )
        return out

    def layer_norm(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float
    ) -> Tensor:
        out = x.new_empty(x.shape)
        self._layer_norm(out, x, weight, bias, epsilon)
        return out

    def rms_norm(
        self,
        x: Tensor,
        weight: Tensor | None,
        epsilon: float,
        residual: Tensor | None = None,
        weight_offset: float = 0.0,
    ) -> Tensor:
        out = torch.empty_like(x, memory_format=torch.contiguous_format)
        self._rms_norm(out, x, weight, residual, epsilon, weight_offset)
        return out

    def gated_rms_norm(
        self, x: Tensor, gate: Tensor, weight: Tensor, epsilon: float, gating: Gating
    ) -> Tensor:
        out = x.new_empty(x.shape)
        self._gated_rms_norm(out, x, gate, weight, epsilon, gating.value)
        return out

    def rotary_embedding(
        self,
        positions: Tensor,
        query: Tensor,
        key: Tensor | None,
        cos_sin: Tensor,
        head_size: int,
        neox_style: bool,
    ) -> None:
        self._rotary_embedding(positions, query, key, cos_sin, head_size, neox_style)

    def multi_axis_rotary_embedding(
        self,
        positions: Tensor,
        axes: Tensor,
        query: Tensor,
        key: Tensor | None,
        cos_sin: Tensor,
        head_size: int,
        neox_style: bool,
    ) -> None:
        self._multi_axis_rotary_embedding(
            positions, axes, query, key, cos_sin, head_size, neox_style
        )

    def choose_experts(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        chosen = logits.new_empty(len(logits), routing.choices, dtype=torch.int64)
        weights = torch.empty_like(chosen, dtype=torch.float32)
        self._choose_experts(
            chosen,
            weights,
            logits.contiguous(),
            routing.bias,
            routing.softmax,
            routing.groups,
            routing.kept_groups,
            routing.renormalize,
            routing.scale,
        )
        return chosen, weights

    def gated_activation(self, x: Tensor, activation: Activation) -> Tensor:
        out = x.new_empty((*x.shape[:-1], x.shape[-1] // 2))
        self._gated_activation(out, x, activation.value)
        return out


def _attention_arguments(plan: PagedBatch, options: AttentionOptions) -> tuple[Any, ...]:
    return (
        plan.block_table,
        plan.query_starts,
        plan.seq_lens,
        options.scale,
        options.window,
        options.soft_cap,
        options.sinks,
        options.alibi_slopes,
    )
