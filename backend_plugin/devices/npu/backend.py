"""The Ascend device's attention backend."""

from typing import Any

from backend_plugin.host.attention import PluginAttentionBackend


class NpuAttentionBackend(PluginAttentionBackend):
    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        """The ops want a layer's blocks side by side, so a request to interleave layers fails."""
        layouts = super().supported_kv_cache_layouts()
        return tuple(layout for layout in layouts if not layout.is_block_outermost)
