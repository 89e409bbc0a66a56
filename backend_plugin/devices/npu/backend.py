"""The Ascend device's attention backend."""

from backend_plugin.host.attention import PluginAttentionBackend
from backend_plugin.host.vllm_types import KVCacheLayout


class NpuAttentionBackend(PluginAttentionBackend):
    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        """The ops need a layer's blocks side by side, so layouts that interleave layers are out."""
        layouts = super().supported_kv_cache_layouts()
        return tuple(layout for layout in layouts if not layout.is_block_outermost)
