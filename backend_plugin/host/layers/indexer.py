"""The indexer of DeepSeek-V3.2 and GLM-5, which chooses the keys that a token attends to.

On a GPU, vLLM rounds the indexer's queries and keys to 8 bits. Here they keep the model's dtype, as
they do in transformers.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from vllm.config import CacheConfig, VllmConfig
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, ReplicatedLinear
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.models import deepseek_v2

from backend_plugin.compat.patching import rebind
from backend_plugin.compat.probes import has_symbol
from backend_plugin.host.layers.base import OnDevice
from backend_plugin.host.layers.latent_cache import LatentCache
from backend_plugin.host.quantization.on_load import RoundOnLoad

if TYPE_CHECKING:
    from vllm.model_executor.layers.quantization import QuantizationConfig

# Older releases load the checkpoint's `wk` and `weights_proj` into one fused layer.
_LOADS_SEPARATELY = has_symbol(
    "vllm.model_executor.models.deepseek_v2:init_indexer_wk_weights_proj"
)
_NORM_EPSILON = 1e-6

original_indexer = deepseek_v2.Indexer


class PluginIndexer(OnDevice, nn.Module):
    """Every tensor-parallel rank holds the whole indexer, and makes the same choice."""

    def __init__(
        self,
        vllm_config: VllmConfig,
        config: Any,
        hidden_size: int,
        q_lora_rank: int,
        quant_config: "QuantizationConfig | None",
        cache_config: CacheConfig | None,
        topk_indices_buffer: Tensor | None,
        prefix: str = "",
        is_inplace_rope: bool = False,
    ) -> None:
        super().__init__()
        heads, size = config.index_n_heads, config.index_head_dim
        self._size, self._rotary_size = size, config.qk_rope_head_dim
        # No token has more keys than this, and each row of the choice is this wide.
        self._count = min(config.index_topk, vllm_config.model_config.max_model_len)

        def linear(name: str, inputs: int, outputs: int, quantized: bool) -> ReplicatedLinear:
            own = quant_config if quantized else None
            return ReplicatedLinear(
                inputs, outputs, bias=False, quant_config=own, prefix=f"{prefix}.{name}"
            )

        self.wq_b = linear("wq_b", q_lora_rank, heads * size, quantized=True)
        if _LOADS_SEPARATELY:
            # A checkpoint may hold this layer quantized, but --quantization leaves it exact.
            is_stored = not isinstance(quant_config, RoundOnLoad)
            self.wk = linear("wk", hidden_size, size, quantized=is_stored)
            self.weights_proj = linear("weights_proj", hidden_size, heads, quantized=False)
        else:
            name = f"{prefix}.wk_weights_proj"
            self.wk_weights_proj = MergedColumnParallelLinear(
                hidden_size, [size, heads], bias=False, disable_tp=True, prefix=name
            )
        self.k_norm = nn.LayerNorm(size, _NORM_EPSILON, dtype=torch.float32)
        self.k_cache = LatentCache(size, f"{prefix}.k_cache")

    def forward(
        self, hidden: Tensor, narrow_query: Tensor, positions: Tensor, rotary: RotaryEmbedding
    ) -> Tensor:
        """Returns what `Ops.choose_keys` does.

        The models also multiply the scores by two positive constants, which change no choice.
        """
        if _LOADS_SEPARATELY:
            key, weights = self.wk(hidden)[0], self.weights_proj(hidden)[0]
        else:
            key, weights = self.wk_weights_proj(hidden)[0].tensor_split([self._size], 1)
        key = self.k_norm(key.float()).to(key.dtype)[:, None]
        query = self.wq_b(narrow_query)[0].unflatten(1, (-1, self._size))
        split = self._rotary_size
        rotary_query, rotary_key = rotary(positions, query[..., :split], key[..., :split])
        query = torch.cat([rotary_query, query[..., split:]], 2)
        metadata = self.k_cache.write(torch.cat([rotary_key, key[..., split:]], 2)[:, 0])
        return self.ops.choose_keys(query, weights, self.k_cache.kv_cache, metadata, self._count)


def register_indexer() -> None:
    rebind("portable_indexer", deepseek_v2, Indexer=PluginIndexer)
