"""DeepSeek's latent attention, on a cache that holds only the latent.

The key's up-projection is folded into the query, and the value's is applied after attention.
Prefill and decode thus take one path, and give the same bits.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from vllm.config import CacheConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mla import MLAModules, MultiHeadLatentAttentionWrapper

from backend_plugin.core.errors import UnsupportedError
from backend_plugin.host.attention import INTEGER_CACHE
from backend_plugin.host.current import current_device
from backend_plugin.host.layers.base import OnDevice, substitute
from backend_plugin.host.layers.latent_cache import LatentCache
from backend_plugin.host.layers.linear import take_dense_weight

if TYPE_CHECKING:
    from vllm.model_executor.layers.quantization import QuantizationConfig

# Under this name a forward pass keeps the latest indexer's choice, for layers that have no indexer.
_CHOSEN_KEYS = "chosen keys"


class PluginLatentAttention(OnDevice, MultiHeadLatentAttentionWrapper):
    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        scale: float,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        v_head_dim: int,
        q_lora_rank: int | None,
        kv_lora_rank: int,
        mla_modules: MLAModules,
        cache_config: CacheConfig | None = None,
        quant_config: "QuantizationConfig | None" = None,
        prefix: str = "",
        *hints: Any,
        non_causal_multi_token_decode: bool = False,
        **named_hints: Any,
    ) -> None:
        # vLLM's own constructor is skipped, because it would choose among CUDA backends.
        nn.Module.__init__(self)
        if mla_modules.g_proj is not None or non_causal_multi_token_decode:
            raise UnsupportedError(
                "gated or non-causal latent attention",
                "`backend-plugin docs models` lists the models that run.",
            )
        if cache_config is not None and cache_config.cache_dtype == INTEGER_CACHE:
            raise UnsupportedError(
                f"--kv-cache-dtype {INTEGER_CACHE} or fp8 with latent attention",
                "Leave it out: a latent cache is already small.",
            )
        self.ops = current_device().ops
        self._projections = mla_modules  # the model owns these, with their norms and RoPE
        self._heads, self._scale = num_heads, float(scale)
        self._query_rank, self._latent_rank = q_lora_rank, kv_lora_rank
        self._plain_size, self._rotary_size = qk_nope_head_dim, qk_rope_head_dim
        self.mla_attn = LatentCache(
            kv_lora_rank + qk_rope_head_dim, f"{prefix}.attn", qk_rope_head_dim
        )

    def prepare_weights(self) -> None:
        weight = take_dense_weight(self._projections.kv_b_proj)
        key_up, value_up = weight.unflatten(0, (self._heads, -1)).tensor_split(
            [self._plain_size], 1
        )
        self._into_latent = self.ops.prepare_head_linear(key_up.transpose(1, 2).contiguous())
        self._out_of_latent = self.ops.prepare_head_linear(value_up.contiguous())

    def forward(
        self,
        positions: Tensor,
        hidden_states: Tensor,
        llama_4_scaling: Tensor | None = None,
        skip_o_proj: bool = False,
    ) -> Tensor:
        modules, cache = self._projections, self.mla_attn.kv_cache
        query, narrow_query, compressed = self._project(hidden_states)
        query = query.unflatten(1, (self._heads, -1))
        if llama_4_scaling is not None:
            query = (query * llama_4_scaling).to(query.dtype)
        plain_query, rotary_query = query.tensor_split([self._plain_size], 2)
        latent, rotary_key = compressed.tensor_split([self._latent_rank], 1)
        if modules.rotary_emb is not None:
            rotary_query, rotary_key = modules.rotary_emb(
                positions, rotary_query, rotary_key[:, None]
            )

        row = torch.cat([modules.kv_a_layernorm(latent), rotary_key.flatten(1)], 1)
        metadata = self.mla_attn.write(row)
        query = torch.cat([self.ops.head_linear(plain_query, self._into_latent), rotary_query], 2)
        if modules.is_sparse:
            chosen = self._choose_keys(hidden_states, narrow_query, positions)
            mixed = self.ops.sparse_latent_attention(
                query, cache, chosen, metadata, self._scale, self._latent_rank
            )
        else:
            mixed = self.ops.latent_attention(
                query, cache, metadata, self._scale, self._latent_rank
            )
        out = self.ops.head_linear(mixed, self._out_of_latent).flatten(1)
        return out if skip_o_proj else modules.o_proj(out)[0]

    def _project(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The query, what it was projected from, and the latent with the key's rotary part."""
        modules = self._projections
        if self._query_rank is None:
            return modules.q_proj(hidden)[0], hidden, modules.kv_a_proj_with_mqa(hidden)[0]
        narrow, compressed = modules.fused_qkv_a_proj(hidden)[0].tensor_split([self._query_rank], 1)
        narrow = modules.q_a_layernorm(narrow)
        return modules.q_b_proj(narrow)[0], narrow, compressed

    def _choose_keys(self, hidden: Tensor, narrow_query: Tensor, positions: Tensor) -> Tensor:
        modules, of_pass = self._projections, get_forward_context().additional_kwargs
        if modules.indexer is not None:
            rotary = modules.indexer_rotary_emb
            of_pass[_CHOSEN_KEYS] = modules.indexer(hidden, narrow_query, positions, rotary)
        return of_pass[_CHOSEN_KEYS]


def register_latent_attention() -> None:
    substitute(MultiHeadLatentAttentionWrapper, PluginLatentAttention)
