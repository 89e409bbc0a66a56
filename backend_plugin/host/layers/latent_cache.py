"""A cache with one row for each token, which all heads share."""

from typing import TYPE_CHECKING

from torch import Tensor, nn
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.kv_cache_interface import MLAAttentionSpec

from backend_plugin.core.plan import DeviceMetadata
from backend_plugin.host.attention import PluginAttentionBackend
from backend_plugin.host.cache.planner import HAS_LAYER_CONFIGS
from backend_plugin.host.cache_reports import ReportsCache
from backend_plugin.host.layers.base import OnDevice

if TYPE_CHECKING and HAS_LAYER_CONFIGS:
    from vllm.v1.kv_cache_interface import KVCacheLayerConfig


class LatentCache(OnDevice, ReportsCache, nn.Module, AttentionLayerBase):
    """Holds a layer's latents or an indexer's keys, and describes them to vLLM's cache planner."""

    kv_cache: Tensor
    kv_sharing_target_layer_name = None

    def __init__(self, size: int, name: str, rotary_size: int = 0) -> None:
        """The last `rotary_size` elements of a row are the rotary part of a key."""
        super().__init__()
        self.size, self.layer_name, self.rotary_size = size, name, rotary_size
        get_current_vllm_config().compilation_config.static_forward_context[name] = self

    def write(self, rows: Tensor) -> DeviceMetadata:
        """Store the step's rows. Returns the attention metadata with which to read the cache."""
        metadata = get_forward_context().attn_metadata[self.layer_name]
        self.ops.write_latent_cache(self.kv_cache, rows, metadata)
        self.report_cached()
        return metadata

    def get_attn_backend(self) -> type[PluginAttentionBackend]:
        return PluginAttentionBackend

    def get_kv_cache_spec(self, vllm_config: VllmConfig) -> MLAAttentionSpec:
        return MLAAttentionSpec(
            block_size=vllm_config.cache_config.block_size,
            num_kv_heads=1,
            head_size=self.size,
            dtype=vllm_config.model_config.dtype,
        )

    if HAS_LAYER_CONFIGS:

        def get_kv_cache_config(self, vllm_config: VllmConfig) -> "KVCacheLayerConfig":
            from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

            return FullAttentionManager.layer_config(self.get_kv_cache_spec(vllm_config))
